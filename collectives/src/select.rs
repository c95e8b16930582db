//! The table that chooses algorithms: facts in, an algorithm and its reason out.
//!
//! For each task, the first row that is possible and pays is taken. `RANKWIRE_ALGORITHM` takes the
//! first that is possible and has the forced algorithm.

mod model;

use std::sync::atomic::Ordering::Relaxed;

use rankwire_base::{
    log,
    settings::Algorithm::{self, *},
};
use rankwire_core::group::{DEFAULT_WINDOW, Group};

use self::Task::*;
use crate::plan::Plan;

/// The most that piggybacks on the preflight, which sends before it receives.
pub(crate) const LARGEST_INLINE: usize = DEFAULT_WINDOW / 4;
/// The ranks of a core each work on so much at once, and should all find it in the cache.
pub(crate) const SEGMENT: usize = 64 << 10;

/// What an algorithm has to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Task {
    Allreduce,
    Reduce,
    ReduceScatter,
    Scan,
    Broadcast,
    Allgather,
    Gather,
    Scatter,
    Alltoall,
    /// Finding out who sends to whom in a sparse exchange.
    Discover,
    /// Any of those but the last, where some rank's buffers are on a device.
    OnDevices,
}

/// What a choice rests on. It is the same on every rank.
#[derive(Clone, Copy)]
pub(crate) struct Facts {
    pub plan: Plan,
    pub task: Task,
    /// The bytes of the whole payload, with all its blocks.
    pub len: usize,
    /// The same as partial results, which may be wider than elements.
    pub widened: usize,
    /// The size of one partial result.
    pub element: usize,
    /// Whether the operands may come in any order.
    pub commutes: bool,
    /// Whether peers can map every rank's buffers. That is known only after the preflight.
    pub is_shared: bool,
    /// Whether no rank has measured that reading in place is faster. Likewise.
    pub prefers_copying: bool,
}

pub(crate) struct Row {
    pub algorithm: Algorithm,
    tasks: &'static [Task],
    is_possible: fn(&Facts) -> bool,
    pays: fn(&Facts) -> bool,
    reason: &'static str,
}

const fn row(
    algorithm: Algorithm,
    tasks: &'static [Task],
    is_possible: fn(&Facts) -> bool,
    pays: fn(&Facts) -> bool,
    reason: &'static str,
) -> Row {
    Row { algorithm, tasks, is_possible, pays, reason }
}

const fn always(_: &Facts) -> bool {
    true
}

const ON_HOSTS: &[Task] =
    &[Allreduce, Reduce, ReduceScatter, Scan, Broadcast, Allgather, Gather, Scatter, Alltoall];
const BY_PAIRS: &[Task] =
    &[Allreduce, Reduce, ReduceScatter, Broadcast, Allgather, Gather, Scatter, Alltoall];
const BY_HOSTS: &[Task] = &[Allreduce, Reduce, ReduceScatter, Broadcast, Allgather];

#[rustfmt::skip]
static TABLE: [Row; 15] = [
    row(Doubling,     ON_HOSTS,     Facts::fits_inline,    Facts::piggybacking_pays, "the payload is short, so further rounds would cost more than its copies"),
    row(Bruck,        &[Alltoall],  Facts::fits_in_hops,   Facts::hops_pay,          "the blocks are short, and there are many ranks"),
    row(Hierarchical, BY_HOSTS,     Facts::keeps_order,    Facts::hosts_pay,         "ranks share hosts, so each byte need cross the network only once"),
    row(Segmented,    &[Allreduce], Facts::has_segments,   Facts::segments_pay,      "ranks share cores, and a segment stays in the core's cache"),
    row(Direct,       BY_PAIRS,     always,                Facts::reading_pays,      "the ranks share memory, and reading in place saves a copy"),
    row(Tree,         &[Broadcast, Scan], always,          always,                   "chunks flow through every rank at once"),
    row(Pairwise,     &[Allreduce, Allgather], always,     Facts::are_few,           "there are few ranks, so each can send to each"),
    row(Halving,      &[Allreduce], always,                Facts::halving_pays,      "there are many ranks, so a ring would take too many steps, or reorder operands"),
    row(Ring,         &[Allreduce, Allgather], Facts::can_reorder, always,           "the payload is long, and a ring sends least over two links"),
    row(Pairwise,     BY_PAIRS,     always,                always,                   "each rank has a part for each other, in rank order"),
    row(Bruck,        &[Discover],  always,                Facts::all_counts_pay,    "there are few ranks, so each can have a count from each"),
    row(Pairwise,     &[Discover],  always,                always,                   "there are many ranks, so each tells only its neighbours"),
    row(Direct, &[], always, always, "the call is on a stream, and the kernels of one host signal each other"),
    row(Direct, &[OnDevices], Facts::may_read_devices, always, "the devices read each other's memory"),
    row(Staged,       &[OnDevices], always,                always,                   "not every rank can read every other's device"),
];

/// A row of the table, and whether it was forced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Choice(usize);

impl Choice {
    /// What the group's latest collective has chosen.
    pub fn last_of(group: &Group) -> Option<Self> {
        Some(Self(group.last_choice.load(Relaxed))).filter(|choice| choice.0 < 2 * TABLE.len())
    }

    /// The algorithm.
    #[inline]
    pub fn algorithm(self) -> Algorithm {
        TABLE[self.0 / 2].algorithm
    }

    /// Why it was taken.
    pub fn reason(self) -> &'static str {
        if self.0 % 2 == 1 { "RANKWIRE_ALGORITHM forces it" } else { TABLE[self.0 / 2].reason }
    }

    /// The row for device buffers that turn out not to reach each other.
    pub(crate) fn staged() -> Self {
        Self(2 * (TABLE.len() - 1))
    }

    /// The row for calls that the devices run by themselves.
    pub(crate) fn resident() -> Self {
        Self(2 * (TABLE.len() - 3))
    }

    /// Keeps it as the group's latest, and logs it if it differs from the one before.
    #[inline]
    pub(crate) fn note(self, group: &Group, facts: &Facts) -> Algorithm {
        #[cold]
        fn changed(choice: Choice, group: &Group, Facts { task, len, .. }: &Facts) {
            group.last_choice.store(choice.0, Relaxed);
            if log::may_want_debug() {
                let (name, reason, size) =
                    (choice.algorithm().name(), choice.reason(), group.size());
                log!(DEBUG, "{task:?} of {len} bytes on {size} ranks takes `{name}`: {reason}");
            }
        }
        if group.last_choice.load(Relaxed) != self.0 {
            changed(self, group, facts);
        }
        self.algorithm()
    }
}

impl Facts {
    /// The table's first row, if it is taken. That has to be known before the preflight.
    #[inline]
    pub fn piggybacks(&self) -> Option<Choice> {
        let forced = self.plan.tuning.algorithm;
        let is_taken = self.fits_inline()
            && forced.map_or_else(|| self.piggybacking_pays(), |it| it == Doubling);
        is_taken.then_some(Choice(forced.is_some().into()))
    }

    /// The choice among the other rows.
    pub fn choose(&self) -> Choice {
        let possible = || {
            TABLE
                .iter()
                .enumerate()
                .skip(1)
                .filter(|(_, row)| row.tasks.contains(&self.task) && (row.is_possible)(self))
        };
        let forced = possible().find(|(_, row)| Some(row.algorithm) == self.plan.tuning.algorithm);
        let usual = || {
            possible()
                .find(|(_, row)| (row.pays)(self))
                .expect("each task has a row that always pays")
        };
        Choice(2 * forced.unwrap_or_else(usual).0 + usize::from(forced.is_some()))
    }
}

#[cfg(test)]
mod tests {
    use rankwire_core::group::Placement;

    use super::*;
    use crate::plan::Tuning;

    const MIB: usize = 1 << 20;

    fn allreduce(size: usize, ranks_per_core: u16, prefers_copying: bool) -> Facts {
        let placement = Placement {
            one_host: true,
            shares_memory: true,
            ranks_per_core,
            in_blocks: true,
            hosts: 1,
            most_on_a_host: size as u32,
        };
        let plan = Plan { size, placement, tuning: Tuning::default() };
        Facts {
            plan,
            task: Allreduce,
            len: MIB,
            widened: MIB,
            element: 4,
            commutes: true,
            is_shared: false,
            prefers_copying,
        }
    }

    #[test]
    fn a_measurement_chooses_only_between_algorithms_that_give_the_same_bits() {
        assert_eq!(
            [true, false].map(|copies| allreduce(2, 1, copies).choose().algorithm()),
            [Pairwise, Direct]
        );
        for (size, ranks_per_core, shift) in
            (2..70).flat_map(|size| (0..60).map(move |it| (size, 1 + it % 2, it / 2)))
        {
            for (&task, is_shared) in ON_HOSTS.iter().flat_map(|task| [(task, false), (task, true)])
            {
                let chosen = [true, false].map(|copies| {
                    let facts = Facts {
                        task,
                        is_shared,
                        len: 1 << shift,
                        widened: 1 << shift,
                        ..allreduce(size, ranks_per_core, copies)
                    };
                    facts.choose().algorithm()
                });
                assert!(
                    chosen[0] == chosen[1] || chosen == [Pairwise, Direct] || task == Broadcast,
                    "{task:?} on {size}: {chosen:?}"
                );
            }
        }
    }

    #[test]
    fn an_element_that_would_fill_a_window_never_piggybacks() {
        assert_eq!(allreduce(8, 4, true).choose().algorithm(), Segmented);
        assert_ne!(Facts { element: MIB, ..allreduce(8, 4, true) }.choose().algorithm(), Segmented);
    }

    #[test]
    fn a_forced_ring_never_reorders_an_operator_that_does_not_commute() {
        let mut facts = allreduce(3, 1, false);
        facts.plan.tuning.algorithm = Some(Ring);
        assert_eq!(facts.choose().algorithm(), Ring);
        assert_ne!(Facts { commutes: false, ..facts }.choose().algorithm(), Ring);
    }
}
