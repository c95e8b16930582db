//! A group that a collective is about to make.

use std::sync::Arc;

use super::{Call, Group, Members};
use crate::{
    communicator::Communicator,
    engine::Engine,
    protocol::{derive_context, ledger::Break},
};

/// Holds a new group's place, since a faster member may use it before this rank has it.
pub struct PendingGroup {
    engine: Arc<Engine>,
    /// Taken once the group is made.
    communicator: Option<Arc<Communicator>>,
    /// The group and the number of the collective that makes it.
    maker: Option<(Arc<Communicator>, u64)>,
}

impl PendingGroup {
    /// Call this before `call` sends anything. The ranks of one `color` make one group.
    pub fn new(call: &Call, color: u64) -> Self {
        // No channel has such a name, since it is not UTF-8.
        let name = [&[0xff][..], &color.to_le_bytes()].concat();
        let mut pending = Self::named(call.group(), call.sequence(), &name, false);
        pending.maker = Some((call.group().communicator.clone(), call.sequence()));
        pending
    }

    /// The group that this round of `shrink` or `grow` makes, if it makes one.
    pub(super) fn of_survivors(parent: &Group, round: u64) -> Self {
        Self::named(parent, round, &[0xfe], true)
    }

    fn named(parent: &Group, number: u64, name: &[u8], replaces: bool) -> Self {
        let context = derive_context(parent.id(), number, name);
        let communicator = parent.engine.add_communicator(context, parent.id(), replaces);
        Self { engine: parent.engine.clone(), communicator: Some(communicator), maker: None }
    }

    /// Makes the group of these world ranks, in which this one is number `rank`.
    pub fn finish(self, rank: usize, members: Vec<usize>) -> Arc<Group> {
        let members = Members::new(self.engine.roster(), members, None);
        self.finish_with(rank, members)
    }

    /// Makes a group with the members of `group`. It shares the tables, which grow with their number.
    pub fn finish_like(self, group: &Group) -> Arc<Group> {
        self.finish_with(group.rank, group.members.clone())
    }

    /// For tests: makes a copy of `group` whose collectives take each member to be on that host.
    pub fn finish_on_hosts(self, group: &Group, host_of_each: &[u32]) -> Arc<Group> {
        let members =
            Members::new(self.engine.roster(), group.members.to_vec(), Some(host_of_each));
        self.finish_with(group.rank, members)
    }

    fn finish_with(mut self, rank: usize, members: Members) -> Arc<Group> {
        let communicator = self.communicator.take().expect("only finishing takes it");
        Group::new(self.engine.clone(), communicator, rank, members)
    }
}

impl Drop for PendingGroup {
    fn drop(&mut self) {
        let Some(communicator) = &self.communicator else { return };
        // The collective may have succeeded on other members. They must not take this rank for the cause.
        if let Some(cause) =
            self.maker.as_ref().and_then(|(parent, sequence)| parent.failure(*sequence))
        {
            self.engine.break_group(Break { group: communicator.context, from: 0, cause });
        }
        self.engine.close_group(communicator);
    }
}
