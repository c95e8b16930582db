//! A group of ranks. Its collectives are in the modules below, by family.

pub(crate) mod buffers;
mod counted;
pub(crate) mod groups;
mod growth;
mod moving;
mod recovery;
mod reducing;
mod scalars;
mod uneven;
mod values;

use std::{io, panic::Location, sync::Arc};

use bytemuck::Pod;
use derive_more::Debug;
use rankwire_collectives::{Collective, Element, Operation, Tuning};
use rankwire_core::group::{Call, Group, Terms};

use crate::{Buffer, Error, Result, actor, message::no_empty_elements, place::Extent};

/// A group of ranks that this one belongs to. Clones are the same group.
///
/// # Collectives
///
/// Every member must make the same collective calls in the same order. These rules hold for all.
///
/// **Order.** A collective takes its place in the group's order when it is called. One that borrows
/// its buffers advances only while it is polled: await several in the same order everywhere, `join!`
/// them, or use the `start_*` forms. Tasks that race each need a [`duplicate`](Self::duplicate).
///
/// **Errors.** None returns `Ok` before all ranks agree on the operation, root, operator, element
/// type and length. Otherwise it is `Mismatch` on every rank. A member that has died is `PeerLost`,
/// and one that has left is `Closed`. Such a failure breaks the group: its later collectives fail
/// with the same cause, while its channels and actors keep working. A buffer that the failed call
/// was to write is then unspecified. [`shrink`](Self::shrink) is the way back.
///
/// Arguments that cannot be right are `InvalidArgument` at once. If every rank's call is refused so,
/// the group is not broken.
///
/// **Cancel safety.** Collectives are not cancel safe. Dropping one before it has finished breaks
/// the group, with `Cancelled`. So does a panic in an operator or a `Serialize`.
///
/// # Forking
///
/// A child that is forked from a rank is no part of the job. Its calls are `InvalidArgument`, and
/// what it drops or writes does not touch its parent. See also [`Buffer`].
#[derive(Clone, Debug)]
#[debug("Comm {{ rank: {}, size: {} }}", self.rank(), self.size())]
pub struct Comm {
    pub(crate) group: Arc<Group>,
    pub(crate) tuning: Tuning,
    pub(crate) terms: Terms,
    pub(crate) is_newcomer: bool,
}

/// Why a call's arguments cannot be right.
pub(crate) type Checked = Result<(), String>;

impl Comm {
    pub(crate) fn new(group: Arc<Group>) -> Self {
        Self { group, tuning: Tuning::default(), terms: Terms::default(), is_newcomer: false }
    }

    /// A handle to a group that was made through this one.
    pub(crate) fn with_group(&self, group: Arc<Group>) -> Self {
        Self { group, ..*self }
    }

    /// This rank's number in the group, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.group.rank()
    }

    /// The number of ranks in the group. It never changes.
    #[inline]
    pub fn size(&self) -> usize {
        self.group.size()
    }

    /// The number in the whole job of this group's `rank`.
    ///
    /// If the group has no such rank, it is `usize::MAX`, which every call refuses.
    pub fn world_rank_of(&self, rank: usize) -> usize {
        self.group.members().get(rank).copied().unwrap_or(usize::MAX)
    }

    /// Allocates `len` zeroed elements that ranks on this host can read in place. This is local.
    ///
    /// # Errors
    /// `InvalidArgument` if there is not that much memory.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.group.check_process()?;
        Buffer::zeroed(len)
    }

    /// Closes the group on this rank, for every clone and channel. This is not collective.
    ///
    /// Its receives end at once. It then waits until the calls that were started on it have ended, its
    /// actors have handled what they were sent, and completed sends have reached their destination
    /// process, or that rank has gone. In an actor's handler it does not wait.
    ///
    /// The process leaves the job with its last group, closed or dropped. A dropped group stays open
    /// for its channels, actors and started calls, and the process waits for its sends as it exits.
    ///
    /// # Errors
    /// It closes the group in any case, and works on a broken or closed one too. It returns a loss
    /// that the program has not been shown: the error of a [`start_send`](crate::Sender::start_send)
    /// that was not awaited, or of a [`tell`](crate::ActorRef::tell) that this rank has not handled, unless
    /// [`stopped`](crate::Running::stopped) has answered for that actor.
    ///
    /// # Cancel safety
    /// The group closes from the first poll on. Dropping the future only ends the wait.
    pub async fn close(&self) -> Result<()> {
        self.group.refuse_new_callers();
        actor::discard_unserved(&self.group);
        if actor::is_in_handler() {
            self.group.begin_closing();
            return self.group.check_process();
        }
        self.group.close().await
    }

    /// Gives a collective its place in the order, or uses that place up if its arguments are wrong.
    #[track_caller]
    #[inline(always)]
    pub(crate) fn begin(
        &self,
        operation: Operation,
        element: Element,
        shared: bool,
        checked: Checked,
    ) -> Result<Collective> {
        if let Err(reason) = checked {
            return Err(self.refuse(operation, &reason));
        }
        let call =
            Call::begin(&self.group, operation.name(), Location::caller(), self.terms.deadline)?;
        Ok(Collective::new(call, operation, element, shared, self.tuning))
    }

    #[track_caller]
    pub(crate) fn refuse(&self, operation: Operation, reason: &str) -> Error {
        self.group.refuse(operation.name(), Location::caller(), reason)
    }

    /// [`begin`](Self::begin), for a collective on elements of type `T`.
    #[track_caller]
    #[inline(always)]
    pub(crate) fn begin_on<T: Pod>(
        &self,
        operation: Operation,
        shared: bool,
        checked: Checked,
    ) -> Result<Collective> {
        self.begin(operation, Element::of::<T>(), shared, no_empty_elements::<T>().and(checked))
    }

    #[cold]
    pub(crate) fn device_failure(&self, error: &io::Error) -> Error {
        self.group.error(self.group.engine().devices().failure(error))
    }

    #[inline]
    pub(crate) fn check_root(&self, root: usize) -> Checked {
        if root < self.size() { Ok(()) } else { Err(self.group.out_of_range("root", root)) }
    }

    /// Checks that the buffer called `name` can be cut into equal blocks, one for each rank.
    fn check_divisible<T>(&self, name: &str, buffer: Extent<'_>) -> Checked {
        buffer.check()?;
        let (count, size) = (buffer.count::<T>(), self.size());
        match count % size {
            0 => Ok(()),
            _ => Err(format!(
                "`{name}` has {count} elements, and must have a multiple of {size}: one block for each rank"
            )),
        }
    }

    fn check_one_per_rank(&self, name: &str, len: usize) -> Checked {
        let size = self.size();
        if len == size {
            Ok(())
        } else {
            Err(format!("`{name}` has {len} entries, and must have {size}: one for each rank"))
        }
    }
}

/// The future of a collective: `run!(begun, |collective| outcome)`.
macro_rules! run {
    ($begun:expr, |$collective:ident| $outcome:expr) => {{
        let mut begun = $begun;
        async move {
            // By reference, so that the future holds the collective only once.
            let $collective = begun.as_mut().map_err(|error| error.clone())?;
            let outcome = $outcome;
            $collective.end(outcome)
        }
    }};
}
pub(crate) use run;
