//! When a collective goes by hosts.
//!
//! A host's ranks share its way to the network, so what counts is the bytes of the busiest host.
//! The copies within a host are made while those travel.

use super::{Algorithm, Costs, MEMORY, Pace, Plan, TINY};

impl Plan {
    /// Whether there is a hierarchy to use. Unless the operands `commute`, it must keep their order.
    #[inline]
    fn has_hierarchy(&self, commute: bool) -> bool {
        let placement = &self.placement;
        !placement.one_host && placement.most_on_a_host > 1 && (commute || placement.in_blocks)
    }

    fn forced_or(&self, commute: bool, pays: impl FnOnce() -> bool) -> bool {
        match self.tuning.algorithm {
            None | Some(Algorithm::Latency) => self.has_hierarchy(commute) && pays(),
            Some(Algorithm::Hierarchical) => commute || self.placement.in_blocks,
            Some(_) => false,
        }
    }

    /// The share of a payload that comes to a host from the others, if each has as much.
    fn foreign_share(&self) -> f32 {
        1.0 - 1.0 / self.placement.hosts as f32
    }

    /// The time that `len` bytes take for one way round the hosts.
    fn round_of_hosts(&self, costs: &Costs, len: usize) -> f32 {
        Self::steps(costs, self.placement.hosts as usize - 1, 1)
            + Self::steps(&MEMORY, 2, self.placement.most_on_a_host as usize - 1)
            + len as f32 * self.foreign_share() * costs.per_byte_sent
    }

    /// Whether a reduction or an allgather of `len` bytes in all goes by hosts.
    pub fn goes_by_hosts(&self, len: usize, commute: bool) -> bool {
        self.forced_or(commute, || {
            let (costs, size) = (self.costs(), self.size as f32);
            let here = self.placement.most_on_a_host as f32;
            let crossing = len as f32 / size * here * (size - here);
            self.round_of_hosts(&costs, len)
                <= self.flat_steps(&costs) + crossing * costs.per_byte_sent
        })
    }

    /// A tree of hosts is never deeper than a tree of ranks.
    pub fn broadcast_goes_by_hosts(&self) -> bool {
        self.forced_or(true, || true)
    }

    /// Whether `phases` ways round the hosts take less time than it takes every rank to get
    /// `copies()` times `len` bytes from other hosts in the agreement.
    #[inline]
    fn hosts_beat_riding(&self, len: usize, phases: usize, copies: impl FnOnce() -> f32) -> bool {
        len > TINY && self.tuning.algorithm.is_none() && {
            let costs = self.costs();
            let crossing = len as f32 * copies() * self.placement.most_on_a_host as f32;
            phases as f32 * self.round_of_hosts(&costs, len) < crossing * costs.per_byte_sent
        }
    }

    /// Whether a reduction that could ride on the agreement had better not.
    #[inline]
    pub fn hosts_beat_riding_total(&self, len: usize, phases: usize, commute: bool) -> bool {
        self.has_hierarchy(commute)
            && self.hosts_beat_riding(len, phases, || self.placement.hosts.ilog2() as f32)
    }

    /// Likewise for blocks of `len` bytes in all.
    #[inline]
    pub fn hosts_beat_riding_blocks(&self, len: usize) -> bool {
        self.has_hierarchy(true) && self.hosts_beat_riding(len, 1, || self.foreign_share())
    }

    /// As [`pace`](Self::pace), but one chunk always travels while another is worked on.
    pub fn pace_across_hosts(&self, element: usize, peers: usize, streams: usize) -> Pace {
        self.pace_at_least(2, element, peers, streams)
    }
}
