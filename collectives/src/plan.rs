//! Choosing an algorithm, from a small cost model and facts that are the same on every rank.
//!
//! Nothing here may depend on timing, or on which transport a pair ended up with: the choice
//! decides the order of floating-point operations.

mod hosts;

use rankwire_core::group::{DEFAULT_WINDOW, Placement};

use crate::split;

/// What all of a call's pipes may hold together. The allocator may keep as much for each thread that
/// has drained them.
const IN_FLIGHT: usize = 4 << 20;
/// The most that rides on the agreement, which sends before it receives.
pub(crate) const LARGEST_CARGO: usize = DEFAULT_WINDOW / 4;
/// So little that no other algorithm's extra rounds could pay.
const TINY: usize = 512;
/// Reading every peer's memory takes a link to each.
const MOST_RANKS_DIRECT: usize = 32;
/// Likewise for sending to every peer, which also needs room in flight for each.
const MOST_RANKS_PAIRWISE: usize = 8;
/// The ranks of a host that work on one slab. Each has a link to each, and room in flight for it.
pub(crate) const MOST_RANKS_IN_A_TEAM: usize = 32;

/// A family of algorithms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// Logarithmically many rounds, each with the whole payload.
    Latency,
    /// Chunks flow round a ring, or down a chain or a tree.
    Pipeline,
    /// Each rank sends each other its part, in chunks.
    Pairwise,
    /// Each rank reads its parts from the others' memory. It gives the same bits as `Pairwise`,
    /// which takes over if the memory cannot be read.
    Direct,
    /// Each host's ranks reduce and spread among themselves, and only that crosses the network.
    Hierarchical,
}

/// Overrides, so that tests reach every path with little data. The same on every rank.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tuning {
    /// Taken by every collective that has it, as far as the payload allows.
    pub algorithm: Option<Algorithm>,
    /// The size of a chunk in bytes.
    pub chunk: Option<usize>,
}

/// In nanoseconds. Only their ratios matter.
struct Costs {
    /// A message's way from one rank to the next.
    latency: f32,
    /// A rank's own work per message.
    overhead: f32,
    per_byte_sent: f32,
    per_byte_reduced: f32,
    /// The chunk that keeps the path busy and the data in the cache.
    chunk: usize,
    /// How many should be in flight.
    depth: usize,
}

const MEMORY: Costs = Costs {
    latency: 250.0,
    overhead: 80.0,
    per_byte_sent: 0.05,
    per_byte_reduced: 0.03,
    chunk: 32 << 10,
    depth: 4,
};
const LOOPBACK: Costs = Costs {
    latency: 6000.0,
    overhead: 4000.0,
    per_byte_sent: 0.25,
    per_byte_reduced: 0.03,
    chunk: 512 << 10,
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
/// From these sizes per pair, reading in place saves more than its extra rounds cost.
const DIRECT_SHARED_FROM: usize = 16 << 10;
const DIRECT_PRIVATE_FROM: usize = 256 << 10;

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
    size: usize,
    placement: Placement,
    tuning: Tuning,
}

impl Plan {
    #[inline]
    pub fn new(size: usize, placement: Placement, tuning: Tuning) -> Self {
        Self { size, placement, tuning }
    }

    fn costs(&self) -> Costs {
        let mut costs = match self.placement {
            Placement { shares_memory: true, .. } => MEMORY,
            Placement { one_host: true, .. } => LOOPBACK,
            _ => NETWORK,
        };
        if self.placement.crowded {
            costs.latency += CROWDED_LATENCY;
        }
        costs
    }

    /// The rounds of the agreement on its longest path.
    fn rounds(&self) -> f32 {
        (self.size.ilog2() + if self.size.is_power_of_two() { 0 } else { 2 }) as f32
    }

    /// The time that `steps` steps with a message to each of `peers` add, beyond their bytes.
    fn steps(costs: &Costs, steps: usize, peers: usize) -> f32 {
        steps as f32 * (costs.latency + (peers.saturating_sub(1)) as f32 * costs.overhead)
    }

    /// Likewise for one phase of a pairwise exchange or a ring.
    fn flat_steps(&self, costs: &Costs) -> f32 {
        if self.size <= MOST_RANKS_PAIRWISE {
            Self::steps(costs, 1, self.size - 1)
        } else {
            Self::steps(costs, self.size - 1, 1)
        }
    }

    /// Whether a `cargo` of that many bytes should ride on the agreement, if `is_cheaper` says so.
    #[inline]
    fn rides(&self, cargo: usize, is_cheaper: impl FnOnce(&Costs) -> bool) -> bool {
        cargo <= LARGEST_CARGO
            && match self.tuning.algorithm {
                None => cargo <= TINY || is_cheaper(&self.costs()),
                Some(forced) => forced == Algorithm::Latency,
            }
    }

    /// Whether a reduction of `len` bytes rides, when otherwise it would take `phases` bulk phases.
    #[inline]
    pub fn reduction_rides(&self, len: usize, phases: usize) -> bool {
        self.rides(len, |costs| {
            let (len, peers) = (len as f32, self.size - 1);
            let riding = self.rounds() * len * (costs.per_byte_sent + costs.per_byte_reduced);
            let per_byte = phases as f32 * costs.per_byte_sent + costs.per_byte_reduced;
            let steps = phases as f32 * self.flat_steps(costs);
            riding <= steps + len * peers as f32 / self.size as f32 * per_byte
        })
    }

    /// Whether `len` bytes ride, when otherwise the busiest rank would move `least` to `peers` peers.
    #[inline]
    pub fn bytes_ride(&self, len: usize, moved: usize, least: usize, peers: usize) -> bool {
        self.rides(len, |costs| {
            moved.saturating_sub(least) as f32 * costs.per_byte_sent <= Self::steps(costs, 1, peers)
        })
    }

    /// What a rank sends in all if `len` bytes go along in every round.
    pub fn in_every_round(&self, len: usize) -> usize {
        len.saturating_mul(self.rounds() as usize)
    }

    /// The bulk algorithm, when each pair exchanges `per_pair` bytes.
    pub fn bulk(&self, per_pair: usize, shared: bool) -> Algorithm {
        if let Some(forced) = self.tuning.algorithm.filter(|&forced| forced != Algorithm::Latency) {
            return forced;
        }
        let direct_from = if shared { DIRECT_SHARED_FROM } else { DIRECT_PRIVATE_FROM };
        if self.placement.shares_memory && self.size <= MOST_RANKS_DIRECT && per_pair >= direct_from
        {
            return Algorithm::Direct;
        }
        // Once a ring's steps are full, their number costs nothing, and it needs only two links.
        let Costs { chunk, depth, .. } = self.costs();
        if self.size <= MOST_RANKS_PAIRWISE && per_pair < chunk * depth {
            Algorithm::Pairwise
        } else {
            Algorithm::Pipeline
        }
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

    fn pace_at_least(&self, depth: usize, element: usize, peers: usize, streams: usize) -> Pace {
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
        let usual = if self.placement.crowded { 4 << 20 } else { 512 << 10 };
        self.tuning.chunk.map_or(usual, |chunk| 3 * chunk)
    }

    /// What a rank takes on per turn of a collective on devices, from all its peers together.
    pub fn turn(&self, all_mapped: bool) -> usize {
        let usual = if all_mapped { 16 << 20 } else { 1 << 20 };
        self.tuning.chunk.map_or(usual, |chunk| chunk * self.size)
    }

    /// What a collective that stages its data takes on at a time.
    pub fn stage(&self, element: usize) -> usize {
        let bytes = self.tuning.chunk.map_or(4 << 20, |chunk| 5 * chunk * self.size);
        (bytes / element).max(1) * element
    }
}
