//! Receiving one message: waiting for its turn, and finding the message.

mod claim;
mod device;

use std::{io, panic::Location};

use self::claim::Claim;
use super::{
    Endpoint, RawReceiver,
    credit::Credit,
    state::{Channel, Incoming, Turn},
};
use crate::{
    engine::{
        State,
        parked::Key,
        survey::Activity,
        waiter::{Patience, Step},
    },
    error::{Cause, Result},
    frame::{Kind, WHOLE_FRAME},
    group::table::closed_here,
    link::{Arrival, Link},
};

/// A longer message is worth queueing, so that a socket can be read straight into its destination.
const TAKEN_AT_ONCE: usize = 16 << 10;

/// Where a received message goes.
pub trait Destination: Send {
    /// What the receive returns.
    type Output;

    /// Whether the room is in host memory. If not, a receive stops once it has claimed a message.
    const IS_ON_HOST: bool = true;

    /// Makes room for a message of `len` bytes, or says why there is none.
    fn prepare(&mut self, len: usize) -> Result<(), String>;

    /// The room, at least as long as was last prepared.
    fn bytes(&mut self) -> &mut [u8];

    /// Turns the `len` bytes that have arrived into the output. No lock is held.
    ///
    /// An error says why they are not of the receiver's type.
    fn finish(&mut self, len: usize) -> Result<Self::Output, String>;

    /// Tells it that `len` bytes of the room were written for a message that was then given up.
    fn spoil(&mut self, _len: usize) {}
}

/// Whether a message of `len` bytes covers those of the caller's buffer that are `spoiled`.
///
/// A sender that gives up a message sends it again if it can, so this fails only after its own error.
#[inline]
pub fn check_covers(len: usize, spoiled: usize) -> Result<(), String> {
    match len >= spoiled {
        true => Ok(()),
        false => Err("the sender's longer one before it failed halfway, and has overwritten more of the buffer. Receive again".into()),
    }
}

impl RawReceiver {
    /// Receives from the member `from`, or from any, and makes its `output` of the member and the message.
    ///
    /// It takes its turn when it is called. If it is dropped, no message is lost.
    #[inline(always)]
    #[track_caller]
    pub fn receive<'a, D: Destination + 'a, T>(
        &'a self,
        from: Option<usize>,
        destination: D,
        output: impl FnOnce(usize, D::Output) -> T + Send + 'a,
    ) -> impl Future<Output = Result<T>> + Send + 'a {
        let (endpoint, group) = (&*self.0, &self.0.group);
        let (site, start) = (Location::caller(), group.engine.stopwatch());
        let peer = from.map(|rank| group.members().get(rank).copied());
        let mut receiving =
            Receiving { endpoint, from: peer.flatten(), destination, ticket: None, claim: None };
        if peer != Some(None) {
            let activity = Activity::new("recv", site);
            receiving.ticket =
                group.engine.lock().queue_receive(endpoint.route, receiving.from, activity);
        }
        async move {
            // By reference, since moving it would cost as much as the rest.
            let receiving = &mut receiving;
            if let Some(rank) = from {
                let peer = match receiving.from {
                    Some(peer) => peer,
                    None => group.check_rank(rank)?,
                };
                if start.is_none()
                    && let Some(len) = receiving.at_once(peer)
                {
                    return Ok(output(rank, receiving.finish(peer, len)?));
                }
            }
            let outcome =
                group.engine.wait(|state, patience| receiving.attempt(state, patience)).await;
            // An actor's wait for its next message is idle time, and no call of the program.
            let start = start.filter(|_| !endpoint.label.is_service());
            group.engine.record(start, group.route, "recv", site);
            match outcome {
                Ok((peer, len)) => {
                    Ok(output(group.rank_of(peer).unwrap_or(peer), receiving.finish(peer, len)?))
                }
                Err(cause) => Err(endpoint.failure("receive", cause)),
            }
        }
    }
}

impl State {
    /// Gives a receive its turn, and returns its ticket.
    #[inline]
    pub(super) fn queue_receive(
        &mut self,
        route: u64,
        from: Option<usize>,
        activity: Activity,
    ) -> Option<u64> {
        let channel = self.channels.by_route.get_mut(&route)?;
        if !channel.served {
            self.last_call = Some(activity);
        }
        let ticket = channel.new_ticket();
        channel.receives.push_back(Turn { ticket, from, activity });
        Some(ticket)
    }
}

struct Receiving<'a, D: Destination> {
    endpoint: &'a Endpoint,
    from: Option<usize>,
    destination: D,
    ticket: Option<u64>,
    claim: Option<Claim>,
}

/// The sender's world rank and the message's length.
type Attempt = Step<Result<(usize, usize), Cause>>;

impl<D: Destination> Receiving<'_, D> {
    #[inline(always)]
    fn finish(&mut self, peer: usize, len: usize) -> Result<D::Output> {
        self.destination.finish(len).map_err(|reason| self.endpoint.misfit(peer, &reason))
    }

    /// The usual receive, whose small message is at the head of the link. Returns its length.
    #[inline(always)]
    fn at_once(&mut self, peer: usize) -> Option<usize> {
        let state = &mut *self.endpoint.group.engine.lock();
        if state.is_due_to_yield() {
            return None;
        }
        let State { links, channels, parked, .. } = state;
        let channel = channels.by_route.get_mut(&self.endpoint.route)?;
        let lane = channel.incoming.get(&peer).filter(|lane| lane.queue.is_empty())?;
        if Some(channel.receives.front()?.ticket) != self.ticket {
            return None;
        }
        let link = links.glance(peer)?;
        let taken = match link.peek() {
            Ok(arrival) => self.take_small(link, arrival?, lane, &mut channels.credit, peer)?,
            Err(error) => Err(error),
        };
        let len = match taken {
            Ok(len) => len,
            Err(error) => {
                state.fail_link(peer, &error);
                return None;
            }
        };
        channel.receives.pop_front();
        self.ticket = None;
        parked.wake(self.key());
        channels.top_up(links, peer);
        state.streak += 1;
        Some(len)
    }

    /// Moves the head frame from the link to the destination, if it is a whole message for this receive.
    #[inline(always)]
    fn take_small(
        &mut self,
        link: &mut dyn Link,
        Arrival { header, remaining: len, .. }: Arrival,
        lane: &Incoming,
        credit: &mut Credit,
        peer: usize,
    ) -> Option<io::Result<usize>> {
        let Endpoint { route, signature, .. } = self.endpoint;
        let is_taken = D::IS_ON_HOST
            && (header.route, header.kind(), header.value)
                == (*route, Some(Kind::Message), len as u64)
            && (len <= WHOLE_FRAME || len <= TAKEN_AT_ONCE && link.payload().ok()?.len() == len)
            && lane.signature.as_ref()?.fingerprint == signature.fingerprint
            && self.destination.prepare(len).is_ok()
            && credit.redeem(peer, len);
        is_taken.then(|| link.read_into(&mut self.destination.bytes()[..len]).map(|_| len))
    }

    #[inline]
    fn attempt(&mut self, state: &mut State, patience: Patience) -> Attempt {
        let step = if self.claim.is_some() {
            self.fill(state, patience)
        } else {
            self.search(state, patience)
        };
        match step {
            Step::Done(_) => self.leave_queue(state),
            // An actor goes on serving. If a message was claimed, dropping `self` puts it back.
            Step::Blocked(_) if !self.endpoint.label.is_service() => {
                return self.endpoint.unless_revoked(state, step);
            }
            _ => {}
        }
        step
    }

    #[inline]
    fn channel<'s>(&self, state: &'s mut State) -> Option<&'s mut Channel> {
        state.channels.by_route.get_mut(&self.endpoint.route)
    }

    #[inline]
    fn key(&self) -> Key {
        Key::Inbox { route: self.endpoint.route }
    }

    #[inline]
    fn blocked(&self) -> Attempt {
        Step::Blocked(self.key())
    }

    #[inline]
    fn search(&mut self, state: &mut State, patience: Patience) -> Attempt {
        let Self { endpoint, from, .. } = *self;
        let State { links, channels, .. } = state;
        let channel = channels.by_route.get_mut(&endpoint.route);
        let Some(channel) = channel.filter(|channel| !channel.receiver_gone) else {
            return Step::Done(Err(closed_here(links)));
        };
        let step = match from {
            Some(peer) => self.look_at(state, peer, patience),
            // An actor serves whoever is left, itself included.
            None if endpoint.label.is_service() => {
                return match channel.end_of_mailbox(links) {
                    Some(cause) => Step::Done(Err(cause)),
                    None => self.look_around(state, patience),
                };
            }
            None => match endpoint.unreported_loss(channel, links, &channels.failed) {
                Some(cause) => Step::Done(Err(cause)),
                None => self.look_around(state, patience),
            },
        };
        let (Step::Blocked(_), Some(channel)) =
            (&step, state.channels.by_route.get_mut(&endpoint.route))
        else {
            return step;
        };
        if let Some(cause) = endpoint.closure(channel, &state.links, &state.ledger, from) {
            return Step::Done(Err(cause));
        }
        if patience == Patience::Impatient {
            endpoint.ask_for_closure(channel, &mut state.links, from);
        }
        step
    }

    /// Looks at each source once, starting after the one that was served last.
    fn look_around(&mut self, state: &mut State, patience: Patience) -> Attempt {
        let count = self.channel(state).map_or(0, |channel| channel.sources.len());
        for _ in 0..count {
            let Some(channel) = self.channel(state) else { break };
            let index = channel.next_source % count;
            let peer = channel.sources[index];
            channel.next_source = index + 1;
            let mut step = self.look_at(state, peer, patience);
            // A frame that was queued just now must not cost its sender the turn.
            if matches!(step, Step::Moved) && self.claim.is_none() {
                step = match self.look_at(state, peer, patience) {
                    Step::Blocked(_) => Step::Moved,
                    again => again,
                };
            }
            if !matches!(step, Step::Blocked(_)) {
                return step;
            }
        }
        // A message to oneself counts even when all the others have closed.
        let own = state.links.rank;
        if state.drain(own, Patience::Patient) { Step::Moved } else { self.blocked() }
    }

    #[inline]
    fn look_at(&mut self, state: &mut State, peer: usize, patience: Patience) -> Attempt {
        let endpoint = self.endpoint;
        let State { links, channels, .. } = state;
        let Some(channel) = channels.by_route.get(&endpoint.route) else { return Step::Moved };
        if channel.next_receive(peer) != self.ticket {
            return self.blocked();
        }
        let lane = channel.incoming.get(&peer);
        match lane.and_then(|lane| lane.queue.front()) {
            Some(first) if first.claimed => return self.blocked(),
            // One caller that stops polling halfway must not hold an actor up for all.
            Some(first)
                if endpoint.label.is_service()
                    && !first.is_complete()
                    && (first.charged || channels.credit.fits(first.len)) =>
            {
                channels.accept_offers(links, Some(peer), true);
                return if state.attend(peer, Patience::Impatient) {
                    Step::Moved
                } else {
                    self.blocked()
                };
            }
            Some(_) => return self.claim(state, peer, patience),
            None => {}
        }
        let tries = if self.from.is_some() || channel.sources.len() == 1 { links.tries } else { 0 };
        let Some(link) = links.attend(peer) else { return self.blocked() };
        let peeked = link.peek_soon(tries);
        if let (&Ok(Some(arrival)), Some(lane)) = (&peeked, lane)
            && let Some(taken) = self.take_small(link, arrival, lane, &mut channels.credit, peer)
        {
            return match taken {
                Ok(len) => {
                    channels.top_up(links, peer);
                    Step::Done(Ok((peer, len)))
                }
                Err(error) => {
                    state.fail_link(peer, &error);
                    Step::Moved
                }
            };
        }
        if state.pass_on(peer, peeked, patience) { Step::Moved } else { self.blocked() }
    }

    #[inline]
    fn leave_queue(&mut self, state: &mut State) {
        let ticket = self.ticket.take();
        let Some(channel) = self.channel(state) else { return };
        if channel.receives.pop_front_if(|first| Some(first.ticket) == ticket).is_none() {
            channel.receives.retain(|turn| Some(turn.ticket) != ticket);
        }
        if !channel.receives.is_empty() {
            state.parked.wake(Key::Inbox { route: self.endpoint.route });
        }
    }
}

impl<D: Destination> Drop for Receiving<'_, D> {
    #[inline]
    fn drop(&mut self) {
        if self.ticket.is_some() {
            self.give_up();
        }
    }
}
