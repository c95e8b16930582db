//! Taking new processes into a running job.

use std::panic::Location;

use super::Comm;
use crate::{Result, Sum};

/// A *newcomer* is a process that has the job's secret, `RANKWIRE_RANK=new`, and the
/// [address](Self::address) of any live member as its `RANKWIRE_ROOT`. `rankwire run --respawn` starts them.
/// Its `init` waits until the members let it in, for at most `RANKWIRE_JOIN_TIMEOUT`.
impl Comm {
    /// How many newcomers wait to be let in, the same on every rank.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn newcomers(&self) -> impl Future<Output = Result<usize>> + Send {
        self.allreduce_value(self.group.engine().waiting_newcomers().len(), Sum)
    }

    /// A new group of these ranks in their order, followed by up to `count` newcomers. Their `init` returns
    /// that group. This one stays open.
    ///
    /// A rank that dies meanwhile is left out, or else fails the call on every rank. A newcomer that dies is
    /// only left out. Each gets a [world rank](Self::world_rank_of) that no other process has had.
    ///
    /// ```
    /// # rankwire::block_on(rankwire::local(2, |mut world| async move {
    /// let waiting = world.newcomers().await?;
    /// if waiting > 0 {
    ///     world = world.grow(waiting).await?;
    /// }
    /// # Ok(()) })).unwrap();
    /// ```
    ///
    /// # Errors
    /// `InvalidArgument` unless this is the job's latest group of all ranks: that of `init`, or the last that
    /// `shrink` or `grow` has made of it. Otherwise those of [every collective](Comm#collectives), and of
    /// [`agree`](Self::agree).
    ///
    /// # Cancel safety
    /// It is not cancel safe.
    #[track_caller]
    pub fn grow(&self, count: usize) -> impl Future<Output = Result<Comm>> + Send {
        let site = Location::caller();
        let gathering = match self.group.offer(count, site) {
            Ok(offer) => Ok(self.allgather_values(&offer)),
            Err(error) => Err(error),
        };
        async move {
            let group = self.group.grow(gathering?.await, self.terms, site).await?;
            Ok(Comm { is_newcomer: false, ..self.with_group(group) })
        }
    }

    /// Whether this rank has just joined a running job, and so has to fetch the others' state.
    ///
    /// It holds for the groups that are made from that of its `init`, until the next [`grow`](Self::grow).
    pub fn is_newcomer(&self) -> bool {
        self.is_newcomer
    }

    /// Where the member `rank` listens, as `RANKWIRE_ROOT` takes it. `None` if there is no such member,
    /// or the job began with one rank.
    pub fn address(&self, rank: usize) -> Option<String> {
        let roster = self.group.engine().roster();
        let rank = self.group.members().get(rank).filter(|_| roster.first_size > 1)?;
        Some(roster.address_of(*rank))
    }
}
