//! Filling a receive's destination with a message that was queued, or that comes in parts.

use super::{Attempt, Destination, Receiving};
use crate::{
    channel::{
        Endpoint,
        state::{Stage, Turn},
    },
    engine::{
        State,
        dispatch::malformed,
        parked::Key,
        stash::Piece,
        waiter::{Patience, Step},
    },
    error::{Cause, ErrorKind},
    frame::{Control, Kind, Loan},
    link::{Arrival, PeerMemory},
    verified,
};

/// Bounds how long a read of a peer's memory holds the lock.
const BYTES_PER_PULL: usize = 2 << 20;

/// The message that a receive is filling its destination with.
pub(super) struct Claim {
    pub peer: usize,
    pub sequence: u64,
    /// Nothing beyond this offset has been written.
    pub written: usize,
    lent: Option<Box<dyn PeerMemory>>,
}

impl<D: Destination> Receiving<'_, D> {
    /// Takes on the first message queued from `peer`.
    pub(super) fn claim(&mut self, state: &mut State, peer: usize, patience: Patience) -> Attempt {
        let Endpoint { route, signature: ours, .. } = self.endpoint;
        let State { links, channels, .. } = state;
        let lane =
            channels.by_route.get_mut(route).and_then(|channel| channel.incoming.get_mut(&peer));
        let Some(lane) = lane else { return Step::Moved };
        if let Some(theirs) =
            lane.signature.as_ref().filter(|theirs| theirs.fingerprint != ours.fingerprint)
        {
            let mismatch = self.endpoint.mismatch(links, peer, &theirs.description, "");
            let unreadable = lane.queue.pop_front();
            if unreadable.as_ref().is_some_and(|message| message.stage != Stage::Flowing) {
                let cause = Cause { origin: Some(links.rank), ..mismatch.clone() };
                links.tell(peer, &Control::Reject { route: *route, cause: Some(cause) });
            }
            channels.release(links, peer, unreadable);
            return Step::Done(Err(mismatch));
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
        links.note_interest(peer);
        self.claim = Some(Claim { peer, sequence: first.sequence, written: 0, lent: None });
        self.wait_on(state, Some(peer));
        if D::IS_ON_HOST { self.fill(state, patience) } else { Step::Moved }
    }

    fn turn<'s>(&self, state: &'s mut State) -> Option<&'s mut Turn> {
        self.channel(state)?.receives.iter_mut().find(|turn| Some(turn.ticket) == self.ticket)
    }

    /// Keeps a long transfer from counting as a stall. True at most once per beat.
    pub(super) fn note_progress(&self, state: &mut State) -> bool {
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

    pub(super) fn fill(&mut self, state: &mut State, patience: Patience) -> Attempt {
        let route = self.endpoint.route;
        let Some(claim) = &mut self.claim else { return Step::Moved };
        let Claim { peer, sequence, .. } = *claim;
        let State { links, channels, .. } = state;
        let lane =
            channels.by_route.get_mut(&route).and_then(|channel| channel.incoming.get_mut(&peer));
        let Some(lane) = lane.filter(|lane| lane.position(sequence) == Some(0)) else {
            // Its sender gave it up, or has gone.
            self.destination.spoil(claim.written);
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

    /// Puts what has arrived back into the queue, for the next receive.
    #[cold]
    pub(super) fn give_up(&mut self) {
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
