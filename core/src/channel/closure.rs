//! Finding out that no message will come.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use rankwire_base::error::{Cause, ErrorKind};

use super::Endpoint;
use crate::{
    attempt::Attempt,
    peer::{PeerState, locked::Locked},
};

impl Endpoint {
    /// Why nothing more will come from one peer.
    #[inline]
    pub(super) fn closure_of(&self, mut peer: Locked<'_>, attempt: &Attempt<'_>) -> Option<Cause> {
        let (rank, end) = (peer.rank(), self.end_of(&mut peer, attempt.is_impatient())?);
        drop(peer);
        let panic =
            self.panics().into_iter().find(|it| it.0 == rank && end.kind == ErrorKind::Closed);
        Some(panic.map_or(end, |(_, cause)| cause))
    }

    /// The same, but for panics. If the peer's senders are not known to be gone, it may be `asked`.
    #[inline]
    fn end_of(&self, peer: &mut Locked<'_>, asked: bool) -> Option<Cause> {
        let PeerState { connection, matching } = &mut **peer;
        let (queues, out) = matching.open(&self.channel)?;
        match queues.receiving.ended.as_deref().or(connection.gone()) {
            Some(cause) => return queues.receiving.messages.is_empty().then(|| cause.clone()),
            None if asked => queues.subscribe_to_end(false, out),
            None => {}
        }
        None
    }

    fn panics(&self) -> Vec<(usize, Cause)> {
        self.engine().panics_in([self.context, self.group.id()])
    }

    /// Whether a wildcard is the first to return what has become of `peer`.
    fn is_news(&self, peer: usize) -> bool {
        self.channel.lock().reported.insert(peer)
    }

    /// A lost member whose messages have all been received. An actor serves whoever is left.
    #[inline]
    pub(super) fn unreported_loss(&self) -> Option<Cause> {
        let failed = self.engine().failed_peers().into_iter();
        let mut lost = failed.filter(|&it| !self.is_service() && self.group.rank_of(it).is_some());
        lost.find_map(|rank| {
            let mut peer = self.lock(rank);
            self.end_of(&mut peer, false).filter(|_| self.is_news(rank))?;
            peer.connection.gone().cloned()
        })
    }

    /// Why nothing more will come from anyone, or a panic that has yet to be returned.
    pub(super) fn closure_of_all(&self) -> Option<Cause> {
        let (channel, peers) = (&self.channel, &self.engine().peers);
        if !channel.wants_closure.load(Relaxed) {
            self.group.communicator.ask_for_closure(channel);
        }
        let mut has_ended = channel.others_have_ended.load(Acquire);
        for (peer, cause) in self.panics() {
            match self.end_of(&mut self.lock(peer), true) {
                Some(_) if self.is_news(peer) => return Some(cause),
                Some(_) => {}
                None => has_ended = false,
            }
        }
        if !has_ended {
            return None;
        }
        // What was relayed says nothing of messages that are still on their way over a link.
        let counts_itself = channel.sends_to_itself.load(Relaxed) || self.group.size() == 1;
        for &rank in self.group.members().iter().filter(|&&rank| peers.is_known(rank)) {
            let mut peer = self.lock(rank);
            let may_have_sent = match rank == peers.rank {
                true => counts_itself,
                false => peer.connection.is_open() || peer.connection.gone().is_some(),
            };
            has_ended &= !may_have_sent || self.end_of(&mut peer, true).is_some();
        }
        if let Some(loss) = self.unreported_loss() {
            return Some(loss);
        }
        let mut shared = channel.lock();
        has_ended &= counts_itself || !channel.sends_to_itself.load(Relaxed);
        shared.has_ended |= has_ended;
        let message = "every other rank has dropped its senders, or has gone";
        has_ended.then(|| Cause::without_origin(ErrorKind::Closed, message.into()))
    }

    /// Whether all that the senders of a sealed mailbox had completed has arrived.
    pub(super) fn has_all_last_requests(&self, attempt: &Attempt<'_>) -> bool {
        let syncs = self.channel.lock().last_syncs.clone();
        syncs.is_some_and(|syncs| {
            syncs.into_iter().all(|(peer, number)| self.lock(peer).is_synced(number, attempt))
        })
    }
}
