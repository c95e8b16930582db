//! The pending collectives: for stall warnings, and for failing those that a loss has doomed.

use super::table::{GroupState, Groups};
use crate::engine::{
    State,
    health::GRACE_BEATS,
    ledger::Break,
    survey::{Activity, Awaited, Inspector},
};

/// A collective that was called and has not finished.
pub(crate) struct Unfinished {
    pub sequence: u64,
    pub activity: Activity,
    /// The world rank that it was last blocked on, and how far its pipes with that rank had come.
    pub blocked_on: Option<(usize, u64)>,
}

impl Unfinished {
    #[inline]
    pub fn note_blocked(&mut self, peer: usize, position: u64) {
        if self.blocked_on.replace((peer, position)) != Some((peer, position)) {
            self.activity.idle_beats = 0;
        }
    }
}

impl GroupState {
    /// The slowest rank of a collective is never blocked, so its progress shows only here.
    pub(super) fn note_progress(&mut self, sequence: u64) {
        if let Some(index) = self.position(sequence) {
            self.unfinished[index].activity.idle_beats = 0;
        }
    }
}

impl Groups {
    pub fn inspect(&mut self, inspector: &mut Inspector<'_>) {
        for (_, group) in self.iter() {
            for Unfinished { sequence, activity, blocked_on } in &mut group.unfinished {
                let has_unread = |peer| {
                    group.pipes.get(&(*sequence, peer)).is_some_and(|pipe| !pipe.pieces.is_empty())
                };
                let awaited = match *blocked_on {
                    Some((peer, _)) if !has_unread(peer) => Awaited::Rank(peer),
                    _ => Awaited::ItsOwnTask,
                };
                inspector(activity, &|| format!(" (collective number {})", *sequence + 1), awaited);
            }
            let awaited: Vec<_> = group
                .recovery
                .awaited
                .keys()
                .map(|&round| group.recovery.waits_for(round))
                .collect();
            for (activity, member) in group.recovery.awaited.values_mut().zip(awaited) {
                inspector(
                    activity,
                    &String::new,
                    member
                        .map_or(Awaited::ItsOwnTask, |member| Awaited::Rank(group.members[member])),
                );
            }
        }
    }
}

impl State {
    /// Breaks the groups in which a collective stands still while a member is lost.
    ///
    /// The ranks that would find out by waiting on that member may be computing. One that still moves
    /// is let be, since the member may have done its part before it died.
    pub fn break_groups_with_losses(&mut self) {
        if self.ledger.lost.is_empty() {
            return;
        }
        let doomed = self.groups.iter().filter_map(|(group, state)| {
            let is_stuck = |call: &&Unfinished| {
                call.activity.idle_beats >= GRACE_BEATS && call.blocked_on.is_some()
            };
            let from = state.unfinished.iter().find(is_stuck)?.sequence;
            let cause =
                state.members.iter().find_map(|member| self.ledger.lost.get(member))?.clone();
            Some(Break { group, from, cause })
        });
        for news in doomed.collect::<Vec<_>>() {
            self.break_group(news);
        }
    }
}
