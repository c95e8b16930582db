//! A team is the ranks of one host, or some of them where a host has very many.

use rankwire_core::group::Group;

/// Each member has a link to each, and room in flight for it.
const MOST_RANKS_IN_A_TEAM: usize = 32;

/// In the order of their hosts' lowest ranks. The teams of one host follow each other.
pub(super) struct Teams<'a>(Vec<&'a [usize]>);

impl<'a> Teams<'a> {
    pub fn of(group: &'a Group) -> Self {
        let teams = group.hosts().iter().flat_map(|ranks| {
            ranks.chunks(ranks.len().div_ceil(ranks.len().div_ceil(MOST_RANKS_IN_A_TEAM)))
        });
        Self(teams.collect())
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// In ascending order.
    pub fn members(&self, team: usize) -> &'a [usize] {
        self.0[team]
    }

    /// A rank's team, and its position there.
    pub fn find(&self, rank: usize) -> (usize, usize) {
        let place = |team| Some((team, self.members(team).binary_search(&rank).ok()?));
        (0..self.count()).find_map(place).expect("every rank is on a host")
    }

    /// How many ranks the `count` teams have that come before `team` round the ring.
    pub fn ranks_before(&self, team: usize, count: usize) -> usize {
        let teams = self.count();
        (1..=count).map(|back| self.members((team + teams - back) % teams).len()).sum()
    }

    fn sizes(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(|members| members.len())
    }

    pub fn largest(&self) -> usize {
        self.sizes().max().unwrap_or(1)
    }

    pub fn smallest(&self) -> usize {
        self.sizes().min().unwrap_or(1)
    }

    /// No pipe within a team or between parts carries more of a slab than one in so many.
    pub fn fewest_parts_in_a_pipe(&self) -> usize {
        // A rank that is alone takes whole slabs, but in its neighbours' parts.
        let lone = self.sizes().filter(|&size| size == 1).count();
        if lone > 1 { 1 } else { self.sizes().filter(|&size| size > 1).min().unwrap_or(1) }
    }
}
