//! When each algorithm is possible, and when it pays.

use rankwire_transport_api::copy::{TWO_CORES_WIN_FROM, has_quick_string_copy, kernel_copy_cost};

use super::{Facts, LARGEST_INLINE, SEGMENT, Task};
use crate::plan::{Costs, MEMORY};

/// So little that no other algorithm's extra rounds could pay.
const TINY: usize = 512;
/// Reading every peer's memory takes a link to each.
const MOST_RANKS_DIRECT: usize = 32;
/// Likewise for sending to every peer, which also needs room in flight for each.
const MOST_RANKS_PAIRWISE: usize = 8;
/// From these sizes per pair, reading in place saves more than its extra rounds cost.
const DIRECT_SHARED_FROM: usize = 16 << 10;
const DIRECT_PRIVATE_FROM: usize = 256 << 10;
const CACHE_OF_A_CORE: usize = 2 << 20;

impl Facts {
    #[inline]
    pub(super) fn fits_inline(&self) -> bool {
        self.widened <= LARGEST_INLINE && (self.task != Task::Alltoall || self.plan.size == 2)
    }

    #[inline]
    pub(super) fn piggybacking_pays(&self) -> bool {
        self.widened <= TINY || self.beats_further_rounds()
    }

    fn beats_further_rounds(&self) -> bool {
        let (size, len, costs) = (self.plan.size, self.widened, self.plan.costs());
        let hosts = self.plan.placement.hosts;
        match self.task {
            Task::Allreduce | Task::Reduce | Task::ReduceScatter | Task::Scan => {
                let phases =
                    if matches!(self.task, Task::Allreduce | Task::Reduce) { 2 } else { 1 };
                let (inline, in_phases) = self.reduction_per_byte(&costs, phases);
                len as f32 * (inline - in_phases) <= phases as f32 * self.flat_steps(&costs)
                    && (len <= 2 * SEGMENT || !self.shares_caches())
                    && (self.task == Task::Scan
                        || !self.hosts_beat_piggybacking(phases, hosts.ilog2() as f32))
            }
            Task::Broadcast => {
                self.extra_bytes_pay(self.in_every_round(), len, size.ilog2() as usize)
            }
            Task::Scatter => {
                self.extra_bytes_pay(self.in_every_round(), len / size * (size - 1), size - 1)
            }
            _ => {
                // A leader sends everything once more to each follower.
                let moved = len * (1 + self.plan.doubling().most_followers());
                self.extra_bytes_pay(moved, len, size - 1)
                    && !self.hosts_beat_piggybacking(1, self.foreign_share())
            }
        }
    }

    /// Whether sending `moved` bytes beats sending `least` in a message to each of `peers`.
    fn extra_bytes_pay(&self, moved: usize, least: usize, peers: usize) -> bool {
        let costs = self.plan.costs();
        moved.saturating_sub(least) as f32 * costs.per_byte_sent <= costs.steps(1, peers)
    }

    /// What the busiest rank sends if the payload goes along in every round.
    fn in_every_round(&self) -> usize {
        let doubling = self.plan.doubling();
        self.len.saturating_mul(doubling.levels as usize + 2 * doubling.most_followers())
    }

    /// The time that one phase of a pairwise exchange or a ring adds, beyond its bytes.
    fn flat_steps(&self, costs: &Costs) -> f32 {
        let others = self.plan.size - 1;
        if others < MOST_RANKS_PAIRWISE { costs.steps(1, others) } else { costs.steps(others, 1) }
    }

    /// The busiest core's time for each byte of a reduction that piggybacks, and of one in so many `phases`.
    fn reduction_per_byte(&self, costs: &Costs, phases: usize) -> (f32, f32) {
        let (doubling, size) = (self.plan.doubling(), self.plan.size as f32);
        let load = f32::from(self.plan.placement.ranks_per_core).min(size);
        // Followers that share their leader's core share its cache too.
        let with_follower =
            if load > 1.0 { costs.per_byte_sent } else { 2.0 * costs.per_byte_sent };
        let inline = doubling.levels as f32 * (costs.per_byte_sent + costs.per_byte_reduced)
            + doubling.most_followers() as f32 * (with_follower + costs.per_byte_reduced);
        let per_share = phases as f32 * costs.per_byte_sent + costs.per_byte_reduced;
        (inline, load * (size - 1.0) / size * per_share)
    }

    /// Whether some ranks pass bytes to each other through the cache of one core.
    fn shares_caches(&self) -> bool {
        self.plan.placement.shares_memory && self.plan.placement.is_crowded() && self.plan.size > 2
    }

    pub(super) fn fits_in_hops(&self) -> bool {
        self.len <= LARGEST_INLINE
    }

    pub(super) fn hops_pay(&self) -> bool {
        let size = self.plan.size;
        size > 3
            && (self.len <= TINY
                || self.extra_bytes_pay(
                    self.in_every_round(),
                    self.len,
                    size - 1 - size.ilog2() as usize,
                ))
    }

    /// Counts from every rank cost less than a round trip to each neighbour while they are tiny.
    pub(super) fn all_counts_pay(&self) -> bool {
        self.plan.size * size_of::<usize>() <= TINY
    }

    /// Whether going from host to host leaves the operands in an order that the operator allows.
    pub(super) fn keeps_order(&self) -> bool {
        self.commutes || self.plan.placement.in_blocks
    }

    fn has_hierarchy(&self) -> bool {
        !self.plan.placement.one_host
            && self.plan.placement.most_on_a_host > 1
            && self.keeps_order()
    }

    /// The share of a payload that comes to a host from the others, if each has as much.
    fn foreign_share(&self) -> f32 {
        1.0 - 1.0 / self.plan.placement.hosts as f32
    }

    /// The time that `len` bytes take for one way round the hosts. A host's ranks share its way to
    /// the network, and the copies among them are made while its bytes travel.
    fn round_of_hosts(&self, costs: &Costs, len: usize) -> f32 {
        let placement = self.plan.placement;
        costs.steps(placement.hosts as usize - 1, 1)
            + MEMORY.steps(2, placement.most_on_a_host as usize - 1)
            + len as f32 * self.foreign_share() * costs.per_byte_sent
    }

    /// Whether `phases` ways round the hosts beat each rank getting so many `copies` from other hosts.
    fn hosts_beat_piggybacking(&self, phases: usize, copies: f32) -> bool {
        let costs = self.plan.costs();
        let crossing = self.widened as f32 * copies * self.plan.placement.most_on_a_host as f32;
        self.has_hierarchy()
            && phases as f32 * self.round_of_hosts(&costs, self.widened)
                < crossing * costs.per_byte_sent
    }

    pub(super) fn hosts_pay(&self) -> bool {
        let (costs, size, here) =
            (self.plan.costs(), self.plan.size as f32, self.plan.placement.most_on_a_host as f32);
        // In a flat algorithm, each rank of the fullest host trades its share with each rank elsewhere.
        let crossing = self.len as f32 / size * here * (size - here);
        // A tree of hosts is never deeper than a tree of ranks.
        self.has_hierarchy()
            && (self.task == Task::Broadcast
                || self.round_of_hosts(&costs, self.len)
                    <= self.flat_steps(&costs) + crossing * costs.per_byte_sent)
    }

    pub(super) fn has_segments(&self) -> bool {
        self.element <= SEGMENT
    }

    pub(super) fn segments_pay(&self) -> bool {
        let (inline, in_phases) = self.reduction_per_byte(&self.plan.costs(), 2);
        !self.is_shared && self.shares_caches() && inline < in_phases
    }

    /// What one rank has for one other.
    fn per_pair(&self) -> usize {
        if self.task == Task::Broadcast { self.len } else { self.len / self.plan.size }
    }

    fn may_read(&self) -> bool {
        let from = if self.is_shared { DIRECT_SHARED_FROM } else { DIRECT_PRIVATE_FROM };
        self.plan.placement.shares_memory
            && self.plan.size <= MOST_RANKS_DIRECT
            && self.per_pair() >= from
    }

    /// Whether copying is a rival to reading in place. It then gives the same bits.
    fn may_copy(&self) -> bool {
        let is_root_alone_busy = self.task == Task::Scatter && self.plan.size > 2;
        // In place, each line that is in its owner's cache moves between cores twice: to be read, and back to be overwritten.
        let is_cached = self.task == Task::Allreduce && self.len <= CACHE_OF_A_CORE;
        !self.plan.placement.is_crowded()
            && self.plan.size <= MOST_RANKS_PAIRWISE
            && !is_root_alone_busy
            && (!self.is_shared || is_cached)
    }

    /// This rank's say in [`prefers_copying`](Self::prefers_copying). It measures only if that matters.
    pub fn this_host_reads_faster(&self) -> bool {
        self.may_read()
            && self.may_copy()
            && match self.task {
                Task::Scan => false,
                _ if self.is_shared => !has_quick_string_copy(),
                // Each byte is used once, and every core is busy either way.
                Task::Gather | Task::Scatter | Task::Alltoall => kernel_copy_cost() < 1.0,
                _ => kernel_copy_cost() < TWO_CORES_WIN_FROM,
            }
    }

    pub(super) fn reading_pays(&self) -> bool {
        self.may_read() && !(self.may_copy() && self.prefers_copying)
    }

    pub(super) fn are_few(&self) -> bool {
        // Once a ring's steps are full, their number costs nothing.
        let Costs { chunk, depth, .. } = self.plan.costs();
        self.plan.size <= MOST_RANKS_PAIRWISE
            && (self.plan.placement.shares_memory || self.per_pair() < chunk * depth)
    }

    /// Halving takes fewer steps. A ring reduces one chunk while the next travels, and has no
    /// followers, whose whole payload goes to a leader and back.
    pub(super) fn halving_pays(&self) -> bool {
        let (costs, size) = (self.plan.costs(), self.plan.size);
        size > MOST_RANKS_PAIRWISE && {
            let followers = usize::from(!size.is_power_of_two());
            let saved = 2 * (size - 1 - size.ilog2() as usize - followers);
            let per_byte = costs.per_byte_reduced
                + followers as f32 * (2.0 * costs.per_byte_sent + costs.per_byte_reduced);
            !self.commutes || self.len as f32 * per_byte < costs.steps(saved, 1)
        }
    }

    pub(super) fn can_reorder(&self) -> bool {
        self.commutes && self.plan.size > 1
    }

    /// Only built-in operators have kernels, and those all commute.
    pub(super) fn may_read_devices(&self) -> bool {
        self.plan.size <= MOST_RANKS_DIRECT && self.commutes
    }
}
