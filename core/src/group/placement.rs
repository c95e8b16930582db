//! Where a group's members are.

use std::collections::BTreeMap;

use crate::roster::Member;

/// Facts about a group that are the same on every member, so algorithms may be chosen by them.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    /// All members are on one host.
    pub one_host: bool,
    /// All members are on one host and allow shared memory.
    pub shares_memory: bool,
    /// Some member competes with other ranks for a core.
    pub crowded: bool,
    /// Each host's members have consecutive ranks.
    pub in_blocks: bool,
    /// How many hosts have members.
    pub hosts: u32,
    /// The most members that one host has.
    pub most_on_a_host: u32,
}

impl Placement {
    pub(super) fn new<'a>(
        hosts: &[Vec<usize>],
        mut members: impl Iterator<Item = &'a Member> + Clone,
    ) -> Self {
        let one_host = hosts.len() == 1;
        Self {
            one_host,
            shares_memory: one_host && members.clone().all(|member| member.shares_memory),
            crowded: members.any(|member| member.crowded),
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
