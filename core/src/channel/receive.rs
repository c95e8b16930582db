//! Receiving one message: its place among the receives, and the peers that it looks at.

use std::{ops::Deref, panic::Location, sync::atomic::Ordering::Relaxed, task::Waker};

use futures_util::FutureExt;
use rankwire_base::error::{Cause, Result};
use rankwire_transport_api::{BoxFuture, device::DeviceBuffer};
use smallvec::SmallVec;

use super::{
    Endpoint, RawReceiver,
    fill::{Filling, Matched},
    take::{Found, Search, failed},
    target::{Destination, ReceiveBuffer},
};
use crate::{
    activity::{Activity, Name, Site},
    attempt::{self, Attempt, Hurry, Patience, Step},
    matching::channel::Turn,
    peer::locked::Locked,
};

/// The ticket, among a peer's receives, of a wildcard that has claimed its message.
const CLAIMANT: u64 = 0;

impl RawReceiver {
    /// Receives from any member, and gives that with the message.
    #[inline(always)]
    #[track_caller]
    pub fn receive_any<'a, D: Destination + 'a>(
        &'a self,
        destination: D,
    ) -> impl Future<Output = Result<(usize, D::Output)>> + Send + 'a {
        self.receive(None, destination, None, |from, message| (from, message))
    }

    /// Receives from the member `from`, or from any, and makes its `output` of the member and the message.
    ///
    /// It takes its turn when it is called. If it is dropped, no message is lost. The caller keeps the
    /// memory of a `buffer` for as long as the future.
    #[inline(always)]
    #[track_caller]
    pub fn receive<'a, D: Destination + 'a, T: 'a>(
        &'a self,
        from: Option<usize>,
        destination: D,
        buffer: Option<Box<dyn DeviceBuffer>>,
        output: impl FnOnce(usize, D::Output) -> T + Send + 'a,
    ) -> impl Future<Output = Result<T>> + Send + 'a {
        receive(&*self.0, from, destination, buffer, output)
    }

    /// Receives from any member, if that needs no wait.
    #[track_caller]
    pub fn try_receive<D: Destination>(
        &self,
        destination: impl Fn() -> D,
    ) -> Result<Option<(usize, D::Output)>> {
        let turn = || {
            let shared = self.channel.lock();
            (shared.next_source, shared.sources.len())
        };
        let (mut source, mut tries) = (turn().0, 1);
        loop {
            let receiving = self.receive_any(destination());
            let outcome = attempt::without_waiting(Hurry::Trying, || receiving.now_or_never());
            // A long message that has not yet come whole must not hide another sender's.
            let (next, sources) = turn();
            if outcome.is_some() || next == source || tries >= sources {
                return outcome.transpose();
            }
            (source, tries) = (next, tries + 1);
        }
    }

    /// Waits for the next message from the member `from`, or from any. Gives its sender and its bytes, and leaves it queued.
    #[track_caller]
    pub fn probe(
        &self,
        from: Option<usize>,
    ) -> impl Future<Output = Result<(usize, usize)>> + Send {
        let (endpoint, site) = (&*self.0, Location::caller());
        let mut receiving = Receiving::post(endpoint, from, &"probe", site);
        async move {
            let (group, mut room, mut has_moved_on) = (&endpoint.group, NoRoom, false);
            from.map(|rank| group.check_rank(rank)).transpose()?;
            loop {
                let searching =
                    group.engine.wait(|attempt| receiving.search(attempt, &mut room, true));
                let claim = match searching.await {
                    Found::Matched(claim) => *claim,
                    Found::Failed(cause) => return Err(endpoint.failure("probe", *cause)),
                    Found::Received(_) => unreachable!("there was no room for it"),
                };
                let Matched { peer, sequence, len, .. } = claim;
                // As for a receive that is dropped, this gives the message back.
                drop(Filling::new(endpoint, claim, CLAIMANT, &mut room));
                if from.is_none() {
                    let mut shared = endpoint.channel.lock();
                    // A receive that named this sender has served it, so the others come first.
                    let earlier = shared.probed.replace((peer, sequence));
                    if earlier.is_some_and(|it| it.0 == peer && it.1 != sequence) && !has_moved_on {
                        drop((shared, receiving));
                        (receiving, has_moved_on) =
                            (Receiving::post(endpoint, from, &"probe", site), true);
                        continue;
                    }
                    shared.next_source =
                        shared.sources.iter().position(|&it| it == peer).unwrap_or(0);
                }
                return Ok((group.rank_of(peer).unwrap_or(peer), len));
            }
        }
    }

    /// Like [`receive`](Self::receive), for a future of its own, which keeps the channel open.
    #[track_caller]
    pub fn receive_owned<D: Destination>(
        &self,
        from: usize,
        destination: D,
        buffer: Option<Box<dyn DeviceBuffer>>,
    ) -> impl Future<Output = Result<D::Output>> + Send + use<D> {
        self.receivers.fetch_add(1, Relaxed);
        let open = Self(self.0.clone());
        receive(self.0.clone(), Some(from), destination, buffer, |_, message| (open, message).1)
    }
}

struct NoRoom;

impl ReceiveBuffer for NoRoom {
    fn prepare(&mut self, _: usize) -> Result<(), String> {
        Err(String::new())
    }

    fn bytes(&mut self) -> &mut [u8] {
        &mut []
    }
}

#[inline(always)]
#[track_caller]
fn receive<E: Deref<Target = Endpoint> + Clone + Send, D: Destination, T>(
    endpoint: E,
    from: Option<usize>,
    mut destination: D,
    buffer: Option<Box<dyn DeviceBuffer>>,
    output: impl FnOnce(usize, D::Output) -> T + Send,
) -> impl Future<Output = Result<T>> + Send {
    // An actor's wait for its next message is idle time, and no call of the program.
    let start = endpoint.engine().stopwatch().filter(|_| !endpoint.is_service());
    let mut receiving = Receiving::post(endpoint.clone(), from, &"recv", Location::caller());
    async move {
        // By reference, since moving it would cost as much as the rest.
        let (receiving, buffer, group) = (&mut receiving, buffer.as_deref(), &endpoint.group);
        if let Some(rank) = from.filter(|_| receiving.posted.is_none()) {
            group.check_rank(rank)?;
        }
        let outcome = loop {
            let room = destination.room();
            let searching =
                group.engine.wait(|attempt| receiving.search(attempt, room, buffer.is_none()));
            match searching.await {
                Found::Received(len) => break Ok((receiving.source, len)),
                Found::Matched(claim) => {
                    match receiving.fill(*claim, destination.room(), buffer).await {
                        Ok(None) => {}
                        Ok(Some(filled)) => break Ok(filled),
                        Err(cause) => break Err(Box::new(cause)),
                    }
                }
                Found::Failed(cause) => break Err(cause),
            }
        };
        receiving.leave();
        group.engine.record(start, group.id(), receiving.activity);
        let (peer, len) = outcome.map_err(|cause| endpoint.failure("receive", *cause))?;
        let message = destination.finish(len).map_err(|reason| endpoint.misfit(peer, &reason))?;
        Ok(output(group.rank_of(peer).unwrap_or(peer), message))
    }
}

/// Holds a receive's place, until it is done or dropped.
struct Receiving<E: Deref<Target = Endpoint> + Clone> {
    endpoint: E,
    activity: Activity,
    /// Its ticket among the wildcards. It is in their queue unless it is `posted`.
    wildcard: Option<u64>,
    /// The peer in whose queue it is, and its ticket there.
    posted: Option<(usize, u64)>,
    /// The peer that it has looked at last.
    source: usize,
}

impl<E: Deref<Target = Endpoint> + Clone> Receiving<E> {
    #[inline(always)]
    fn post(endpoint: E, from: Option<usize>, name: Name, site: Site) -> Self {
        let (activity, channel) =
            (endpoint.engine().activity(name, site, endpoint.deadline), &endpoint.channel);
        if !endpoint.is_service() {
            endpoint.engine().last_call.set(activity);
        }
        let wildcard = from.is_none().then(|| channel.add_wildcard(None, activity));
        let posted = from.and_then(
            #[inline(always)]
            |rank| {
                let mut peer = endpoint.lock(*endpoint.group.members().get(rank)?);
                let ticket = peer.matching.new_number();
                let (queues, _) =
                    peer.matching.open(channel).filter(|(it, _)| !it.receiving.is_closed)?;
                let turn = Turn::new(activity, channel.wildcards_called());
                queues.receiving.receives.push(ticket, turn);
                Some((peer.rank(), ticket))
            },
        );
        Self { endpoint, activity, wildcard, posted, source: posted.map_or(0, |(peer, _)| peer) }
    }

    #[inline(always)]
    fn search(
        &mut self,
        attempt: &mut Attempt<'_>,
        room: &mut impl ReceiveBuffer,
        is_on_host: bool,
    ) -> Search {
        let step = match (self.posted, self.wildcard) {
            (Some((peer, ticket)), _) => self.search_one(peer, ticket, attempt, room, is_on_host),
            (None, Some(ticket)) => self.search_all(ticket, attempt, room),
            (None, None) => failed(self.endpoint.engine().peers.closed_here()),
        };
        let peer = self.posted.map(|it| it.0);
        if let Step::Blocked = step
            && let Some(cause) = self.endpoint.why_give_up(&self.activity, peer, false)
        {
            return failed(cause);
        }
        step
    }

    #[inline(always)]
    fn search_one(
        &mut self,
        rank: usize,
        ticket: u64,
        attempt: &mut Attempt<'_>,
        room: &mut impl ReceiveBuffer,
        is_on_host: bool,
    ) -> Search {
        let endpoint = &*self.endpoint;
        let mut peer = endpoint.lock(rank);
        let Some(receiving) = peer.matching.receiving(endpoint.context) else {
            return failed(endpoint.engine().peers.closed_here());
        };
        let is_first = receiving.receives.first() == Some(ticket);
        let Some(turn) = receiving.receives.get(ticket) else {
            return failed(endpoint.engine().peers.closed_here());
        };
        attempt.register(&mut turn.waker);
        if is_first && endpoint.channel.lets_pass(turn, rank, attempt) {
            match endpoint.try_match(&mut peer, attempt, room, is_on_host) {
                Step::Blocked => {}
                taken @ Step::Done(Found::Received(_)) => {
                    peer.matching.end_receive(endpoint.context, ticket);
                    self.posted = None;
                    return taken;
                }
                step => return step,
            }
        }
        endpoint.closure_of(peer, attempt).map_or(Step::Blocked, failed)
    }

    /// Looks at each source once, starting after the one that was served last.
    fn search_all(
        &mut self,
        ticket: u64,
        attempt: &mut Attempt<'_>,
        room: &mut impl ReceiveBuffer,
    ) -> Search {
        let endpoint = self.endpoint.clone();
        let channel = &*endpoint.channel;
        let mut shared = channel.lock();
        if !shared.has_receiver {
            return failed(endpoint.engine().peers.closed_here());
        }
        shared.wildcards.get(ticket).into_iter().for_each(|turn| attempt.register(&mut turn.waker));
        let (is_sealed, first) = (shared.is_sealed, shared.next_source);
        let is_first = channel.first_wildcard() == ticket;
        let sources =
            SmallVec::<[usize; 8]>::from_slice(if is_first { &shared.sources } else { &[] });
        drop(shared);
        if let Some(cause) = endpoint.unreported_loss() {
            return failed(cause);
        }
        let is_over = is_sealed && endpoint.has_all_last_requests(attempt);
        if sources.len() > 1 {
            attempt.tries = 0;
        }
        for index in (first..first + sources.len()).map(|index| index % sources.len()) {
            let mut peer = endpoint.lock(sources[index]);
            if !is_sealed && endpoint.owes_reply(&peer) {
                continue;
            }
            self.source = sources[index];
            let step = self.match_as_wildcard(&mut peer, ticket, attempt, room);
            drop(peer);
            if !matches!(step, Step::Blocked) {
                if sources.len() > 1 {
                    channel.lock().next_source = index + 1;
                }
                if matches!(step, Step::Done(Found::Matched(_))) {
                    // While it is busy with one peer, later receives may serve the others.
                    channel.remove_wildcard(ticket).into_iter().for_each(Waker::wake);
                }
                return step;
            }
        }
        // A message to oneself counts even when all the others have closed.
        let own = endpoint.engine().rank();
        if channel.sends_to_itself.load(Relaxed)
            && endpoint.engine().drain(&mut endpoint.lock(own), Patience::Patient)
        {
            return Step::Moved;
        }
        let end = match endpoint.is_service() {
            true => is_over.then(|| channel.lock().stop_cause.clone()).flatten(),
            false => attempt.is_impatient().then(|| endpoint.closure_of_all()).flatten(),
        };
        end.map_or(Step::Blocked, failed)
    }

    fn match_as_wildcard(
        &mut self,
        peer: &mut Locked<'_>,
        ticket: u64,
        attempt: &mut Attempt<'_>,
        room: &mut impl ReceiveBuffer,
    ) -> Search {
        let endpoint = &*self.endpoint;
        let Some(receiving) = peer.matching.receiving(endpoint.context) else {
            return Step::Blocked;
        };
        if receiving.receives.front().is_some_and(|turn| turn.wildcards_before < ticket) {
            return Step::Blocked;
        }
        let mut step = endpoint.try_match(peer, attempt, room, true);
        // A frame that was queued just now must not cost its sender the turn.
        if let Step::Moved = step
            && let again @ Step::Done(_) = endpoint.try_match(peer, attempt, room, true)
        {
            step = again;
        }
        if let Step::Done(Found::Matched(_)) = step
            && let Some(receiving) = peer.matching.receiving(endpoint.context)
        {
            receiving.receives.insert(CLAIMANT, Turn::new(self.activity, 0));
            self.posted = Some((peer.rank(), CLAIMANT));
        }
        step
    }

    /// The sender and the length, or `None` if the sender has given the message up.
    fn fill<'b>(
        &'b mut self,
        claim: Matched,
        room: &'b mut dyn ReceiveBuffer,
        buffer: Option<&'b dyn DeviceBuffer>,
    ) -> BoxFuture<'b, Result<Option<(usize, usize)>, Cause>> {
        let (peer, ticket) = self.posted.unwrap_or((claim.peer, CLAIMANT));
        let Self { endpoint, activity, wildcard, posted, .. } = self;
        let endpoint: &Endpoint = endpoint;
        let (len, mut filling) = (claim.len, Filling::new(endpoint, claim, ticket, room));
        Box::pin(async move {
            let is_filled = filling.run(buffer).await?;
            drop(filling);
            if !is_filled && wildcard.is_some() {
                endpoint.channel.add_wildcard(*wildcard, *activity);
                *posted = None;
                endpoint.lock(peer).matching.end_receive(endpoint.context, ticket);
            }
            Ok(is_filled.then_some((peer, len)))
        })
    }

    #[inline(always)]
    fn leave(&mut self) {
        match (self.posted.take(), self.wildcard.take()) {
            (Some((peer, ticket)), _) => self.endpoint.end_receive(peer, ticket),
            (None, Some(ticket)) => {
                self.endpoint.channel.remove_wildcard(ticket).into_iter().for_each(Waker::wake)
            }
            (None, None) => {}
        }
    }
}

impl<E: Deref<Target = Endpoint> + Clone> Drop for Receiving<E> {
    #[inline]
    fn drop(&mut self) {
        self.leave();
    }
}

impl Endpoint {
    #[inline(never)]
    fn end_receive(&self, peer: usize, ticket: u64) {
        self.lock(peer).matching.end_receive(self.context, ticket);
    }

    /// Whether a reply to this caller is still on its way. Its next request then waits, and only its.
    fn owes_reply(&self, peer: &Locked<'_>) -> bool {
        let replies = self.channel.partner.and_then(|replies| peer.matching.queues.get(&replies));
        replies.is_some_and(|it| !it.sending.sends.is_empty())
    }
}
