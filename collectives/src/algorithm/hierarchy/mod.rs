//! Collectives across hosts, in which a byte enters each host once, or twice in an allreduce.
//!
//! The payload is cut into *slabs*, which travel from one host's [team](teams) of ranks to the
//! next by a [schedule]. Where a slab stops, each member of the team takes one *part* of it. It
//! adds its team's operands to that part or hands its team the result, and passes the part on.
//! This file gives each collective its schedule, and [`executor`] follows it.

mod executor;
mod payload;
mod schedule;
mod teams;

use std::ops::Range;

use self::{
    executor::{Executor, Goal},
    payload::Payload,
    schedule::{Schedule, Start},
    teams::Teams,
};
use crate::{Buffers, Collective, Outcome, Reduction, split};

impl Collective {
    /// Slabs are reduced on their first way round the hosts, and spread on their second.
    pub(crate) async fn allreduce_hierarchical(
        &mut self,
        buffers: Buffers<'_>,
        reduction: Reduction<'_>,
    ) -> Outcome {
        let group = self.call.group().clone();
        let (teams, all) = (Teams::of(&group), 0..buffers.output.len());
        let share = |team| split::part(&all, self.element_size, teams.count(), team);
        let start = if reduction.commutes() {
            Start::Everywhere((0..teams.count()).map(share).collect())
        } else {
            Start::at(0, all)
        };
        self.execute(&teams, start, Payload::whole(0, buffers), Goal::Total(reduction)).await
    }

    /// Slabs go from host to host, and if the operator commutes, to the root's last.
    pub(crate) async fn reduce_hierarchical(
        &mut self,
        bytes: &mut [u8],
        reduction: Reduction<'_>,
        root: usize,
    ) -> Outcome {
        let group = self.call.group().clone();
        let teams = Teams::of(&group);
        let first = if reduction.commutes() { (teams.find(root).0 + 1) % teams.count() } else { 0 };
        let start = Start::at(first, 0..bytes.len());
        let payload = Payload::whole(root, Buffers { input: None, output: bytes });
        self.execute(&teams, start, payload, Goal::Shares(reduction)).await
    }

    /// Each block goes from host to host, and if the operator commutes, to its owner's last.
    pub(crate) async fn reduce_scatter_hierarchical(
        &mut self,
        shares: &[&[u8]],
        output: &mut [u8],
        reduction: Reduction<'_>,
    ) -> Outcome {
        let group = self.call.group().clone();
        let teams = Teams::of(&group);
        let mut blocks: Vec<_> =
            shares.iter().map(|&share| Buffers { input: Some(share), output: &mut [] }).collect();
        blocks[group.rank()].output = output;
        let (payload, mut owned) = Payload::by_team(&teams, blocks);
        let start = if reduction.commutes() {
            owned.rotate_right(1);
            Start::Everywhere(owned)
        } else {
            Start::at(0, 0..payload.len())
        };
        self.execute(&teams, start, payload, Goal::Shares(reduction)).await
    }

    /// Slabs go down a chain or a binary tree of hosts.
    pub(crate) async fn broadcast_hierarchical(
        &mut self,
        bytes: &mut [u8],
        root: usize,
    ) -> Outcome {
        let group = self.call.group().clone();
        let teams = Teams::of(&group);
        let fan_out = self.plan.fan_out(bytes.len(), teams.count());
        let start = Start::At { team: teams.find(root).0, load: 0..bytes.len(), fan_out };
        let payload = Payload::whole(root, Buffers { input: None, output: bytes });
        self.execute(&teams, start, payload, Goal::Copies).await
    }

    /// Fills every rank's block, given this rank's. Each host's blocks go once round the hosts.
    pub(crate) async fn allgather_hierarchical(&mut self, blocks: &mut [&mut [u8]]) -> Outcome {
        let group = self.call.group().clone();
        let teams = Teams::of(&group);
        let blocks = blocks.iter_mut().map(|output| Buffers { input: None, output }).collect();
        let (payload, owned) = Payload::by_team(&teams, blocks);
        self.execute(&teams, Start::Everywhere(owned), payload, Goal::Copies).await
    }

    async fn execute(
        &mut self,
        teams: &Teams<'_>,
        start: Start,
        mut payload: Payload<'_>,
        goal: Goal<'_>,
    ) -> Outcome {
        let (element, stops, streams) = match goal {
            Goal::Total(_) => (self.element_size, 2 * teams.count() - 1, 2),
            // One stream, but partial results may be twice as long as elements.
            Goal::Shares(_) => (self.element_size, teams.count(), 2),
            // A block on its way out, and the parts of two stops.
            Goal::Copies => (1, teams.count(), 3),
        };
        // A rank hears from its own team and from those before it whose parts overlap its own.
        let (peers, parts) = if goal.ends_at_last_team() {
            (2 * teams.largest() + 1, teams.smallest())
        } else {
            (teams.largest() + 1, teams.fewest_parts_in_a_pipe())
        };
        // One chunk always travels while another is worked on.
        let pace = self.plan.pace_at_least(2, element, peers, streams);
        self.call.set_max_in_flight(pace.window);
        let slab = pace.chunk * parts;
        let schedule = Schedule::new(start, teams.count(), stops, (slab, element), pace.depth);
        Executor::new(&mut self.call, teams, &schedule, goal).run(&mut payload).await
    }
}

/// Part `index` of `parts`. Unlike with [`split::part`], none is longer than it has to be, which
/// the windows count on.
fn even_part(range: &Range<usize>, element: usize, parts: usize, index: usize) -> Range<usize> {
    split::chunk(range, range.len().div_ceil(parts * element) * element, index)
}

/// What two ranges have in common, if anything.
fn overlap(a: &Range<usize>, b: &Range<usize>) -> Option<Range<usize>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|common| !common.is_empty())
}
