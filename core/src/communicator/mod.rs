//! The state of one group: its order of collectives, and how members learn that one will not finish.
//!
//! A rank tells a break to its *contacts*: the peers that it has exchanged collective frames with,
//! or that wait for some. Each waiter waits on a contact, so the news reaches every waiter.

mod channels;
mod closure;
mod openings;
pub mod pipes;
pub mod recovery;

use std::{
    any::Any,
    collections::BTreeMap,
    mem,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    task::Waker,
};

use rankwire_base::error::Cause;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use self::{
    channels::Channels,
    pipes::{Pipe, RunAhead, Spare},
    recovery::Recovery,
};
use crate::{
    activity::{Activity, Awaited, Inspector},
    peer::Peers,
    protocol::{CallId, Control, ledger::Break},
    queue::Queue,
    sync::{AtomicBool, AtomicU64, AtomicUsize, Lock},
};

/// The context of the group that has every rank.
pub(crate) const WORLD: u64 = 0;
/// More invalid calls in a row than this break the group, so that the list stays short.
const MOST_VOIDS: usize = 64;

/// A group is entered before any peer can know of it, so one that the engine does not have is closed.
pub(crate) struct Communicator {
    pub context: u64,
    peers: Arc<Peers>,
    /// These let a collective that meets no trouble do without the lock.
    broken_from: AtomicU64,
    unexpected_fragments: AtomicUsize,
    is_revoked: AtomicBool,
    keeps_buffers: AtomicBool,
    /// `None` once it is closed.
    state: Lock<Option<State>>,
}

#[derive(Default)]
pub(crate) struct State {
    /// This rank's number, and the members' world ranks. There are none until the group is made.
    rank: usize,
    members: Arc<[usize]>,
    next_sequence: u64,
    /// Every member has called the collectives before this one.
    settled: u64,
    /// The collectives that were called and have not finished.
    calls: Queue<Unfinished>,
    broken: Option<Break>,
    /// Collectives to which this rank gave invalid arguments.
    own_voids: Vec<Break>,
    /// Those that this rank has yet to call, to which another did.
    foreign_voids: BTreeMap<u64, Cause>,
    contacts: FxHashMap<usize, Contact>,
    /// The contacts that wait until this rank has called a collective, each with its number.
    awaiting: Vec<(usize, u64)>,
    /// By sequence and peer.
    pipes: BTreeMap<(u64, usize), Pipe>,
    spare: Spare,
    channels: Channels,
    recovery: Recovery,
    /// Whether `close` has been called. The group then stays only for its unfinished work.
    pub is_closing: bool,
    /// The handle that the program has.
    pub handle: Option<Weak<dyn Any + Send + Sync>>,
    /// To be woken once the lock is released.
    woken: SmallVec<[Waker; 2]>,
}

/// Why a collective cannot begin, and from which one on that breaks the group, if it does.
pub(crate) type Refusal = (Cause, Option<u64>);

#[derive(Default)]
struct Contact {
    /// The collective from which it is absent, once it has left.
    left_from: Option<u64>,
    run_ahead: RunAhead,
}

struct Unfinished {
    activity: Activity,
    waker: Option<Waker>,
    /// The world rank that it was last blocked on, and how far its pipes with that rank had come.
    blocked_on: Option<(usize, u64)>,
    is_suspended: bool,
}

impl State {
    #[inline]
    fn failure(&self, sequence: u64) -> Option<&Cause> {
        self.broken.as_ref().filter(|it| it.from <= sequence).map(|it| &it.cause)
    }

    fn has_left(&self, peer: usize, sequence: u64) -> bool {
        self.contacts
            .get(&peer)
            .and_then(|contact| contact.left_from)
            .is_some_and(|from| from <= sequence)
    }

    fn wake_call(&mut self, sequence: u64) {
        self.woken.extend(self.calls.get(sequence).and_then(|call| call.waker.take()));
    }

    fn wake_calls(&mut self) {
        self.woken.extend(self.calls.iter().filter_map(|(_, call)| call.waker.take()));
        self.woken.extend(self.recovery.wakers());
    }
}

impl Communicator {
    pub fn new(context: u64, peers: Arc<Peers>) -> Arc<Self> {
        Arc::new(Self {
            context,
            broken_from: AtomicU64::new(u64::MAX),
            unexpected_fragments: AtomicUsize::new(0),
            is_revoked: AtomicBool::new(false),
            keeps_buffers: AtomicBool::new(false),
            state: Lock::new(Some(State::default()), peers.owner),
            peers,
        })
    }

    /// Runs `change` under the lock, and then wakes the tasks that can go on. `None` if it is closed.
    #[inline(always)]
    pub fn if_open<T>(&self, change: impl FnOnce(&mut State) -> T) -> Option<T> {
        let mut guard = self.state.lock();
        let state = guard.as_mut()?;
        let outcome = change(state);
        if !state.woken.is_empty() {
            let woken = mem::take(&mut state.woken);
            drop(guard);
            woken.into_iter().for_each(Waker::wake);
        }
        Some(outcome)
    }

    /// Likewise, where a closed group gives the default: nothing, or `false`.
    #[inline(always)]
    pub fn with<T: Default>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        self.if_open(change).unwrap_or_default()
    }

    pub fn is_open(&self) -> bool {
        self.with(|_| true)
    }

    /// Likewise, where a closed group is an error.
    #[inline(always)]
    fn try_with<T>(&self, change: impl FnOnce(&mut State) -> Result<T, Cause>) -> Result<T, Cause> {
        self.if_open(change).unwrap_or_else(|| Err(self.peers.closed_here()))
    }

    pub fn set_members(
        &self,
        rank: usize,
        members: Arc<[usize]>,
        handle: Weak<dyn Any + Send + Sync>,
    ) {
        self.with(|state| {
            (state.rank, state.members, state.handle) = (rank, members, Some(handle));
            self.advance_rounds(state);
        });
    }

    #[inline]
    pub fn is_broken(&self, sequence: u64) -> bool {
        self.broken_from.load(Relaxed) <= sequence
    }

    pub fn failure(&self, sequence: u64) -> Option<Cause> {
        self.with(|state| state.failure(sequence).cloned())
    }

    /// Makes `peer` a contact, before the first frame to it or wait on it.
    pub fn greet(&self, state: &mut State, peer: usize) {
        if !state.contacts.contains_key(&peer) {
            self.peers.tell(peer, &Control::Hello { group: self.context });
            self.add_contact(state, peer);
        }
    }

    pub fn add_contact(&self, state: &mut State, peer: usize) {
        if state.contacts.contains_key(&peer) {
            return;
        }
        state.contacts.insert(peer, Contact::default());
        let voids = state.own_voids.iter().cloned().map(Control::Void);
        voids
            .chain(state.broken.clone().map(Control::Broken))
            .for_each(|it| self.peers.tell(peer, &it));
    }

    fn tell_contacts(&self, state: &State, control: &Control) {
        state.contacts.keys().for_each(|&peer| self.peers.tell(peer, control));
    }

    #[inline]
    fn take_sequence(&self, state: &mut State) -> u64 {
        state.next_sequence += 1;
        if !state.awaiting.is_empty() {
            self.answer_awaiting(state);
        }
        state.next_sequence - 1
    }

    /// Gives a collective its number, and tells whether it is the only unfinished one.
    #[inline]
    pub fn begin_call(&self, activity: Activity) -> Result<(u64, bool), Box<Refusal>> {
        let begun = self.if_open(|state| {
            let sequence = self.take_sequence(state);
            if let Some(cause) = state.failure(sequence) {
                return Err(Box::new((cause.clone(), None)));
            }
            if !state.foreign_voids.is_empty()
                && let Some(cause) = state.foreign_voids.remove(&sequence)
            {
                return Err(Box::new((cause, Some(sequence))));
            }
            let is_alone = state.calls.is_empty();
            let call = Unfinished { activity, waker: None, blocked_on: None, is_suspended: false };
            state.calls.push(sequence, call);
            Ok((sequence, is_alone))
        });
        begun.unwrap_or_else(|| Err(Box::new((self.peers.closed_here(), None))))
    }

    #[inline]
    pub fn end_call(&self, sequence: u64) {
        self.with(|state| {
            state.calls.remove(sequence);
            if !state.pipes.is_empty() {
                self.drop_pipes(state, sequence..sequence + 1);
            }
            // Everyone has called it and the earlier ones, or the group is broken anyway.
            state.settled = state.settled.max(sequence + 1);
            state.own_voids.retain(|void| void.from > sequence);
        });
    }

    /// The slowest rank of a collective is never blocked, so its progress shows only here.
    pub fn note_progress(&self, sequence: u64) {
        self.with(|state| state.calls.get(sequence).map(|call| call.activity.idle_beats = 0));
    }

    /// Suspends a collective, or resumes it with a new `activity`.
    pub fn set_activity(&self, sequence: u64, activity: Option<Activity>) {
        self.with(|state| {
            if let Some(call) = state.calls.get(sequence) {
                call.activity = activity.unwrap_or(Activity { expires: 0, ..call.activity });
                (call.is_suspended, call.blocked_on) = (activity.is_none(), None);
            }
        });
    }

    /// Uses up a place in the order for a call with invalid arguments. Returns where that breaks the group.
    ///
    /// If every rank does the same, the group goes on. A rank whose call is valid breaks it.
    pub fn void_call(&self, cause: &Cause) -> Option<u64> {
        self.with(|state| {
            let sequence = self.take_sequence(state);
            state.foreign_voids.remove(&sequence);
            if state.own_voids.len() == MOST_VOIDS {
                return Some(sequence);
            }
            let void = Break { group: self.context, from: sequence, cause: cause.clone() };
            state.own_voids.push(void.clone());
            self.tell_contacts(state, &Control::Void(void));
            None
        })
    }

    /// Returns whether this rank has made that call, so that it breaks the group.
    pub fn on_void(&self, &Break { from: sequence, ref cause, .. }: &Break) -> bool {
        self.with(|state| {
            if sequence >= state.next_sequence {
                state.foreign_voids.entry(sequence).or_insert_with(|| cause.clone());
            }
            state.calls.get(sequence).is_some()
        })
    }

    /// Fails the collectives from one on. Earlier ones may still finish everywhere.
    pub fn on_break(&self, news: Break) {
        self.with(|state| {
            let from = news.from;
            if state.failure(from).is_none() {
                state.broken = Some(news.clone());
                self.broken_from.store(from, Relaxed);
                self.drop_pipes(state, from..u64::MAX);
                self.tell_contacts(state, &Control::Broken(news));
                state.wake_calls();
            }
        });
    }

    pub fn on_leave(&self, peer: usize, from: u64) {
        self.with(|state| {
            // Only the first word is exact: later ones answer a `Hello` that crossed it.
            state.contacts.entry(peer).or_default().left_from.get_or_insert(from);
            self.advance_rounds(state);
            state.wake_calls();
        });
    }

    /// A peer has gone, or there is news of a panic.
    pub fn on_news(&self) {
        self.with(|state| {
            self.advance_rounds(state);
            self.advance_closures(state);
            state.wake_calls();
        });
    }

    /// The first collective that has stood still for so many `beats`, and the members.
    pub fn stuck_call(&self, beats: u32) -> Option<(u64, Arc<[usize]>)> {
        self.with(|state| {
            let (sequence, _) = state
                .calls
                .iter()
                .find(|(_, call)| call.activity.idle_beats >= beats && call.blocked_on.is_some())?;
            Some((sequence, state.members.clone()))
        })
    }

    /// The members' world ranks.
    pub fn members(&self) -> Arc<[usize]> {
        self.with(|state| state.members.clone())
    }

    /// The first collective whose deadline passes at this beat, and the rounds.
    pub fn newly_overdue(&self, now: u32) -> Vec<CallId> {
        let is_due = |activity: &Activity| activity.overdue_by(now) == Some(0);
        let id = |is_round, number| CallId { group: self.context, is_round, number };
        self.with(|State { calls, recovery, .. }| {
            let collective = calls
                .iter()
                .find(|(_, call)| is_due(&call.activity))
                .map(|(number, _)| id(false, number));
            let rounds = recovery.awaited.iter().filter(|(_, turn)| is_due(&turn.activity));
            rounds.map(|(&number, _)| id(true, number)).chain(collective).collect()
        })
    }

    pub fn has_made(&self, call: CallId) -> bool {
        let next =
            |it: &mut State| if call.is_round { it.recovery.next_round } else { it.next_sequence };
        self.if_open(next).is_none_or(|next| call.number < next)
    }

    pub fn is_waiting_in(&self, CallId { is_round, number, .. }: CallId) -> bool {
        self.with(|state| match is_round {
            true => state.recovery.awaited.contains_key(&number),
            false => state.failure(number).is_none() && state.calls.get(number).is_some(),
        })
    }

    /// `has_message` tells the channels in which a whole message is queued.
    pub fn inspect(&self, has_message: &FxHashSet<u64>, inspector: &mut Inspector<'_>) {
        self.with(|state| {
            for (sequence, Unfinished { activity, blocked_on, .. }) in
                state.calls.iter().filter(|(_, it)| !it.is_suspended)
            {
                let has_unread =
                    |peer| state.pipes.get(&(sequence, peer)).is_some_and(Pipe::has_fragments);
                let awaited = match *blocked_on {
                    Some((peer, _)) if !has_unread(peer) => Awaited::Rank(peer),
                    _ => Awaited::ItsOwnTask,
                };
                inspector(activity, &|| format!(" (collective number {})", sequence + 1), awaited);
            }
            state.recovery.inspect(&state.members, inspector);
            state.channels.inspect(has_message, inspector);
        });
    }

    /// Returns whether it was open.
    pub fn close(&self) -> bool {
        let mut guard = self.state.lock();
        let Some(mut state) = guard.take() else { return false };
        self.broken_from.store(0, Relaxed);
        let from = state.calls.first().unwrap_or(state.next_sequence);
        self.tell_contacts(&state, &Control::Leave { group: self.context, from });
        drop(guard);
        state.wake_calls();
        self.close_channels(state.channels);
        state.woken.into_iter().for_each(Waker::wake);
        true
    }
}
