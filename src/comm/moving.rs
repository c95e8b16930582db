//! The collectives that move blocks of one length.

use bytemuck::Pod;
use rankwire_collectives::{Element, Flow, Operation};

use super::{Comm, run};
use crate::{Data, DataMut, Pending, Result};

/// These follow the [rules for collectives](Comm#collectives), which give their errors and cancel
/// safety. Their elements may be of any plain type.
impl Comm {
    /// Returns once every rank has called it.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn barrier(&self) -> impl Future<Output = Result<()>> + Send {
        let begun = self.begin(Operation::Barrier, Element::NONE, false, Ok(()));
        run!(begun, |collective| collective.barrier().await)
    }

    /// Copies the `root`'s `buf` into every other rank's, which has the same length.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn broadcast<B: DataMut + ?Sized>(
        &self,
        buf: &mut B,
        root: usize,
    ) -> impl Future<Output = Result<()>> + Send {
        self.in_place(Operation::Broadcast, Flow::Broadcast(root), buf)
    }

    /// Starts a [`broadcast`](Self::broadcast) that advances while the caller computes.
    ///
    /// [`Pending`] gives the errors and cancel safety.
    #[track_caller]
    pub fn start_broadcast<B: DataMut + 'static>(&self, buf: B, root: usize) -> Pending<B> {
        self.start_in_place(Operation::Broadcast, Flow::Broadcast(root), buf)
    }

    /// Fills every rank's `dst` with all ranks' `src`, in rank order.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn allgather<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
    ) -> impl Future<Output = Result<()>> + Send {
        self.between(Operation::Allgather, Flow::Allgather, src, dst)
    }

    /// Starts an [`allgather`](Self::allgather) that advances while the caller computes.
    ///
    /// [`Pending`] gives the errors and cancel safety.
    #[track_caller]
    pub fn start_allgather<S, D>(&self, src: S, dst: D) -> Pending<(S, D)>
    where
        S: Data + 'static,
        D: DataMut<Element = S::Element> + 'static,
    {
        self.start_between(Operation::Allgather, Flow::Allgather, src, dst)
    }

    /// Fills the `root`'s `dst` with all ranks' `src`, in rank order.
    ///
    /// On the other ranks, `dst` may have any length and stays as it is.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn gather<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
        root: usize,
    ) -> impl Future<Output = Result<()>> + Send {
        self.between(Operation::Gather, Flow::Gather(root), src, dst)
    }

    /// Fills rank `r`'s `dst` with block `r` of the `root`'s `src`.
    ///
    /// On the other ranks, `src` may have any length and is not read.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn scatter<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
        root: usize,
    ) -> impl Future<Output = Result<()>> + Send {
        self.between(Operation::Scatter, Flow::Scatter(root), src, dst)
    }

    /// Copies block `r` of rank `s`'s `src` to block `s` of rank `r`'s `dst`.
    ///
    /// The two have the same length, which is a multiple of the group's size.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn alltoall<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
    ) -> impl Future<Output = Result<()>> + Send {
        self.between(Operation::Alltoall, Flow::Alltoall, src, dst)
    }

    /// Starts an [`alltoall`](Self::alltoall) that advances while the caller computes.
    ///
    /// [`Pending`] gives the errors and cancel safety.
    #[track_caller]
    pub fn start_alltoall<S, D>(&self, src: S, dst: D) -> Pending<(S, D)>
    where
        S: Data + 'static,
        D: DataMut<Element = S::Element> + 'static,
    {
        self.start_between(Operation::Alltoall, Flow::Alltoall, src, dst)
    }
}
