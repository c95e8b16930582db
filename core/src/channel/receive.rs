//! Receiving one message: waiting for its turn, claiming a message, and filling the destination.

use std::panic::Location;

use super::{
    Endpoint, RawReceiver,
    state::{Channel, Stage, Turn},
};
use crate::{
    engine::{
        State,
        dispatch::malformed,
        parked::Key,
        stash::Piece,
        survey::Activity,
        waiter::{Patience, Step},
    },
    error::{Cause, ErrorKind, Result},
    frame::{Control, Kind, Loan, WHOLE_FRAME},
    group::table::closed_here,
    link::{Arrival, PeerMemory},
    verified,
};

/// Bounds how long a read of a peer's memory holds the lock.
const BYTES_PER_PULL: usize = 2 << 20;

/// Where a received message goes.
pub trait Destination: Send {
    /// What the receive returns.
    type Output;

    /// Makes room for a message of `len` bytes, or says why there is none.
    fn prepare(&mut self, len: usize) -> Result<(), String>;

    /// The room, at least as long as was last prepared.
    fn bytes(&mut self) -> &mut [u8];

    /// Turns the `len` bytes that have arrived into the output. No lock is held.
    fn finish(&mut self, len: usize) -> Result<Self::Output>;
}

impl RawReceiver {
    /// Receives from the member `from`, or from any, and returns the member and the message.
    ///
    /// It takes its turn when it is called. If it is dropped, no message is lost.
    #[inline]
    #[track_caller]
    pub fn receive<'a, D: Destination + 'a>(
        &'a self,
        from: Option<usize>,
        destination: D,
    ) -> impl Future<Output = Result<(usize, D::Output)>> + Send + 'a {
        let (endpoint, group) = (&*self.0, &self.0.group);
        let (site, start) = (Location::caller(), group.engine.stopwatch());
        let receiving = from.map(|rank| group.check_rank(rank)).transpose().map(|from| {
            let ticket = group.engine.lock().queue_receive(
                endpoint.route,
                from,
                Activity::new("recv", site),
            );
            Receiving { endpoint, from, destination, ticket, claim: None }
        });
        async move {
            let mut receiving = receiving?;
            let outcome =
                group.engine.wait(|state, patience| receiving.attempt(state, patience)).await;
            // An actor's wait for its next message is idle time, and no call of the program.
            let start = start.filter(|_| !endpoint.label.is_service());
            group.engine.record(start, group.route, "recv", site);
            match outcome {
                Ok((peer, len)) => {
                    Ok((group.rank_of(peer).unwrap_or(peer), receiving.destination.finish(len)?))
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

/// The message that a receive is filling its destination with.
struct Claim {
    peer: usize,
    sequence: u64,
    /// Nothing beyond this offset has been written.
    written: usize,
    lent: Option<Box<dyn PeerMemory>>,
}

/// The sender's world rank and the message's length.
type Attempt = Step<Result<(usize, usize), Cause>>;

impl<D: Destination> Receiving<'_, D> {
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
    fn blocked(&self) -> Attempt {
        Step::Blocked(Key::Inbox { route: self.endpoint.route })
    }

    #[inline]
    fn search(&mut self, state: &mut State, patience: Patience) -> Attempt {
        let Self { endpoint, from, .. } = *self;
        let State { links, channels, .. } = state;
        let Some(channel) = channels.by_route.get_mut(&endpoint.route) else {
            return Step::Done(Err(closed_here(links)));
        };
        let step = match from {
            Some(peer) => self.look_at(state, peer, patience),
            // An actor serves whoever is left, itself included.
            None if endpoint.label.is_service() => return self.look_around(state, patience),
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
        if let Some(cause) = endpoint.closure(channel, &state.links, from) {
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
            Some(_) => return self.claim(state, peer, patience),
            None => {}
        }
        let Some(link) = links.attend(peer) else { return self.blocked() };
        let peeked = link.peek();
        // The fast path: a small message goes from the link to the destination.
        if let Ok(Some(Arrival { header, remaining: len, .. })) = peeked
            && (header.route, header.kind(), header.value)
                == (endpoint.route, Some(Kind::Message), len as u64)
            && len <= WHOLE_FRAME
            && lane
                .and_then(|lane| lane.signature.as_ref())
                .is_some_and(|theirs| theirs.fingerprint == endpoint.signature.fingerprint)
            && self.destination.prepare(len).is_ok()
            && channels.credit.redeem(peer, len)
        {
            if let Err(error) = link.read_into(&mut self.destination.bytes()[..len]) {
                state.fail_link(peer, &error);
                return Step::Moved;
            }
            channels.top_up(links, peer);
            return Step::Done(Ok((peer, len)));
        }
        if state.pass_on(peer, peeked, patience) { Step::Moved } else { self.blocked() }
    }

    /// Takes on the first message queued from `peer`.
    fn claim(&mut self, state: &mut State, peer: usize, patience: Patience) -> Attempt {
        let Endpoint { route, signature: ours, .. } = self.endpoint;
        let State { links, channels, .. } = state;
        let lane =
            channels.by_route.get_mut(route).and_then(|channel| channel.incoming.get_mut(&peer));
        let Some(lane) = lane else { return Step::Moved };
        if let Some(theirs) =
            lane.signature.as_ref().filter(|theirs| theirs.fingerprint != ours.fingerprint)
        {
            let message = format!(
                "{} sends {}, but {} receives {}. Open the channel with the same type on both",
                links.roster.describe(peer),
                theirs.description,
                links.roster.describe(links.rank),
                ours.description
            );
            let unreadable = lane.queue.pop_front();
            if unreadable.as_ref().is_some_and(|message| message.stage != Stage::Flowing) {
                let cause = Cause::new(ErrorKind::Mismatch, links.rank, message.clone());
                links.tell(peer, &Control::Reject { route: *route, cause: Some(cause) });
            }
            channels.release(links, peer, unreadable);
            return Step::Done(Err(Cause::new(ErrorKind::Mismatch, peer, message)));
        }
        let Some(first) = lane.queue.front_mut() else { return Step::Moved };
        if let Err(reason) = self.destination.prepare(first.len) {
            let message =
                format!("the message from {} stays queued: {reason}", links.roster.describe(peer));
            return Step::Done(Err(Cause {
                kind: ErrorKind::InvalidArgument,
                origin: None,
                message,
            }));
        }
        first.claimed = true;
        self.claim = Some(Claim { peer, sequence: first.sequence, written: 0, lent: None });
        self.wait_on(state, Some(peer));
        self.fill(state, patience)
    }

    fn turn<'s>(&self, state: &'s mut State) -> Option<&'s mut Turn> {
        self.channel(state)?.receives.iter_mut().find(|turn| Some(turn.ticket) == self.ticket)
    }

    /// Keeps a long transfer from counting as a stall. True at most once per beat.
    fn note_progress(&self, state: &mut State) -> bool {
        self.turn(state).is_some_and(|turn| std::mem::take(&mut turn.activity.idle_beats) > 0)
    }

    /// While a receive from any rank is busy with one, later receives may serve the others.
    fn wait_on(&self, state: &mut State, from: Option<usize>) {
        if self.from.is_none()
            && let Some(turn) = self.turn(state)
        {
            turn.from = from;
            state.parked.wake(Key::Inbox { route: self.endpoint.route });
        }
    }

    fn fill(&mut self, state: &mut State, patience: Patience) -> Attempt {
        let route = self.endpoint.route;
        let Some(claim) = &mut self.claim else { return Step::Moved };
        let Claim { peer, sequence, .. } = *claim;
        let State { links, channels, .. } = state;
        let lane =
            channels.by_route.get_mut(&route).and_then(|channel| channel.incoming.get_mut(&peer));
        let Some(lane) = lane.filter(|lane| lane.position(sequence) == Some(0)) else {
            // Its sender gave it up, or has gone.
            self.claim = None;
            self.wait_on(state, None);
            return Step::Moved;
        };
        let message = &mut lane.queue[0];
        let len = message.len;
        let destination = &mut self.destination.bytes()[..len];

        if let Some(Piece { offset, bytes }) = message.pieces.pop_front() {
            let end = offset as usize + bytes.len();
            destination[offset as usize..end].copy_from_slice(&bytes);
            claim.written = claim.written.max(end);
            state.streak += bytes.len() >> 12;
            if !message.pieces.is_empty() {
                self.note_progress(state);
                return Step::Moved;
            }
        }
        if message.is_complete() {
            let bad = if message.sums.is_empty() {
                None
            } else {
                verified::first_bad_chunk(destination, &message.sums)
            };
            let received = lane.queue.pop_front();
            channels.release(links, peer, received);
            self.claim = None;
            return Step::Done(bad.map_or(Ok((peer, len)), |offset| {
                Err(verified::misread(links, links.rank, peer, offset))
            }));
        }
        let Some(link) = links.attend(peer) else { return self.blocked() };
        if let Stage::Offered(loan) = message.stage {
            if claim.lent.is_none() && loan != Loan::NONE {
                claim.lent = link.borrow(loan, len).ok();
            }
            let (start, end) = (claim.written, len.min(claim.written + BYTES_PER_PULL));
            if claim
                .lent
                .as_ref()
                .is_some_and(|lent| lent.read(start, &mut destination[start..end]).is_ok())
            {
                claim.written = end;
                state.streak += (end - start) >> 12;
                if end == len {
                    (message.stage, message.arrived) = (Stage::Unconfirmed, len);
                    links.count_read(peer, len);
                    links.notify(peer, Kind::Pulled, route, sequence, 0);
                } else if self.note_progress(state) {
                    state.links.notify(peer, Kind::Pulled, route, sequence, (len - end) as u64);
                }
            } else {
                message.stage = Stage::Flowing;
                links.notify(peer, Kind::Grant, route, sequence, 0);
            }
            return Step::Moved;
        }

        let read = match link.peek() {
            Ok(Some(Arrival { header, consumed, remaining }))
                if (header.route, header.sequence()) == (route, sequence)
                    && matches!(
                        header.kind(),
                        Some(Kind::Message | Kind::More | Kind::Granted)
                    ) =>
            {
                let offset = header.offset().saturating_add(consumed as u64);
                if message.admits(offset, remaining) {
                    let start = offset as usize;
                    link.read_into(&mut destination[start..start + remaining])
                        .map(|read| start..start + read)
                } else {
                    Err(malformed("bytes beyond the end of a message"))
                }
            }
            other => {
                return if state.pass_on(peer, other, patience) {
                    Step::Moved
                } else {
                    self.blocked()
                };
            }
        };
        match read {
            Ok(read) if read.is_empty() => return self.blocked(),
            Ok(read) => {
                message.arrived += read.len();
                claim.written = claim.written.max(read.end);
                state.count_work(read.len());
                self.note_progress(state);
            }
            Err(error) => state.fail_link(peer, &error),
        }
        Step::Moved
    }

    #[inline]
    fn leave_queue(&mut self, state: &mut State) {
        let ticket = self.ticket.take();
        let Some(channel) = self.channel(state) else { return };
        if let Some(index) = channel.receives.iter().position(|turn| Some(turn.ticket) == ticket) {
            channel.receives.remove(index);
        }
        if !channel.receives.is_empty() {
            state.parked.wake(Key::Inbox { route: self.endpoint.route });
        }
    }

    /// Puts what has arrived back into the queue, for the next receive.
    #[cold]
    fn give_up(&mut self) {
        let state = &mut *self.endpoint.group.engine.lock();
        let channels = &mut state.channels;
        if let Some(Claim { peer, sequence, written, .. }) = self.claim.take()
            && let Some(channel) = channels.by_route.get_mut(&self.endpoint.route)
            && let Some(message) =
                channel.incoming.get_mut(&peer).and_then(|lane| lane.message(sequence))
        {
            message.claimed = false;
            if !matches!(message.stage, Stage::Offered(_)) {
                let bytes = self.destination.bytes()[..written].to_vec();
                message.pieces.push_front(Piece { offset: 0, bytes });
                if !std::mem::replace(&mut message.charged, true) {
                    channels.credit.charge(message.len);
                }
            }
        }
        self.leave_queue(state);
        state.channels.accept_offers(&mut state.links, None, false);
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
