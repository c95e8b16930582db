//! Who is in the job: taking in that a rank has left, died or panicked, and passing the news on.
//!
//! News goes over every link, and each rank keeps one to the next round the ring, so it reaches all.

use std::{
    any::Any,
    collections::VecDeque,
    io,
    sync::{
        Arc,
        atomic::Ordering::{Acquire, Release, SeqCst},
    },
};

use rankwire_base::{
    error::{Cause, ErrorKind},
    log,
};
use tokio::{sync::oneshot, time};

use super::{Engine, Newcomer, Welcome, network::ControlRequest};
use crate::{
    communicator::Communicator,
    peer::connection::Status,
    protocol::{
        CallId, Control,
        ledger::{Break, Ledger, Panic},
    },
    threads::panic_text,
};

#[derive(Default)]
pub(super) struct Membership {
    pub ledger: Ledger,
    /// Lost ranks whose links are still open, with the beats since the news came.
    pub lost_draining: Vec<(usize, Cause, u32)>,
    /// Why this rank is no part of the job any more.
    excluded: Option<Cause>,
    /// The peers that went without leaving.
    failed: Vec<usize>,
    /// How often this rank has been given something to hand on, and whether it has done so.
    pub inherited: u64,
    pub has_handed_over: bool,
    /// Whether it is warning of a fall-back, and so must not leave yet.
    pub is_warning: bool,
    /// When it last had a stall explained.
    pub last_stall: Option<time::Instant>,
    /// The latest calls for which this rank has looked who is late, with what it has found.
    pub late: VecDeque<(CallId, Option<Cause>)>,
    pub last_beat: Option<time::Instant>,
    /// For how many more beats a long stop of this rank counts, and the silence of another.
    pub beats_after_stop: u32,
    pub beats_after_silence: u32,
    pub newcomers: Vec<(Newcomer, oneshot::Sender<Welcome>)>,
}

impl Engine {
    /// Whether the job has given `peer` up. It may hear of that, and nothing that it says counts.
    pub fn has_given_up(&self, peer: usize) -> bool {
        self.membership.lock().ledger.lost.contains_key(&peer)
    }

    pub(super) fn has_left(&self, peer: usize) -> bool {
        self.membership.lock().ledger.left.contains(&peer)
    }

    /// Whether `peer` is known to have left the job, or to be lost.
    pub(crate) fn is_gone(&self, peer: usize) -> bool {
        self.membership.lock().ledger.is_gone(peer)
    }

    /// Whether this rank has said its farewell.
    pub fn is_leaving(&self) -> bool {
        self.peers.is_leaving.load(SeqCst)
    }

    /// Why this rank is no part of the job any more, if that is so.
    pub(crate) fn exclusion(&self) -> Option<Cause> {
        self.membership.lock().excluded.clone()
    }

    /// The peers that went without leaving.
    #[inline]
    pub(crate) fn failed_peers(&self) -> Vec<usize> {
        if self.has_bad_news.load(Acquire) {
            self.membership.lock().failed.clone()
        } else {
            Vec::new()
        }
    }

    /// The ranks on which a panic cut one of these channels or groups short.
    pub(crate) fn panics_in(&self, contexts: [u64; 2]) -> Vec<(usize, Cause)> {
        if !self.has_bad_news.load(Acquire) {
            return Vec::new();
        }
        let membership = self.membership.lock();
        let panics = membership.ledger.panics.iter().filter(|it| contexts.contains(&it.context));
        panics.filter_map(|it| Some((it.cause.origin?, it.cause.clone()))).collect()
    }

    /// Fails a group's collectives from one on.
    #[cold]
    pub(crate) fn break_group(&self, news: Break) {
        self.membership.lock().ledger.record(news.clone());
        if let Some(communicator) = self.communicator(news.group) {
            communicator.on_break(news);
        }
    }

    /// Fails the collectives and the waits on the channels of a group, and of all that stem from it, so
    /// that its members get to `shrink`.
    pub(crate) fn revoke(&self, communicator: &Communicator, cause: Cause) {
        if communicator.revocation().is_some() {
            return;
        }
        for group in
            self.with_descendants(communicator).into_iter().filter(|it| it.revocation().is_none())
        {
            let own = group.failure(u64::MAX).filter(|_| group.context != communicator.context);
            let cause = own.unwrap_or_else(|| cause.clone());
            self.break_group(Break { group: group.context, from: 0, cause: cause.clone() });
            group.revoke(cause);
        }
    }

    pub(crate) fn with_descendants(&self, communicator: &Communicator) -> Vec<Arc<Communicator>> {
        let groups = self.family.lock().with_descendants(communicator.context);
        groups.into_iter().filter_map(|group| self.communicator(group)).collect()
    }

    /// Tells the origin of `cause` that it is left out. If it takes that in, it has ended its part.
    pub(crate) async fn dismiss(&self, cause: Cause) {
        let Some(peer) = cause.origin else { return };
        let reply = self.ask_briefly(peer, ControlRequest::Dismiss(cause)).await;
        reply.into_iter().for_each(|reply| self.hear(reply));
    }

    pub(crate) fn hear_of_panic(&self, panic: Panic) {
        let mut membership = self.membership.lock();
        if panic.cause.origin.is_some_and(|rank| rank < self.peers.size())
            && membership.ledger.record_panic(panic.clone())
        {
            self.has_bad_news.store(true, Release);
            // Under the lock, so that nobody who has heard of it can tell of the channel's end first.
            self.peers.tell_others(&Control::Panic(panic));
            drop(membership);
            self.all_communicators().iter().for_each(|it| it.on_news());
        }
    }

    pub(crate) fn on_left(&self, peer: usize) {
        self.membership.lock().ledger.left.insert(peer);
        let what = "has left the job: it closed or dropped its last `Comm`. \
                    If it should have stayed, look at its own output for an error";
        self.on_gone(peer, self.peers.closed_by(peer, what));
    }

    /// `evidence` says how the loss showed.
    pub(super) fn on_ended(&self, peer: usize, evidence: &str) {
        let has_ended = !self.was_out_of_touch(peer);
        let (here, there) = (self.roster().describe(self.rank()), self.roster().describe(peer));
        let message = match has_ended {
            true => format!(
                "{there} ended without leaving the job ({evidence}). \
                 Look at its output and exit status for the reason"
            ),
            false => format!(
                "{there} has ended ({evidence}). {here} had been stopped or cut off, so the job may have gone on without it"
            ),
        };
        self.on_lost(Cause::new(ErrorKind::PeerLost, peer, message), has_ended);
    }

    pub(super) fn on_link_error(&self, peer: usize, error: &io::Error) {
        if error.kind() == io::ErrorKind::OutOfMemory {
            *self.spare_memory.lock() = Vec::new();
        }
        // A peer answers a farewell by closing the link. The ledger must not spread that as a loss.
        if self.is_leaving() {
            return self.on_gone(peer, self.peers.closed_here());
        }
        let transport = self.transport_to(peer).unwrap_or_default();
        let (here, there) = (self.roster().describe(self.rank()), self.roster().describe(peer));
        let message = match error.kind() {
            io::ErrorKind::InvalidData => format!(
                "{there} sent {here} {error} over {transport}, so the link was closed. \
                 Check the memory of both hosts, and the network between them"
            ),
            io::ErrorKind::OutOfMemory => format!(
                "{here} ran out of memory for the messages of {there}, so the link was closed. \
                 Receive them sooner, or lower RANKWIRE_BUFFER"
            ),
            io::ErrorKind::NetworkDown => format!(
                "every path of the {transport} link between {here} and {there} has failed: {error}"
            ),
            _ => return self.on_ended(peer, &format!("its {transport} link closed: {error}")),
        };
        self.sever(peer, Cause::new(ErrorKind::Transport, peer, message));
    }

    /// Gives up a link whose two ends both live, and tells the other end why if it can.
    pub(super) fn sever(&self, peer: usize, cause: Cause) {
        let reason = Control::Severed { cause: cause.clone() };
        self.peers.lock(peer).connection.end_with(reason, self.beats.timeout);
        self.on_gone(peer, cause);
    }

    /// This rank has seen the loss itself, so nothing more will come from that rank.
    pub(super) fn on_lost(&self, cause: Cause, has_ended: bool) {
        self.hear_of_loss(cause.clone(), has_ended);
        if let Some(peer) = cause.origin {
            // That was no news if it had begun to leave.
            let has_left = self.has_left(peer);
            self.peers.lock(peer).connection.has_ended |= has_left;
            self.on_gone(peer, cause);
        }
    }

    /// Takes in the news that the origin of `cause` is lost, and passes it on.
    pub(crate) fn hear_of_loss(&self, mut cause: Cause, has_ended: bool) {
        let Some(peer) = cause.origin.filter(|&peer| peer < self.peers.size()) else { return };
        let mut membership = self.membership.lock();
        if membership.excluded.is_some() || membership.ledger.left.contains(&peer) {
            return;
        }
        let is_new = !membership.ledger.lost.contains_key(&peer);
        if !(has_ended && membership.ledger.ended.insert(peer) || is_new) {
            return;
        }
        cause = membership.ledger.lost.entry(peer).or_insert(cause).clone();
        if peer == self.rank() {
            // Those who have not heard would otherwise wait for its silence.
            self.peers.tell_others(&Control::Lost { cause: cause.clone(), has_ended: true });
            drop(membership);
            cause.message = format!("the job has gone on without this rank: {}", cause.message);
            return self.exclude(cause, false);
        }
        let news = Control::Lost { cause: cause.clone(), has_ended };
        self.peers.tell_others(&news);
        let mut locked = self.peers.lock(peer);
        if !has_ended {
            membership.beats_after_silence = 2 * self.beats.timeout;
            locked.connection.end_with(news, self.beats.timeout);
        }
        locked.connection.has_ended |= has_ended;
        // One that may still live is cut off at once, so that its vote does not count.
        let may_have_last_messages = has_ended && locked.connection.is_open();
        drop(locked);
        if may_have_last_messages {
            return membership.lost_draining.push((peer, cause, 0));
        }
        drop(membership);
        self.on_gone(peer, cause);
    }

    /// Nobody knows what a task of the library has left undone, so the rank gives all its links up.
    pub(super) fn on_own_panic(&self, panic: &(dyn Any + Send)) {
        let message = format!(
            "a task of Rankwire has panicked on {}, which is a bug in it: {}",
            self.roster().describe(self.rank()),
            panic_text(panic)
        );
        log!(ERROR, "{message}");
        // For those who call, to ask why a link has closed.
        let loss = Cause::new(ErrorKind::PeerLost, self.rank(), message.clone());
        self.membership.lock().ledger.lost.insert(self.rank(), loss);
        self.exclude(Cause::new(ErrorKind::Transport, self.rank(), message), true);
    }

    fn exclude(&self, cause: Cause, from_itself_too: bool) {
        self.membership.lock().excluded.get_or_insert_with(|| cause.clone());
        let peers = (0..self.peers.size()).filter(|&peer| from_itself_too || peer != self.rank());
        peers.for_each(|peer| self.on_gone(peer, cause.clone()));
    }

    /// Ends a pair, and fails all that waits for it.
    pub(super) fn on_gone(&self, peer: usize, cause: Cause) {
        self.end_pair(peer, cause, |_| true);
    }

    /// Likewise, if the pair's status `is_due` for that.
    pub(super) fn end_pair(&self, peer: usize, cause: Cause, is_due: impl FnOnce(&Status) -> bool) {
        // One step, so that a receive which finds the peer gone also finds whether it has failed.
        let mut membership = self.membership.lock();
        let mut locked = self.peers.lock(peer);
        if !is_due(&locked.connection.status) || locked.connection.gone().is_some() {
            return;
        }
        if cause.kind != ErrorKind::Closed {
            membership.failed.push(peer);
            self.has_bad_news.store(true, Release);
        }
        drop(membership);
        locked.remove(cause);
        drop(locked);
        self.all_communicators().iter().for_each(|it| it.on_news());
        self.changed.notify_waiters();
    }
}
