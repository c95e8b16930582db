//! Taking a peer's next message, from its link or from the unexpected queue.

use std::{io, mem};

use rankwire_base::error::{Cause, Error, ErrorKind};
use rankwire_transport_api::{
    frame::{Kind, WHOLE_FRAME},
    link::Arrival,
};

use super::{Endpoint, fill::Matched, target::ReceiveBuffer};
use crate::{
    attempt::{Attempt, Patience, Step},
    matching::{message::assemble, queues::Queues},
    peer::locked::Locked,
    protocol::{Control, malformed},
};

/// A longer message is worth queueing, so that a socket can be read straight into its destination.
const TAKEN_AT_ONCE: usize = 16 << 10;

/// It fits in two registers.
pub(super) enum Found {
    /// A small message of this length, which is in the buffer already.
    Received(usize),
    Matched(Box<Matched>),
    Failed(Box<Cause>),
}

pub(super) type Search = Step<Found>;

#[cold]
pub(super) fn failed(cause: Cause) -> Search {
    Step::Done(Found::Failed(Box::new(cause)))
}

/// Copies the frame at the head to `room`, if all of it has come and it fits.
#[inline(always)]
fn take_whole(
    peer: &mut Locked<'_>,
    len: usize,
    room: &mut impl ReceiveBuffer,
) -> io::Result<bool> {
    let (mut is_taken, mut failure) = (false, None);
    peer.use_link(
        len,
        #[inline(always)]
        |link| {
            let has_come = len <= WHOLE_FRAME
                || link
                    .payload()
                    .map_err(|error| failure = Some(error))
                    .is_ok_and(|it| it.len() == len);
            is_taken = has_come && room.prepare(len).is_ok();
            if is_taken && let Err(error) = link.read_into(&mut room.bytes()[..len]) {
                failure = Some(error);
            }
        },
    );
    failure.map_or(Ok(is_taken), Err)
}

impl Endpoint {
    /// Looks for the next message of one peer, for the receive whose turn it is.
    #[inline(always)]
    pub(super) fn try_match(
        &self,
        peer: &mut Locked<'_>,
        attempt: &mut Attempt<'_>,
        room: &mut impl ReceiveBuffer,
        is_on_host: bool,
    ) -> Search {
        let Some(receiving) = peer.matching.receiving(self.context) else { return Step::Blocked };
        if !receiving.messages.is_empty() || receiving.lost.is_some() {
            return self.match_queued(peer, attempt, room, is_on_host);
        }
        let theirs = receiving.signature.as_ref().map(|it| it.fingerprint);
        let is_of_our_type = theirs == Some(self.signature.fingerprint);
        let (may_take, last_begun) = (is_on_host && is_of_our_type, peer.matching.last_begun);
        let whole_message = |&Arrival { ref header, remaining: len, .. }: &Arrival| {
            let is_whole = (header.context, header.kind(), header.value)
                == (self.context, Some(Kind::Eager), len as u64);
            (is_whole && may_take && len <= TAKEN_AT_ONCE && last_begun != Some(header.sequence()))
                .then_some(len)
        };
        let other = match peer.poll(attempt, whole_message) {
            Err(other) => other,
            Ok(len) => match take_whole(peer, len, room) {
                // It was not taken, so it is dispatched like any other frame.
                Ok(false) => Ok(true),
                Ok(true) if peer.matching.account.redeem(len) => {
                    peer.matching.top_up();
                    return Step::Done(Found::Received(len));
                }
                Ok(true) => Err(malformed("a message for which it had no credit")),
                Err(error) => Err(error),
            },
        };
        Step::moved_if(self.engine().dispatch_polled(peer, other, attempt))
    }

    /// Takes on the first message of the unexpected queue.
    #[inline(never)]
    fn match_queued(
        &self,
        peer: &mut Locked<'_>,
        attempt: &mut Attempt<'_>,
        room: &mut dyn ReceiveBuffer,
        is_on_host: bool,
    ) -> Search {
        let (rank, engine, matching) = (peer.rank(), self.engine(), &mut peer.matching);
        let Some(Queues { receiving, .. }) = matching.queues.get_mut(&self.context) else {
            return Step::Blocked;
        };
        if let Some(cause) = receiving.lost.take() {
            return Step::Done(Found::Failed(cause));
        }
        let Some((sequence, first)) =
            receiving.messages.iter().next().filter(|(_, it)| !it.is_claimed)
        else {
            return Step::Blocked;
        };
        if let Some(theirs) =
            receiving.signature.as_ref().filter(|it| it.fingerprint != self.signature.fingerprint)
        {
            let mismatch = self.mismatch(rank, &theirs.description, "");
            if !first.is_flowing() {
                let cause = Some(Cause { origin: Some(engine.rank()), ..mismatch.clone() });
                matching.out.tell(&Control::Reject { context: self.context, cause });
            }
            matching.remove(self.context, sequence);
            return failed(mismatch);
        }
        // One caller that stops polling halfway must not hold an actor up for all.
        if self.is_service()
            && !first.is_complete()
            && (first.is_charged || matching.budget.fits(first.len))
        {
            if !first.is_flowing() && self.channel.is_bounded() {
                matching.add_request(self.context, sequence);
            }
            let patience = mem::replace(&mut attempt.patience, Patience::Impatient);
            let has_moved = matching.answer_requests() | engine.poll_and_dispatch(peer, attempt);
            attempt.patience = patience;
            return Step::moved_if(has_moved);
        }
        engine.peers.get(rank).note_interest();
        let len = first.len;
        if is_on_host
            && len <= WHOLE_FRAME
            && first.is_complete()
            && first.partial.is_none()
            && room.prepare(len).is_ok()
        {
            assemble(&first.fragments, room.bytes());
            matching.remove(self.context, sequence);
            return Step::Done(Found::Received(len));
        }
        first.is_claimed = true;
        let partial = first.partial.take();
        Step::Done(Found::Matched(Box::new(Matched { peer: rank, sequence, len, partial })))
    }

    /// The error for a message from `peer` that the receiver's type cannot hold.
    #[cold]
    pub(super) fn misfit(&self, peer: usize, reason: &str) -> Error {
        let theirs =
            self.lock(peer).matching.receiving(self.context).and_then(|it| it.signature.clone());
        let theirs = theirs.map_or("a type".to_owned(), |theirs| theirs.description);
        self.failure("receive", self.mismatch(peer, &theirs, &format!(": {reason}")))
    }

    fn mismatch(&self, peer: usize, theirs: &str, detail: &str) -> Cause {
        let (roster, ours) = (self.engine().roster(), &self.signature.description);
        let (sender, receiver) = (roster.describe(peer), roster.describe(self.engine().rank()));
        let message = format!(
            "{sender} sends {theirs}, but {receiver} receives {ours}{detail}. Open the channel with the same type on both"
        );
        Cause::new(ErrorKind::Mismatch, peer, message)
    }
}
