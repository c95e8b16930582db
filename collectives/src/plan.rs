//! Choosing an algorithm, from a small cost model and facts that are the same on every rank.
//!
//! Nothing here may depend on timing, or on which transport a pair ended up with: the choice
//! decides the order of floating-point operations.

mod allreduce;
mod hosts;

use rankwire_core::group::{DEFAULT_WINDOW, Placement};

use crate::{seating::Seating, split};

/// What all of a call's pipes may hold together. The allocator may keep as much for each thread that
/// has drained them.
const IN_FLIGHT: usize = 4 << 20;
/// The most that rides on the agreement, which sends before it receives.
pub(crate) const LARGEST_CARGO: usize = DEFAULT_WINDOW / 4;
/// The ranks of a core each work on so much at once, and should all find it in the cache.
const SEGMENT_IN_ROUNDS: usize = 64 << 10;
/// So little that no other algorithm's extra rounds could pay.
const TINY: usize = 512;
/// Reading every peer's memory takes a link to each.
const MOST_RANKS_DIRECT: usize = 32;
/// Likewise for sending to every peer, which also needs room in flight for each.
const MOST_RANKS_PAIRWISE: usize = 8;
/// The ranks of a host that work on one slab. Each has a link to each, and room in flight for it.
pub(crate) const MOST_RANKS_IN_A_TEAM: usize = 32;

/// Some ranks of a core meet at one of them. That has a link to each, and a rank's links must stay
/// logarithmically few. Rounding can double this.
const MOST_RANKS_AT_A_SEAT: usize = 4;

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
    /// An allreduce in logarithmically many rounds, each with half as much as the last, and back.
    Halving,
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

        if self.placement.is_crowded() {
            costs.latency += CROWDED_LATENCY;
        }
        costs
    }

    /// The pattern of the agreement. Where ranks share cores, each round costs every rank a turn on
    /// its core, so only one rank for each core takes part in the doubling.
    #[inline]
    pub fn seating(&self) -> Seating {
        let (Placement { ranks_per_core, one_host, .. }, size) = (self.placement, self.size);
        let gathers = ranks_per_core > 1 && one_host && size > 2 && self.tuning.algorithm.is_none();
        let seats = if gathers {
            size.div_ceil(MOST_RANKS_AT_A_SEAT.min(ranks_per_core.into()))
        } else {
            size
        };
        Seating { size, levels: seats.ilog2() }
    }

    /// The rounds of the busiest rank in the agreement.
    fn rounds(&self) -> f32 {
        let seating = self.seating();
        (seating.levels as usize + 2 * seating.most_guests()) as f32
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
            let (riding, in_phases) = self.reduction_per_byte(costs, phases);
            let steps = phases as f32 * self.flat_steps(costs);
            len as f32 * (riding - in_phases) <= steps
                && (len <= 2 * SEGMENT_IN_ROUNDS || !self.shares_caches())
        })
    }

    /// The busiest core's time for each byte of a reduction that rides, and of one in so many `phases`.
    fn reduction_per_byte(&self, costs: &Costs, phases: usize) -> (f32, f32) {
        let (seating, step) = (self.seating(), costs.per_byte_sent + costs.per_byte_reduced);
        let load = f32::from(self.placement.ranks_per_core).min(self.size as f32);
        // Guests that share their host's core share its cache too.
        let with_guest = if load > 1.0 { costs.per_byte_sent } else { 2.0 * costs.per_byte_sent };
        let riding = seating.levels as f32 * step
            + seating.most_guests() as f32 * (with_guest + costs.per_byte_reduced);
        let share = (self.size - 1) as f32 / self.size as f32;
        (riding, load * share * (phases as f32 * costs.per_byte_sent + costs.per_byte_reduced))
    }

    /// Whether some ranks pass bytes to each other through the cache of one core.
    fn shares_caches(&self) -> bool {
        self.placement.shares_memory && self.placement.is_crowded() && self.size > 2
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
        if self.size <= MOST_RANKS_PAIRWISE
            && (self.placement.shares_memory || per_pair < chunk * depth)
        {
            Algorithm::Pairwise
        } else {
            Algorithm::Pipeline
        }
    }

    /// Like [`bulk`](Self::bulk), for a call that uses its bytes more than once, or whose sender would
    /// otherwise idle. Copying them through shared chunks can then beat reading them in place.
    pub fn bulk_with_reuse(&self, per_pair: usize, shared: bool) -> Algorithm {
        match self.bulk(per_pair, shared) {
            Algorithm::Direct if !shared && self.copies_are_quick() => Algorithm::Pairwise,
            algorithm => algorithm,
        }
    }

    fn copies_are_quick(&self) -> bool {
        self.tuning.algorithm.is_none()
            && !self.placement.is_crowded()
            && self.size <= MOST_RANKS_PAIRWISE
            && self.placement.copies_quickly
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
        let usual = if self.placement.is_crowded() { 4 << 20 } else { 512 << 10 };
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
