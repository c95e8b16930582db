//! Carrying on after a failure.

use std::{panic::Location, time::Duration};

use futures_util::TryFutureExt;

use super::Comm;
use crate::Result;

/// `agree` and `shrink` work on a broken group too, and stay right if further ranks die during them.
/// Every live member must call them.
///
/// They need a *quorum*, so that at most one side of a partition goes on. The members that take part
/// must outnumber those that are silent, or be as many and include the lowest of all those. Ranks that
/// are known to have ended, or to have closed the group, do not count.
impl Comm {
    /// The AND of `ok` over the live members, the same on each.
    ///
    /// A collective that fails may have succeeded on some ranks. This tells all of them whether it did
    /// everywhere. A member that calls [`shrink`](Self::shrink) instead counts as `false`.
    ///
    /// Where a member is lost, an `agree(false)` that has waited for a second [revokes](Self::revoke) the group.
    ///
    /// # Errors
    /// `PeerLost`, naming this rank, if the others have gone on without it or it is in a minority. `Closed`
    /// if it has closed the group. After `TimedOut`, no member gets `true`.
    ///
    /// # Cancel safety
    /// The vote is cast by the call. Dropping the future only loses the answer.
    #[track_caller]
    pub fn agree(&self, ok: bool) -> impl Future<Output = Result<bool>> + Send {
        self.group.agree(ok, self.terms, Location::caller())
    }

    /// Fails the waits on this group, on every member, so that all of them get to `agree` or `shrink`.
    /// This is local, and does not wait.
    ///
    /// That holds for its collectives and channels, and for every group, grid and window that was made
    /// from it. They fail with the group's own failure if it has one, and otherwise with `Cancelled`.
    #[track_caller]
    pub fn revoke(&self) {
        self.group.revoke("revoke", Location::caller());
    }

    /// A new group of the members that are still there, in their old order, the same on each.
    ///
    /// It [revokes](Self::revoke) this group, so that the others get here too. A member that dies meanwhile
    /// may still be in the new group, whose first call then fails: shrink again.
    ///
    /// ```
    /// # use rankwire::prelude::*;
    /// # rankwire::block_on(rankwire::local(3, |mut world| async move {
    /// # if world.rank() == 1 { return Ok(()); }
    /// let total = loop {
    ///     let attempt = world.allreduce_value(1u32, Sum).await.inspect_err(|_| world.revoke());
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
        self.shrink_without(&[])
    }

    /// Like [`shrink`](Self::shrink), but it does not wait for the `late` members, such as those that
    /// [`Error::missing`](crate::Error::missing) names. The new group lacks all that any caller has named.
    ///
    /// They are given up by the whole job, as if they were lost, and their own calls fail with `PeerLost`.
    /// One that does not confirm that it is out counts as silent.
    ///
    /// # Errors
    /// As for `shrink`, and `InvalidArgument` if a rank is out of range.
    ///
    /// # Cancel safety
    /// As for `shrink`, or the others may wait for this rank to call it again.
    #[track_caller]
    pub fn shrink_without(
        &self,
        late: &[usize],
    ) -> impl Future<Output = Result<Comm>> + Send + use<'_> {
        self.group
            .shrink(late, self.terms, Location::caller())
            .map_ok(|group| self.with_group(group))
    }

    /// The same group, on which each call fails with `TimedOut` if it is still waiting after `span`.
    ///
    /// The channels, actor references, groups, grids and windows that are made through it have that
    /// deadline too. It is up to 0.2 s late, and a collective then takes up to 3 s to find who is
    /// [missing](crate::Error::missing). Time for which this rank is stopped does not count.
    ///
    /// A collective that times out breaks its group, on every member. A send has delivered nothing, and a
    /// receive has lost nothing.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use rankwire::prelude::*;
    /// # rankwire::block_on(rankwire::local(3, |mut world| async move {
    /// # if world.rank() == 1 { let _ = world.channel::<u8>("")?.1.recv_from(0).await; return Ok(()); }
    /// if let Err(error) = world.with_deadline(Duration::from_millis(500)).barrier().await {
    ///     world = world.shrink_without(error.missing()).await?;
    /// }
    /// # assert_eq!(world.size(), 2);
    /// # Ok(()) })).unwrap();
    /// ```
    #[must_use]
    pub fn with_deadline(&self, span: Duration) -> Comm {
        let mut timed = self.clone();
        timed.terms.deadline = self.group.engine().deadline(span);
        timed
    }

    /// The same group, on which `agree` and `shrink` do without a quorum. So does what is made through it.
    ///
    /// Each side of a partition may then go on, and write the same files.
    #[must_use]
    pub fn allowing_minority(&self) -> Comm {
        let mut bold = self.clone();
        bold.terms.allows_minority = true;
        bold
    }
}
