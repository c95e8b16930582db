//! Where a group's members are.

use std::{collections::BTreeMap, sync::Arc};

use derive_more::Deref;
use rankwire_transport_api::roster::Roster;

/// The world rank of each member, with the tables that follow from those. Clones share them.
#[derive(Clone, Deref)]
pub(super) struct Members {
    #[deref(forward)]
    pub ranks: Arc<[usize]>,
    /// The members in order of world rank, to look them up by it.
    pub by_world_rank: Arc<[(usize, usize)]>,
    pub hosts: Arc<[Vec<usize>]>,
    pub placement: Placement,
}

/// Facts about a group that are the same on every member, so algorithms may be chosen by them.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    /// All members are on one host.
    pub one_host: bool,
    /// All members are on one host and allow shared memory.
    pub shares_memory: bool,
    /// The most ranks that compete for a member's core.
    pub ranks_per_core: u16,
    /// Each host's members have consecutive ranks.
    pub in_blocks: bool,
    /// How many hosts have members.
    pub hosts: u32,
    /// The most members that one host has.
    pub most_on_a_host: u32,
}

impl Placement {
    /// Whether some member has to share a core.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.ranks_per_core > 1
    }
}

impl Members {
    /// Only tests give `host_of_each`, which stands in for the roster's hosts.
    pub fn new(roster: &Roster, ranks: Vec<usize>, host_of_each: Option<&[u32]>) -> Self {
        let details = || ranks.iter().map(|&rank| &roster.members[rank]);
        let mut by_host = BTreeMap::<_, Vec<_>>::new();
        for (rank, member) in details().enumerate() {
            by_host.entry(host_of_each.map_or(member.host, |it| it[rank])).or_default().push(rank);
        }
        let mut hosts: Vec<_> = by_host.into_values().collect();
        hosts.sort_unstable_by_key(|ranks| ranks[0]);
        let placement = Placement {
            one_host: hosts.len() == 1,
            shares_memory: hosts.len() == 1 && details().all(|member| member.shares_memory),
            ranks_per_core: details().map(|member| member.ranks_per_core).max().unwrap_or(1),
            in_blocks: hosts.iter().flatten().is_sorted(),
            hosts: hosts.len() as u32,
            most_on_a_host: hosts.iter().map(Vec::len).max().unwrap_or(0) as u32,
        };
        let mut by_world_rank: Vec<_> = ranks.iter().copied().zip(0..).collect();
        by_world_rank.sort_unstable();
        let (ranks, by_world_rank, hosts) = (ranks.into(), by_world_rank.into(), hosts.into());
        Self { ranks, by_world_rank, hosts, placement }
    }
}
