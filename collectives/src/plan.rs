//! The facts that are the same on every rank, a small cost model, and how to cut a stream of chunks.
//!
//! Nothing here may depend on timing, or on which transport a pair ended up with: the choice of an
//! algorithm decides the order of floating-point operations.

use rankwire_base::settings::Algorithm;
use rankwire_core::group::Placement;

use crate::{doubling::Doubling, split};

/// What all of a call's pipes may hold together. The allocator may keep as much for each thread that
/// has drained them.
const IN_FLIGHT: usize = 4 << 20;
/// Some ranks of a core meet at one of them. That has a link to each, and a rank's links must stay
/// logarithmically few. Rounding can double this.
const MOST_RANKS_PER_LEADER: usize = 4;

/// Overrides, so that tests reach every path with little data. The same on every rank.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tuning {
    /// As `RANKWIRE_ALGORITHM`, which it overrides.
    pub algorithm: Option<Algorithm>,
    /// The size of a chunk in bytes.
    pub chunk: Option<usize>,
}

/// In nanoseconds. Only their ratios matter.
pub(crate) struct Costs {
    /// A message's way from one rank to the next.
    latency: f32,
    /// A rank's own work per message.
    overhead: f32,
    pub per_byte_sent: f32,
    pub per_byte_reduced: f32,
    /// The chunk that keeps the path busy and the data in the cache.
    pub chunk: usize,
    /// How many should be in flight.
    pub depth: usize,
}

impl Costs {
    /// The time that `steps` steps with a message to each of `peers` add, beyond their bytes.
    pub fn steps(&self, steps: usize, peers: usize) -> f32 {
        steps as f32 * (self.latency + peers.saturating_sub(1) as f32 * self.overhead)
    }
}

pub(crate) const MEMORY: Costs = Costs {
    latency: 250.0,
    overhead: 80.0,
    per_byte_sent: 0.05,
    per_byte_reduced: 0.03,
    chunk: 16 << 10,
    depth: 3,
};
const LOOPBACK: Costs = Costs {
    latency: 6000.0,
    overhead: 4000.0,
    per_byte_sent: 0.25,
    per_byte_reduced: 0.03,
    // With its preamble, it fits in four of loopback's segments.
    chunk: 255 << 10,
    depth: 3,
};
const NETWORK: Costs = Costs {
    latency: 25_000.0,
    overhead: 4000.0,
    per_byte_sent: 0.4,
    per_byte_reduced: 0.03,
    chunk: 256 << 10,
    depth: 12,
};
/// A wait costs a switch of processes when ranks share cores.
const CROWDED_LATENCY: f32 = 3000.0;

/// How to cut and pace a stream of chunks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pace {
    /// A whole number of elements.
    pub chunk: usize,
    pub depth: usize,
    pub window: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub size: usize,
    pub placement: Placement,
    pub tuning: Tuning,
}

impl Plan {
    pub fn costs(&self) -> Costs {
        let mut costs = match self.placement {
            Placement { shares_memory: true, .. } => MEMORY,
            Placement { one_host: true, .. } => LOOPBACK,
            _ => NETWORK,
        };

        if self.placement.is_crowded() {
            costs.latency += CROWDED_LATENCY;
        }
        costs
    }

    /// The pattern of the preflight. Where ranks share cores, each round costs every rank a turn on
    /// its core, so only one rank for each core takes part in the doubling.
    #[inline]
    pub fn doubling(&self) -> Doubling {
        let (Placement { ranks_per_core, one_host, .. }, size) = (self.placement, self.size);
        let is_plain = self.tuning.algorithm.is_some_and(|it| it != Algorithm::Segmented);
        let leaders = if ranks_per_core > 1 && one_host && size > 2 && !is_plain {
            size.div_ceil(MOST_RANKS_PER_LEADER.min(ranks_per_core.into()))
        } else {
            size
        };
        Doubling { size, levels: leaders.ilog2() }
    }

    /// The children of each of so many `nodes` in a broadcast of `len` bytes: a chain sends least,
    /// and a tree starts sooner.
    pub fn fan_out(&self, len: usize, nodes: usize) -> usize {
        let (costs, chunk) = (self.costs(), self.pace(1, 1, 1).chunk);
        let hop = costs.latency + chunk.min(len) as f32 * costs.per_byte_sent;
        let extra_hops = nodes as f32 - 1.0 - nodes.ilog2() as f32;
        if extra_hops * hop <= len as f32 * costs.per_byte_sent { 1 } else { 2 }
    }

    /// The pace for a rank that receives from `peers` peers, whose pipes each carry `streams`
    /// streams of chunks.
    pub fn pace(&self, element: usize, peers: usize, streams: usize) -> Pace {
        self.pace_at_least(1, element, peers, streams)
    }

    /// Likewise, with at least `depth` chunks in flight.
    pub fn pace_at_least(
        &self,
        depth: usize,
        element: usize,
        peers: usize,
        streams: usize,
    ) -> Pace {
        let (costs, peers) = (self.costs(), peers.max(1));
        let depth = costs.depth.div_ceil(peers).max(depth);
        // A pipe must never need more than half its window.
        let per_window = 2 * streams * (depth + 1);
        let chunk = self.tuning.chunk.unwrap_or(costs.chunk).min(IN_FLIGHT / peers / per_window);
        let chunk = (chunk / element).max(1) * element;
        let least = (chunk * per_window) + 4 * split::ROUNDING;
        Pace {
            chunk,
            depth,
            window: if self.tuning.chunk.is_some() { least } else { least.max(IN_FLIGHT / peers) },
        }
    }

    /// What a rank reduces from its peers' memory between two meetings.
    pub fn direct_share(&self) -> usize {
        let usual = if self.placement.is_crowded() { 4 << 20 } else { 512 << 10 };
        self.tuning.chunk.map_or(usual, |chunk| 3 * chunk)
    }

    /// What a collective that stages its data takes on at a time.
    pub fn stage(&self, element: usize) -> usize {
        let bytes = self.tuning.chunk.map_or(4 << 20, |chunk| 5 * chunk * self.size);
        (bytes / element).max(1) * element
    }
}
