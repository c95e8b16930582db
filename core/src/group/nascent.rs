//! A group that a collective is about to make.

use std::sync::Arc;

use super::{Call, Group};
use crate::{
    engine::{Engine, ledger::Break},
    frame::derive_route,
};

/// Holds a new group's place, since a faster member may use it before this rank has it.
pub struct Nascent {
    engine: Arc<Engine>,
    /// Taken once the group is made.
    route: Option<u64>,
    /// The group and the number of the collective that makes it.
    maker: Option<(u64, u64)>,
}

impl Nascent {
    /// Call this before `call` sends anything. The ranks of one `color` make one group.
    pub fn new(call: &Call, color: u64) -> Self {
        // No channel has such a name, since it is not UTF-8.
        let name = [&[0xff][..], &color.to_le_bytes()].concat();
        let mut nascent = Self::named(call.group(), call.sequence(), &name);
        nascent.maker = Some((call.group().route, call.sequence()));
        nascent
    }

    /// The group that this round of `shrink` makes, if it makes one.
    pub(super) fn of_survivors(parent: &Group, round: u64) -> Self {
        Self::named(parent, round, &[0xfe])
    }

    fn named(parent: &Group, number: u64, name: &[u8]) -> Self {
        let route = derive_route(parent.route, number, name);
        let mut state = parent.engine.lock();
        // If the parent was closed just now, the rank may be leaving, and the call fails anyway.
        if state.groups.get(parent.route).is_some() {
            state.groups.enter(route);
        }
        Self { engine: parent.engine.clone(), route: Some(route), maker: None }
    }

    /// Makes the group of these world ranks, in which this one is number `rank`.
    pub fn finish(mut self, rank: usize, members: Vec<usize>) -> Arc<Group> {
        let route = self.route.take().expect("only finishing takes it");
        Group::new(self.engine.clone(), route, rank, members)
    }

    /// For tests: makes a copy of `group` whose collectives take each member to be on that host.
    pub fn finish_on_hosts(mut self, group: &Group, host_of_each: Vec<u32>) -> Arc<Group> {
        assert_eq!(host_of_each.len(), group.size());
        let route = self.route.take().expect("only finishing takes it");
        let members = group.members().to_vec();
        Group::on_hosts(self.engine.clone(), route, group.rank(), members, host_of_each)
    }
}

impl Drop for Nascent {
    fn drop(&mut self) {
        let Some(route) = self.route else { return };
        // The collective may have succeeded on other members. They must not take this rank for the cause.
        if let Some((parent, sequence)) = self.maker {
            let mut state = self.engine.lock();
            let failure =
                state.groups.get(parent).and_then(|table| table.failure(sequence).cloned());
            if let Some(cause) = failure {
                state.break_group(Break { group: route, from: 0, cause });
            }
        }
        self.engine.close_group(route);
    }
}
