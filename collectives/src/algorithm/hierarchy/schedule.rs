//! Which slab stops at which team in which turn.
//!
//! A slab's stops are `depth` turns apart, so that many slabs are on their way between two teams.
//! A team has at most two stops in a turn, however many teams there are.

use std::ops::Range;

use smallvec::SmallVec;

use super::even_part;

/// Where the payload's bytes set out.
pub(super) enum Start {
    /// All at one team. With a `fan_out` of 2 they go down a tree, and with 1 round the ring.
    At { team: usize, load: Range<usize>, fan_out: usize },
    /// A load at each team, and all go round the ring at once.
    Everywhere(Vec<Range<usize>>),
}

impl Start {
    pub fn at(team: usize, load: Range<usize>) -> Self {
        Self::At { team, load, fan_out: 1 }
    }
}

/// A slab at a team.
pub(super) struct Stop {
    pub slab: Range<usize>,
    /// How many teams along the ring it is from where it set out.
    pub number: usize,
    /// The team that it comes from, unless it sets out here.
    pub previous: Option<usize>,
    pub next: SmallVec<[usize; 2]>,
}

pub(super) struct Schedule {
    /// What sets out at each team.
    loads: Vec<Range<usize>>,
    /// The only team with a load, if it is so.
    origin: Option<usize>,
    fan_out: usize,
    stops: usize,
    /// How many slabs each load is cut into.
    slabs: usize,
    pub element: usize,
    pub depth: usize,
}

impl Schedule {
    /// Each slab makes so many `stops`, and has at most `slab` bytes in whole elements.
    pub fn new(
        start: Start,
        teams: usize,
        stops: usize,
        (slab, element): (usize, usize),
        depth: usize,
    ) -> Self {
        let (loads, origin, fan_out) = match start {
            Start::Everywhere(loads) => (loads, None, 1),
            Start::At { team, load, fan_out } => {
                let mut loads = vec![0..0; teams];
                loads[team] = load;
                (loads, Some(team), fan_out)
            }
        };
        let slabs = loads.iter().map(|load| load.len().div_ceil(slab)).fold(1, usize::max);
        Self { loads, origin, fan_out, stops, slabs, element, depth }
    }

    pub fn longest_slab(&self) -> usize {
        let first_slab = |load| even_part(load, self.element, self.slabs, 0).len();
        self.loads.iter().map(first_slab).max().unwrap_or(0)
    }

    /// The hops after which the next wave of `depth` slabs sets out. Where all teams have a load,
    /// that is when the last wave makes its last stop, so that the network never idles.
    fn period(&self) -> usize {
        if self.origin.is_some() { 1 } else { (self.stops - 1).max(1) }
    }

    fn hops_to(&self, number: usize) -> usize {
        if self.fan_out == 1 { number } else { (number + 1).ilog(self.fan_out) as usize }
    }

    pub fn turns(&self) -> usize {
        let last_wave = (self.slabs - 1) / self.depth;
        (last_wave * self.period() + self.hops_to(self.stops - 1) + 1) * self.depth
    }

    /// What stops at `team` in this turn, in the order in which every rank handles it.
    pub fn stops(&self, team: usize, turn: usize) -> SmallVec<[Stop; 2]> {
        let Self { fan_out, stops, depth, .. } = *self;
        let (teams, step) = (self.loads.len(), turn / depth);
        let (first, stride) = match self.origin {
            Some(origin) => ((team + teams - origin) % teams, teams),
            None => (step % self.period(), self.period()),
        };
        let stop = |number: usize| {
            let wave = step.checked_sub(self.hops_to(number))? / self.period();
            let origin = (team + teams - number % teams) % teams;
            let index = wave * depth + turn % depth;
            let slab = even_part(&self.loads[origin], self.element, self.slabs, index);
            let team_at = |number| (origin + number) % teams;
            let next = number * fan_out + 1..stops.min((number + 1) * fan_out + 1);
            (!slab.is_empty()).then(|| Stop {
                slab,
                number,
                previous: number.checked_sub(1).map(|before| team_at(before / fan_out)),
                next: next.map(team_at).collect(),
            })
        };
        (first..stops).step_by(stride).filter_map(stop).collect()
    }
}
