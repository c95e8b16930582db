//! A group that a collective is about to make.

use std::sync::Arc;

use super::{Call, Group};
use crate::{engine::Engine, frame::derive_route};

/// Holds a new group's place, since a faster member may use it before this rank has it.
pub struct Nascent {
    engine: Arc<Engine>,
    /// Taken once the group is made.
    route: Option<u64>,
}

impl Nascent {
    /// Call this before `call` sends anything. The ranks of one `color` make one group.
    pub fn new(call: &Call, color: u64) -> Self {
        // No channel has such a name, since it is not UTF-8.
        Self::named(call.group(), call.sequence(), &[&[0xff][..], &color.to_le_bytes()].concat())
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
        Self { engine: parent.engine.clone(), route: Some(route) }
    }

    /// Makes the group of these world ranks, in which this one is number `rank`.
    pub fn finish(mut self, rank: usize, members: Vec<usize>) -> Arc<Group> {
        let route = self.route.take().expect("only `finish` takes it");
        Group::new(self.engine.clone(), route, rank, members)
    }
}

impl Drop for Nascent {
    fn drop(&mut self) {
        if let Some(route) = self.route {
            self.engine.close_group(route);
        }
    }
}
