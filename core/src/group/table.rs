//! Each group's order of collectives, and how its members learn that one will not finish.
//!
//! A rank tells a break to its *contacts*: the peers that it has exchanged collective frames with,
//! or that wait for some. Each waiter waits on a contact, so the news reaches every waiter.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Weak},
};

use rustc_hash::FxHashMap;

use super::{Group, inspect::Unfinished, pipe::Pipe, recovery::Recovery};
use crate::{
    engine::{State, ledger::Break, links::Links, survey::Activity},
    error::{Cause, ErrorKind},
    frame::Control,
    keyed::Keyed,
};

/// The route of the group that has every rank.
pub(crate) const WORLD: u64 = 0;
/// More invalid calls in a row than this break the group, so that the list stays short.
const MOST_VOIDS: usize = 64;

/// The open groups. A group is entered before any peer can know of it, so an unknown one is closed.
#[derive(Default)]
pub(crate) struct Groups(Keyed<u64, GroupState>);

#[derive(Default)]
pub(crate) struct GroupState {
    next_sequence: u64,
    /// The collectives that were called and have not finished, in order.
    pub(super) unfinished: VecDeque<Unfinished>,
    broken: Option<(u64, Cause)>,
    /// Collectives to which this rank gave invalid arguments.
    own_voids: Vec<(u64, Cause)>,
    /// Those that this rank has yet to call, to which another did.
    foreign_voids: BTreeMap<u64, Cause>,
    /// For each contact, the collective from which it is absent, once it has left.
    contacts: Keyed<usize, Option<u64>>,
    /// By sequence and peer.
    pub(super) pipes: BTreeMap<(u64, usize), Pipe>,
    /// How often each channel name has been opened.
    pub openings: FxHashMap<String, u64>,
    /// Whether `close` has been called. The group then stays only for its unfinished work.
    pub is_closing: bool,
    pub handle: Weak<Group>,
    /// This rank's number, and the members' world ranks. There are none until the group is made.
    pub(super) rank: usize,
    pub(super) members: Arc<[usize]>,
    pub recovery: Recovery,
}

impl Groups {
    pub fn with_world() -> Self {
        let mut groups = Self::default();
        groups.enter(WORLD);
        groups
    }

    pub fn enter(&mut self, group: u64) {
        self.0.insert(group, GroupState::default());
    }

    pub fn iter(&mut self) -> impl Iterator<Item = (u64, &mut GroupState)> {
        self.0.iter_mut().map(|(&group, state)| (group, state))
    }

    /// Why the waits on a group's channels fail, if a member has called `shrink`.
    #[inline]
    pub fn revocation(&self, group: u64) -> Option<Cause> {
        self.0.get(&group)?.recovery.revoked.clone()
    }

    /// Whether this rank has called `shrink` on the group.
    pub fn has_shrunk(&self, group: u64) -> bool {
        self.0.get(&group).is_some_and(|state| state.recovery.has_shrunk)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn get(&mut self, group: u64) -> Option<&mut GroupState> {
        self.0.get_mut(&group)
    }
}

impl GroupState {
    /// Whether frames of this collective may still be wanted.
    pub(super) fn expects(&self, sequence: u64) -> bool {
        self.failure(sequence).is_none()
            && (sequence >= self.next_sequence || self.position(sequence).is_some())
    }

    /// Where a collective is among the unfinished.
    #[inline]
    pub(super) fn position(&self, sequence: u64) -> Option<usize> {
        if self.unfinished.front()?.sequence == sequence {
            return Some(0);
        }
        self.unfinished.binary_search_by_key(&sequence, |call| call.sequence).ok()
    }

    #[inline]
    pub(super) fn failure(&self, sequence: u64) -> Option<&Cause> {
        self.broken.as_ref().filter(|(from, _)| *from <= sequence).map(|(_, cause)| cause)
    }

    #[inline]
    pub(super) fn has_left(&self, peer: usize, sequence: u64) -> bool {
        self.contacts.get(&peer).is_some_and(|left| left.is_some_and(|from| from <= sequence))
    }

    /// Makes `peer` a contact, before the first frame to it or wait on it.
    #[inline]
    pub(super) fn greet(&mut self, links: &mut Links, group: u64, peer: usize) {
        if !self.contacts.contains_key(&peer) {
            links.tell(peer, &Control::Hello { group });
            self.add_contact(links, group, peer);
        }
    }

    #[cold]
    fn add_contact(&mut self, links: &mut Links, group: u64, peer: usize) {
        self.contacts.insert(peer, None);
        for (sequence, cause) in self.own_voids.iter().cloned() {
            links.tell(peer, &Control::Void { group, sequence, cause });
        }
        if let Some((from, cause)) = self.broken.clone() {
            links.tell(peer, &Control::Broken { group, from, cause });
        }
    }

    fn tell_contacts(&self, links: &mut Links, control: &Control) {
        self.contacts.keys().for_each(|&peer| links.tell(peer, control));
    }
}

pub(crate) fn closed_here(links: &Links) -> Cause {
    // In a forked child, that is the reason.
    if let Some(cause) = links.gone(links.rank).filter(|cause| cause.kind != ErrorKind::Closed) {
        return cause.clone();
    }
    let message = format!("{} has closed this group", links.roster.describe(links.rank));
    Cause::new(ErrorKind::Closed, links.rank, message)
}

impl State {
    /// Gives a collective its place in the group's order.
    #[inline]
    pub fn begin_call(&mut self, group: u64, activity: Activity) -> Result<u64, Cause> {
        self.last_call = Some(activity);
        let Some(state) = self.groups.get(group) else { return Err(closed_here(&self.links)) };
        let sequence = state.next_sequence;
        state.next_sequence += 1;
        if let Some(cause) = state.failure(sequence) {
            return Err(cause.clone());
        }
        if !state.foreign_voids.is_empty()
            && let Some(cause) = state.foreign_voids.remove(&sequence)
        {
            self.break_group(Break { group, from: sequence, cause: cause.clone() });
            return Err(cause);
        }
        state.unfinished.push_back(Unfinished { sequence, activity, blocked_on: None });
        Ok(sequence)
    }

    #[inline]
    pub fn end_call(&mut self, group: u64, sequence: u64) {
        if let Some(state) = self.groups.get(group) {
            if let Some(index) = state.position(sequence) {
                if index == 0 {
                    state.unfinished.pop_front()
                } else {
                    state.unfinished.remove(index)
                };
            }
            if !state.pipes.is_empty() {
                state
                    .pipes
                    .extract_if((sequence, 0)..(sequence + 1, 0), |_, _| true)
                    .for_each(drop);
            }
            // Everyone has passed the earlier calls, or the group is broken anyway.
            state.own_voids.retain(|(void, _)| *void > sequence);
        }
        self.links.settle();
    }

    /// Uses up a place in the order for a call with invalid arguments.
    ///
    /// If every rank does the same, the group goes on. A rank whose call is valid breaks it.
    pub fn void_call(&mut self, group: u64, cause: Cause) {
        let Some(state) = self.groups.get(group) else { return };
        let sequence = state.next_sequence;
        state.next_sequence += 1;
        state.foreign_voids.remove(&sequence);
        if state.own_voids.len() == MOST_VOIDS {
            return self.break_group(Break { group, from: sequence, cause });
        }
        state.own_voids.push((sequence, cause.clone()));
        state.tell_contacts(&mut self.links, &Control::Void { group, sequence, cause });
    }

    pub fn on_void(&mut self, group: u64, sequence: u64, cause: Cause) {
        let Some(state) = self.groups.get(group) else { return };
        if sequence >= state.next_sequence {
            state.foreign_voids.entry(sequence).or_insert(cause);
        } else if state.position(sequence).is_some() {
            self.break_group(Break { group, from: sequence, cause });
        }
    }

    /// Fails the group's collectives from one on. Earlier ones may still finish everywhere.
    #[cold]
    pub fn break_group(&mut self, news: Break) {
        self.ledger.record(news.clone());
        let Break { group, from, cause } = news;
        if let Some(state) = self.groups.get(group).filter(|state| state.failure(from).is_none()) {
            state.broken = Some((from, cause.clone()));
            state.pipes.retain(|(sequence, _), _| *sequence < from);
            state.tell_contacts(&mut self.links, &Control::Broken { group, from, cause });
            self.parked.wake_all();
        }
    }

    pub fn on_hello(&mut self, peer: usize, group: u64) {
        match self.groups.get(group) {
            Some(state) if state.contacts.contains_key(&peer) => {}
            Some(state) => state.add_contact(&mut self.links, group, peer),
            None => {
                if let Some(Break { from, cause, .. }) = self.ledger.break_of(group).cloned() {
                    self.links.tell(peer, &Control::Broken { group, from, cause });
                }
                self.links.tell(peer, &Control::Leave { group, from: 0 });
            }
        }
    }

    pub fn on_leave(&mut self, peer: usize, group: u64, from: u64) {
        if let Some(state) = self.groups.get(group) {
            // Only the first word is exact: later ones answer a `Hello` that crossed it.
            state.contacts.entry(peer).or_default().get_or_insert(from);
            self.advance_rounds(group);
            self.parked.wake_all();
        }
    }

    /// Returns whether this closed the rank's last group.
    pub fn close_group(&mut self, group: u64) -> bool {
        let Some(state) = self.groups.0.remove(&group) else { return false };
        let from = state.unfinished.front().map_or(state.next_sequence, |call| call.sequence);
        state.tell_contacts(&mut self.links, &Control::Leave { group, from });
        self.channels.close_group(&mut self.links, group);
        self.parked.wake_all();
        self.groups.is_empty()
    }
}
