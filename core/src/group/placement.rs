//! Where a group's members are.

use std::collections::BTreeMap;

use rankwire_transport_api::roster::Member;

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

    pub(super) fn new<'a>(
        hosts: &[Vec<usize>],
        members: impl Iterator<Item = &'a Member> + Clone,
    ) -> Self {
        let one_host = hosts.len() == 1;
        Self {
            one_host,
            shares_memory: one_host && members.clone().all(|member| member.shares_memory),
            ranks_per_core: members.map(|member| member.ranks_per_core).max().unwrap_or(1),
            in_blocks: hosts.iter().flatten().is_sorted(),
            hosts: hosts.len() as u32,
            most_on_a_host: hosts.iter().map(Vec::len).max().unwrap_or(0) as u32,
        }
    }
}

/// The ranks on each host, given the host of each rank.
pub(super) fn ranks_by_host(host_of_each: impl Iterator<Item = u32>) -> Vec<Vec<usize>> {
    let mut by_host = BTreeMap::<_, Vec<_>>::new();
    host_of_each.enumerate().for_each(|(rank, host)| by_host.entry(host).or_default().push(rank));
    let mut hosts: Vec<_> = by_host.into_values().collect();
    hosts.sort_unstable_by_key(|ranks| ranks[0]);
    hosts
}
