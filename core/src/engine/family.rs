//! Which open group was made from which, so that a revocation reaches all that stem from its group.

use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Default)]
pub(super) struct Family {
    parents: FxHashMap<u64, u64>,
    children: FxHashMap<u64, FxHashSet<u64>>,
}

impl Family {
    /// A group that `replaces` its maker, as that of `shrink` does, becomes that one's sibling.
    pub fn add(&mut self, group: u64, maker: u64, replaces: bool) {
        if let Some(parent) = if replaces { self.parents.get(&maker).copied() } else { Some(maker) }
        {
            self.parents.insert(group, parent);
            self.children.entry(parent).or_default().insert(group);
        }
    }

    /// Its children pass to its parent.
    pub fn remove(&mut self, group: u64) {
        let parent = self.parents.remove(&group);
        if let Some(siblings) = parent.and_then(|parent| self.children.get_mut(&parent)) {
            siblings.remove(&group);
        }
        for child in self.children.remove(&group).into_iter().flatten() {
            self.parents.remove(&child);
            parent.into_iter().for_each(|parent| self.add(child, parent, false));
        }
    }

    /// The group, and then all that stem from it.
    pub fn with_descendants(&self, group: u64) -> Vec<u64> {
        let (mut all, mut next) = (vec![group], 0);
        while let Some(parent) = all.get(next) {
            all.extend(self.children.get(parent).into_iter().flatten());
            next += 1;
        }
        all
    }
}
