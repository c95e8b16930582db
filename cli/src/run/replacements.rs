//! Which lost ranks `--respawn` replaces. No I/O here.
//!
//! A replacement has the *place* of its rank: the label, the files, the cores and the program. In the job it
//! has a world rank of its own.

use std::collections::{BTreeMap, BTreeSet};

/// A newcomer is told of this many members, in case some are about to die too.
const MOST_ROOTS: usize = 8;

#[derive(Default)]
pub struct Replacements {
    left: usize,
    /// By place, the world rank and the address of each process that is in the job.
    members: BTreeMap<usize, (usize, String)>,
    /// The place of each process that has ever joined, by its world rank.
    places: BTreeMap<usize, usize>,
    /// The places whose newcomers have yet to be let in.
    waiting: BTreeSet<usize>,
}

impl Replacements {
    pub fn new(most: usize) -> Self {
        Self { left: most, ..Self::default() }
    }

    /// Returns whether it is a replacement.
    pub fn on_joined(&mut self, place: usize, world_rank: usize, address: String) -> bool {
        self.members.insert(place, (world_rank, address));
        self.places.insert(world_rank, place);
        self.waiting.remove(&place)
    }

    /// Returns whether the process was a newcomer that was never let in.
    pub fn on_exit(&mut self, place: usize) -> bool {
        self.members.remove(&place);
        self.waiting.remove(&place)
    }

    pub fn place_of(&self, world_rank: usize) -> Option<usize> {
        self.members.iter().find(|(_, (known, _))| *known == world_rank).map(|(&place, _)| place)
    }

    /// Before any of them is replaced, so that no newcomer is sent to their host.
    pub fn on_lost(&mut self, places: &[usize]) {
        places.iter().for_each(|place| _ = self.members.remove(place));
    }

    /// Like [`place_of`](Self::place_of), also for a rank that has ended.
    pub fn last_place_of(&self, world_rank: usize) -> Option<usize> {
        self.places.get(&world_rank).copied()
    }

    pub fn world_rank_in(&self, place: usize) -> usize {
        self.members.get(&place).map_or(place, |(world_rank, _)| *world_rank)
    }

    /// The `RANKWIRE_ROOT` of a replacement, if one is left and there is a job to join.
    pub fn replace(&mut self, place: usize) -> Option<String> {
        let roots: Vec<_> =
            self.members.values().take(MOST_ROOTS).map(|(_, address)| &**address).collect();
        self.left = self.left.checked_sub(1).filter(|_| !roots.is_empty())?;
        self.waiting.insert(place);
        Some(roots.join(" "))
    }

    pub fn left(&self) -> usize {
        self.left
    }

    pub fn waiting(&self) -> impl Iterator<Item = usize> {
        self.waiting.iter().copied()
    }
}
