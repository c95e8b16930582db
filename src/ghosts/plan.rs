//! Making a plan: telling each owner which of its elements this rank needs.

use std::collections::BTreeMap;

use bytemuck::Pod;
use rankwire_collectives::Operation;

use super::{
    Ghosts,
    indices::{Indices, STEP, steps},
    transfer::Neighbour,
};
use crate::{Comm, Result};

/// What passes between this rank and one other.
#[derive(Default)]
struct Lists {
    /// The other's indices that this rank needs, and the place of each among the ghosts.
    needed: Vec<usize>,
    places: Vec<usize>,
    /// This rank's that the other needs.
    wanted: Vec<usize>,
}

impl Comm {
    /// Plans the exchange of ghosts on an unstructured mesh. `needs` has the owner of each ghost, and its index there.
    ///
    /// No rank need know who needs its elements. An element may be needed twice, and by its own rank.
    ///
    /// ```
    /// # use rankwire::prelude::*;
    /// # rankwire::block_on(rankwire::local(3, |world| async move {
    /// let next = (world.rank() + 1) % world.size();
    /// let mut plan = world.ghosts::<usize>(&[(next, 1), (0, 0)]).await?;
    /// let (owned, mut ghosts) = ([7, world.rank()], [0; 2]);
    /// plan.fill(&owned, &mut ghosts).await?;
    /// assert_eq!(ghosts, [next, 7]);
    /// # Ok(()) })).unwrap();
    /// ```
    ///
    /// # Errors
    /// `InvalidArgument` if an owner is out of range. This follows the [rules for collectives](Comm#collectives),
    /// which give its other errors and cancel safety.
    #[track_caller]
    pub fn ghosts<T: Pod + Send + Sync>(
        &self,
        needs: &[(usize, usize)],
    ) -> impl Future<Output = Result<Ghosts<T>>> + Send + use<'_, T> {
        let (mut by_rank, count) = (BTreeMap::<usize, Lists>::new(), needs.len());
        for (place, &(owner, index)) in needs.iter().enumerate() {
            let lists = by_rank.entry(owner).or_default();
            lists.needed.push(index);
            lists.places.push(place);
        }
        let checked = match by_rank.last_key_value() {
            Some((&owner, lists)) if owner >= self.size() => Err(format!(
                "in `needs[{}]`, {}",
                lists.places[0],
                self.group.out_of_range("rank", owner)
            )),
            _ => Ok(()),
        };
        let begun = self.begin_group::<T>(Operation::Ghosts, 0, checked);
        async move {
            let (mut collective, pending) = begun?;
            let parts = Vec::from_iter(
                by_rank.iter().map(|(&owner, it)| (owner, bytemuck::cast_slice(&it.needed))),
            );
            let outcome = collective.sparse::<usize>(&parts).await;
            for (rank, wanted) in collective.end(outcome)? {
                by_rank.entry(rank).or_default().wanted = wanted;
            }
            Ok(Ghosts::new(self.copy(pending), by_rank, count))
        }
    }
}

impl<T: Pod + Send + Sync> Ghosts<T> {
    fn new(comm: Comm, by_rank: BTreeMap<usize, Lists>, count: usize) -> Self {
        comm.group.keep_buffers();
        let highest =
            by_rank.iter().filter_map(|(&rank, it)| Some((*it.wanted.iter().max()?, rank))).max();
        let longest = by_rank.values().map(|it| it.wanted.len()).max().unwrap_or(0);
        let (mut neighbours, mut ends) = (Vec::new(), (0, 0));
        for (rank, Lists { places, wanted, .. }) in by_rank {
            let (owned, ghosts) = (ends.0..ends.0 + wanted.len(), ends.1..ends.1 + places.len());
            ends = (owned.end, ghosts.end);
            neighbours.push(Neighbour {
                rank,
                owned,
                ghosts,
                steps: steps(&wanted),
                wanted: Indices::new(wanted),
                places: Indices::new(places),
            });
        }
        let spare = bytemuck::zeroed_vec(longest.min(STEP));
        Self {
            comm,
            neighbours: neighbours.into(),
            count,
            highest,
            spare,
            transfer: None,
            started: None,
        }
    }
}
