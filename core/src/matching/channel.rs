//! What a rank knows of one channel, apart from its queues to each peer.
//!
//! A *wildcard* is a receive from any rank. Wildcards wait here, and other receives with their peer,
//! so that those need no lock but the peer's. Two atomics keep both kinds in the order of their calls.

use std::{
    mem,
    sync::{
        Arc,
        atomic::Ordering::{Acquire, Relaxed, Release},
    },
    task::Waker,
};

use rankwire_base::{error::Cause, fork::Owner};
use rustc_hash::{FxHashMap, FxHashSet};

use super::credit::cost;
use crate::{
    activity::Activity,
    attempt::Attempt,
    protocol::Label,
    queue::Queue,
    sync::{AtomicBool, AtomicU64, AtomicUsize, Guard, Lock},
};

/// A pending send or receive, in its queue.
pub(crate) struct Turn {
    pub activity: Activity,
    pub waker: Option<Waker>,
    /// For a receive, how many wildcards were called before it.
    pub wildcards_before: u64,
}

impl Turn {
    #[inline]
    pub fn new(activity: Activity, wildcards_before: u64) -> Self {
        Self { activity, waker: None, wildcards_before }
    }
}

pub(crate) fn wakers_of(turns: &mut Queue<Turn>) -> impl Iterator<Item = Waker> {
    turns.iter().filter_map(|(_, turn)| turn.waker.take())
}

/// A channel exists from when this rank opens it or hears of it, until both its halves are dropped.
pub(crate) struct Channel {
    pub label: Label,
    pub context: u64,
    /// For one of an actor's channels, the context of the other.
    pub partner: Option<u64>,
    /// Whether this rank has sent to itself, and so counts among the senders.
    pub sends_to_itself: AtomicBool,
    /// Whether a wildcard has asked to hear when the other members have no senders.
    pub wants_closure: AtomicBool,
    /// Whether they are known to have none.
    pub others_have_ended: AtomicBool,
    /// Whether an actor's rank has refused this one. Its name may be in use again by now.
    pub is_refused: AtomicBool,
    /// What a mailbox may hold, or `usize::MAX`. What it holds is counted only if that is bounded.
    pub capacity: AtomicUsize,
    queued: AtomicUsize,
    wildcards_called: AtomicU64,
    /// The ticket of the first that is pending, or `u64::MAX`.
    first_wildcard: AtomicU64,
    state: Lock<ChannelState>,
}

#[derive(Default)]
pub(crate) struct ChannelState {
    pub has_senders: bool,
    pub has_receiver: bool,
    /// The peers that have queues for it.
    pub peers: Vec<usize>,
    /// Those that have sent here. Wildcards go round them.
    pub sources: Vec<usize>,
    pub next_source: usize,
    /// The sender and the number of the message that a wildcard probe has found last.
    pub probed: Option<(usize, u64)>,
    pub wildcards: Queue<Turn>,
    /// By peer, the receive that is next there but for an earlier wildcard.
    behind_wildcards: FxHashMap<usize, Waker>,
    /// The peers whose death or panic a wildcard has returned.
    pub reported: FxHashSet<usize>,
    /// Whether a wildcard has been told that all senders are gone.
    pub has_ended: bool,
    /// For an actor's mailbox, whether it has been spawned.
    pub is_served: bool,
    /// Why it has ended on this rank, if it was not simply dropped.
    pub stop_cause: Option<Cause>,
    /// How many actors have had the mailbox.
    pub incarnation: u64,
    /// Whether the mailbox takes no more senders.
    pub is_sealed: bool,
    /// Then each sender, and the `Synced` after which nothing more comes from it.
    pub last_syncs: Option<Vec<(usize, u64)>>,
}

impl ChannelState {
    /// Makes a stopped actor's channel ready for the next of that name.
    pub fn reopen(&mut self) {
        let mut peers = mem::take(&mut self.peers);
        peers.sort_unstable();
        peers.dedup();
        *self = Self {
            has_senders: true,
            has_receiver: true,
            peers,
            incarnation: self.incarnation,
            ..Self::default()
        };
    }
}

/// The room that a message takes in a bounded mailbox, until this is dropped.
pub(crate) struct Share(Arc<Channel>, usize);

impl Drop for Share {
    fn drop(&mut self) {
        self.0.queued.fetch_sub(self.1, Relaxed);
    }
}

impl Channel {
    pub fn new(label: Label, context: u64, owner: Owner) -> Arc<Self> {
        let state = ChannelState { has_senders: true, has_receiver: true, ..Default::default() };
        Arc::new(Self {
            context,
            partner: label.is_service().then(|| label.partner().context()),
            label,
            sends_to_itself: AtomicBool::new(false),
            wants_closure: AtomicBool::new(false),
            others_have_ended: AtomicBool::new(false),
            is_refused: AtomicBool::new(false),
            capacity: AtomicUsize::new(usize::MAX),
            queued: AtomicUsize::new(0),
            wildcards_called: AtomicU64::new(0),
            first_wildcard: AtomicU64::new(u64::MAX),
            state: Lock::new(state, owner),
        })
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, ChannelState> {
        self.state.lock()
    }

    #[inline]
    pub fn is_bounded(&self) -> bool {
        self.capacity.load(Relaxed) != usize::MAX
    }

    pub fn has_room(&self, len: usize) -> bool {
        self.queued.load(Relaxed).saturating_add(cost(len)) <= self.capacity.load(Relaxed)
    }

    #[inline]
    pub fn share(self: &Arc<Self>, len: usize) -> Option<Share> {
        self.is_bounded().then(|| {
            self.queued.fetch_add(cost(len), Relaxed);
            Share(self.clone(), cost(len))
        })
    }

    /// What follows a call's name in a stall warning.
    pub fn describe(&self) -> String {
        format!(
            " on {} {:?}",
            if self.label.is_service() { "actor" } else { "channel" },
            self.label.name
        )
    }

    #[inline]
    pub fn wildcards_called(&self) -> u64 {
        self.wildcards_called.load(Relaxed)
    }

    #[inline]
    pub fn first_wildcard(&self) -> u64 {
        self.first_wildcard.load(Acquire)
    }

    #[inline]
    pub fn has_wildcards(&self) -> bool {
        self.first_wildcard() != u64::MAX
    }

    /// Queues a wildcard: a new one, or one that comes back with its `ticket`. Returns that.
    pub fn add_wildcard(&self, ticket: Option<u64>, activity: Activity) -> u64 {
        let mut state = self.lock();
        let ticket = ticket.unwrap_or_else(|| {
            self.wildcards_called.store(self.wildcards_called() + 1, Relaxed);
            self.wildcards_called()
        });
        state.wildcards.insert(ticket, Turn::new(activity, 0));
        self.first_wildcard.store(state.wildcards.first().unwrap_or(ticket), Release);
        ticket
    }

    /// Returns the receives that it was holding up.
    pub fn remove_wildcard(&self, ticket: u64) -> Vec<Waker> {
        let mut state = self.lock();
        state.wildcards.remove(ticket);
        self.first_wildcard.store(state.wildcards.first().unwrap_or(u64::MAX), Release);
        let mut woken = Vec::from_iter(state.wildcards.front().and_then(|next| next.waker.take()));
        woken.extend(state.behind_wildcards.drain().map(|(_, waker)| waker));
        woken
    }

    /// Whether a receive from `peer` comes before every pending wildcard.
    #[inline]
    pub fn lets_pass(&self, turn: &Turn, peer: usize, attempt: &Attempt<'_>) -> bool {
        let passes = || self.first_wildcard() > turn.wildcards_before;
        passes()
            || attempt.waker.is_some_and(|waker| {
                self.lock().behind_wildcards.insert(peer, waker.clone());
                passes()
            })
    }

    #[inline]
    pub fn wake_first_wildcard(&self) -> Option<Waker> {
        if self.has_wildcards() { self.lock().wildcards.front()?.waker.take() } else { None }
    }

    pub fn wake_wildcards(&self) -> Vec<Waker> {
        wakers_of(&mut self.lock().wildcards).collect()
    }
}
