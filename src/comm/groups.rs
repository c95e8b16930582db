//! Making groups from groups.

use bytemuck::Pod;
use rankwire_base::error::Cause;
use rankwire_collectives::{Collective, Operation};
use rankwire_core::group::PendingGroup;

use super::{Checked, Comm};
use crate::Result;

/// Tells every rank each rank's `words`, and ends the collective with what `check` makes of them.
pub(crate) async fn compare(
    collective: &mut Collective,
    words: &[usize],
    check: impl FnOnce(&Collective, &[usize]) -> Result<(), Cause>,
) -> Result<Vec<usize>> {
    let mut all = vec![0; words.len() * collective.call().size()];
    let outcome = collective.allgather(words, &mut all).await;
    let outcome = outcome.and_then(|()| Ok(check(collective, &all)?));
    collective.end(outcome).map(|()| all)
}

/// These follow the [rules for collectives](Comm#collectives), which give their errors and cancel
/// safety. A new group shares its parent's connections, advances independently of it, and stays
/// open when the parent is closed. It is [revoked](Comm::revoke) with its parent.
impl Comm {
    /// Puts the ranks of each `color` in a group of their own, ordered by `key` and then by rank.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    ///
    /// ```
    /// # rankwire::block_on(rankwire::local(6, |world| async move {
    /// let row = world.split(world.rank() / 3, world.rank()).await?;
    /// assert_eq!((row.size(), row.world_rank_of(row.rank())), (3, world.rank()));
    /// # Ok(()) })).unwrap();
    /// ```
    #[track_caller]
    pub fn split(&self, color: usize, key: usize) -> impl Future<Output = Result<Comm>> + Send {
        let begun = self.begin_group::<usize>(Operation::Split, color, Ok(()));
        async move {
            let (mut collective, pending) = begun?;
            let all = compare(&mut collective, &[color, key], |_, _| Ok(())).await?;
            let mut ranks: Vec<_> =
                (0..self.size()).filter(|rank| all[2 * rank] == color).collect();
            ranks.sort_by_key(|rank| all[2 * rank + 1]);
            let own = ranks.iter().take_while(|&&rank| rank != self.rank()).count();
            let members = ranks.into_iter().map(|rank| self.world_rank_of(rank)).collect();
            Ok(self.with_group(pending.finish(own, members)))
        }
    }

    /// Puts the ranks of each host in a group of their own, in their present order.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn split_by_host(&self) -> impl Future<Output = Result<Comm>> + Send {
        let engine = self.group.engine();
        self.split(engine.roster().members[engine.rank()].host as usize, 0)
    }

    /// A new group of the same ranks, with an order of collectives and channel names of its own.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn duplicate(&self) -> impl Future<Output = Result<Comm>> + Send {
        let begun = self.begin_group::<usize>(Operation::Duplicate, 0, Ok(()));
        async move {
            let (mut collective, pending) = begun?;
            compare(&mut collective, &[], |_, _| Ok(())).await?;
            Ok(self.copy(pending))
        }
    }

    #[track_caller]
    pub(crate) fn begin_group<T: Pod>(
        &self,
        operation: Operation,
        color: usize,
        checked: Checked,
    ) -> Result<(Collective, PendingGroup)> {
        let collective = self.begin_on::<T>(operation, false, checked)?;
        let pending = PendingGroup::new(collective.call(), color as u64);
        Ok((collective, pending))
    }

    pub(crate) fn copy(&self, pending: PendingGroup) -> Comm {
        self.with_group(pending.finish_like(&self.group))
    }
}
