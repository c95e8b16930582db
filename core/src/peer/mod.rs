//! A rank's peers. Each has a lock of its own, over its link and its channels' queues.
//!
//! Invariants:
//! - No state holds a pointer to borrowed memory. A future passes its buffer in at each attempt.
//! - For a bulk copy or a system call, the link is [checked out](Locked::unlocked), and the lock is
//!   released. Others then see no room to send and nothing to read, and do not wait for it. Only a
//!   doorbell, or the last frame of a retired link, goes out under the lock.
//! - Every link is *armed* to wake the progress thread, or else *watched*: a task is polling it, and
//!   the progress thread checks at each tick that it still does.
//! - No task is woken under a peer's lock.

pub mod connection;
pub mod locked;

use std::{
    fmt::Display,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    task::Waker,
};

use rankwire_base::{
    error::{Cause, ErrorKind},
    fork::Owner,
    settings::MOST_RANKS,
};
use rankwire_transport_api::roster::Roster;
use smallvec::SmallVec;

use self::{connection::Connection, locked::Locked};
use crate::{
    chores::Chores,
    matching::{Matching, credit::Budget},
    protocol::Control,
    sync::{AtomicBool, AtomicUsize, BriefGuard, BriefLock, Lock},
};

pub(crate) struct Peers {
    pub rank: usize,
    pub roster: Arc<Roster>,
    pub owner: Owner,
    pub budget: Arc<Budget>,
    pub chores: Arc<Chores>,
    /// Once it is set, no new link is made.
    pub is_leaving: AtomicBool,
    /// Each is made on first use.
    by_rank: Box<[OnceLock<Box<Peer>>]>,
    /// Likewise for those that join later, up to the most that a job can have.
    newcomers: OnceLock<Box<[OnceLock<Box<Peer>>]>>,
    watched: Lock<Vec<usize>>,
}

/// Aligned, so that threads which talk to different peers share no cache line.
#[repr(align(128))]
pub(crate) struct Peer {
    rank: usize,
    state: BriefLock<PeerState>,
    /// Threads that have found the state locked queue here, so that a spinning task starves nobody.
    line: Lock<()>,
    has_line: AtomicBool,
    /// The thread that has polled the link since the last tick, or 0.
    polled_by: AtomicUsize,
    /// Has the progress thread serve the link.
    waker: Waker,
}

#[derive(Default)]
pub(crate) struct PeerState {
    pub connection: Connection,
    pub matching: Matching,
}

impl Peer {
    #[inline(always)]
    fn lock(&self) -> BriefGuard<'_, PeerState> {
        self.try_lock().unwrap_or_else(|| self.wait_in_line())
    }

    #[inline(always)]
    fn try_lock(&self) -> Option<BriefGuard<'_, PeerState>> {
        if self.has_line.load(Relaxed) { None } else { self.state.try_lock() }
    }

    #[cold]
    fn wait_in_line(&self) -> BriefGuard<'_, PeerState> {
        let _first = self.line.lock();
        self.has_line.store(true, Relaxed);
        let state = self.state.lock();
        self.has_line.store(false, Relaxed);
        state
    }

    /// Has the link left to this thread until the next tick. Otherwise the progress thread would be
    /// woken for each frame, and always come first.
    #[inline]
    pub fn note_interest(&self) {
        self.polled_by.store(crate::attempt::this_thread(), Relaxed);
    }
}

impl Peers {
    pub fn new(rank: usize, roster: Arc<Roster>, buffer: usize) -> Self {
        let (owner, size) = (Owner::current(), roster.members.len());
        Self {
            rank,
            roster,
            owner,
            budget: Arc::new(Budget::new(buffer, size)),
            chores: Chores::new(owner),
            is_leaving: AtomicBool::new(false),
            by_rank: (0..size).map(|_| OnceLock::new()).collect(),
            newcomers: OnceLock::new(),
            watched: Lock::new(Vec::new(), owner),
        }
    }

    pub fn size(&self) -> usize {
        self.roster.members.len()
    }

    #[inline(always)]
    pub fn get(&self, rank: usize) -> &Peer {
        match self.by_rank.get(rank).and_then(OnceLock::get) {
            Some(peer) => peer,
            None => self.add(rank),
        }
    }

    fn slot(&self, rank: usize) -> &OnceLock<Box<Peer>> {
        let first = self.by_rank.len();
        self.by_rank.get(rank).unwrap_or_else(|| {
            &self.newcomers.get_or_init(|| (first..MOST_RANKS).map(|_| OnceLock::new()).collect())
                [rank - first]
        })
    }

    #[cold]
    fn add(&self, rank: usize) -> &Peer {
        self.slot(rank).get_or_init(|| {
            let state = PeerState {
                connection: Connection::idle(),
                matching: Matching::new(rank, self.budget.clone()),
            };
            Box::new(Peer {
                rank,
                state: BriefLock::new(state, self.owner),
                line: Lock::new((), self.owner),
                has_line: AtomicBool::new(false),
                polled_by: AtomicUsize::new(0),
                waker: self.chores.waker_for(rank),
            })
        })
    }

    #[inline(always)]
    pub fn lock(&self, rank: usize) -> Locked<'_> {
        let peer = self.get(rank);
        Locked::new(self, peer, peer.lock())
    }

    /// Whether this rank has had anything to do with that one.
    pub fn is_known(&self, rank: usize) -> bool {
        self.slot(rank).get().is_some()
    }

    /// All such ranks, this one included.
    pub fn known(&self) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(|&rank| self.is_known(rank))
    }

    /// The other ranks that have a link.
    pub fn connected(&self) -> Vec<usize> {
        self.known()
            .filter(|&rank| rank != self.rank && self.lock(rank).connection.is_up())
            .collect()
    }

    /// Why `rank` cannot be reached any more, if that is so.
    pub fn gone(&self, rank: usize) -> Option<Cause> {
        (self.is_known(rank) || self.owner.in_forked_child())
            .then(|| self.lock(rank).connection.gone().cloned())?
    }

    /// Whether `rank` is known to do no more in the job.
    pub fn has_ended(&self, rank: usize) -> bool {
        let connection = &self.lock(rank).connection;
        connection.has_ended || connection.gone().is_some_and(|it| it.kind == ErrorKind::Closed)
    }

    /// Sends `control` now, or as soon as there is a link with room.
    pub fn tell(&self, rank: usize, control: &Control) {
        self.lock(rank).matching.out.tell(control);
    }

    pub fn tell_others(&self, control: &Control) {
        self.connected().into_iter().for_each(|rank| self.tell(rank, control));
    }

    pub fn watched(&self) -> SmallVec<[usize; 8]> {
        SmallVec::from_slice(&self.watched.lock())
    }

    /// Shows `visit` the watched links that no other thread is using.
    pub fn visit_watched(&self, mut visit: impl FnMut(&mut Locked<'_>)) {
        for peer in self.watched().into_iter().map(|rank| self.get(rank)) {
            if [0, crate::attempt::this_thread()].contains(&peer.polled_by.load(Relaxed))
                && let Some(state) = peer.try_lock()
            {
                visit(&mut Locked::new(self, peer, state));
            }
        }
    }

    /// For a task that stops polling: those links are the progress thread's again.
    pub fn arm_watched(&self) {
        self.visit_watched(|peer| peer.leave_to_progress_thread());
    }

    /// Clears the requests to send that fit in the buffer now, whichever peer they are from.
    fn share_room(&self) {
        while let Some(rank) = self.budget.next_to_feed() {
            let mut peer = self.lock(rank);
            peer.matching.feed();
            peer.matching.out.has_freed_room = false;
        }
    }

    /// Why a call on a group that this rank has closed fails.
    #[cold]
    pub fn closed_here(&self) -> Cause {
        if self.owner.in_forked_child() {
            return connection::refusal_in_child();
        }
        self.closed_by(self.rank, "has closed this group")
    }

    /// Says `what` that rank has done.
    pub fn closed_by(&self, rank: usize, what: impl Display) -> Cause {
        Cause::new(ErrorKind::Closed, rank, format!("{} {what}", self.roster.describe(rank)))
    }
}
