//! Carrying on after a failure.

use std::panic::Location;

use futures_util::TryFutureExt;

use super::Comm;
use crate::Result;

/// These work on a broken group too, and stay right if further ranks die during them. Every live
/// member must call them.
impl Comm {
    /// The AND of `ok` over the live members, the same on each.
    ///
    /// A collective that fails may have succeeded on some ranks. This tells all of them whether it did
    /// everywhere. A member that calls [`shrink`](Self::shrink) instead counts as `false`.
    ///
    /// # Errors
    /// `PeerLost` if the others have gone on without this rank. `Closed` if it has closed the group.
    ///
    /// # Cancel safety
    /// The vote is cast by the call. Dropping the future only loses the answer.
    #[track_caller]
    pub fn agree(&self, ok: bool) -> impl Future<Output = Result<bool>> + Send {
        self.group.agree(ok, Location::caller())
    }

    /// A new group of the members that are still there, in their old order, the same on each.
    ///
    /// From the call on, this group's collectives and the waits on its channels fail on every member,
    /// so that the others get here too. A member that dies meanwhile may still be in the new group,
    /// whose first call then fails: shrink again. A partition can yield a group on each side, so check
    /// [`size`](Self::size).
    ///
    /// ```
    /// # use rankwire::prelude::*;
    /// # rankwire::block_on(rankwire::local(3, |mut world| async move {
    /// # if world.rank() == 1 { return Ok(()); }
    /// let total = loop {
    ///     let attempt = world.allreduce_value(1u32, Sum).await;
    ///     if world.agree(attempt.is_ok()).await? {
    ///         break attempt?;
    ///     }
    ///     world = world.shrink().await?;
    /// };
    /// # assert_eq!(total, 2);
    /// # Ok(()) })).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`agree`](Self::agree).
    ///
    /// # Cancel safety
    /// If the future is dropped, the others may get a group that this rank has already left.
    #[track_caller]
    pub fn shrink(&self) -> impl Future<Output = Result<Comm>> + Send {
        let tuning = self.tuning;
        self.group.shrink(Location::caller()).map_ok(move |group| Comm { group, tuning })
    }
}
