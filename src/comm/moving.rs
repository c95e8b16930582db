//! The collectives that move blocks of one length.

use bytemuck::Pod;
use rankwire_collectives::{Collective, Element, Flow, Operands, Operation};
use rankwire_core::group::Work;
use rankwire_transport_api::device::{Region, RegionMut};

use super::{Comm, anywhere, run};
use crate::{
    Data, DataMut, Pending, Result,
    data::{Placed, source, target},
    pending::lend,
    place::Extent,
};

/// These follow the [rules for collectives](Comm#collectives), which give their errors and cancel
/// safety. Their elements may be of any plain type.
impl Comm {
    /// Returns once every rank has called it.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn barrier(&self) -> impl Future<Output = Result<()>> + Send {
        run!(self.begin(Operation::Barrier, Element::NONE, false, Ok(())), |collective| collective
            .barrier()
            .await)
    }

    #[track_caller]
    fn begin_broadcast<T: Pod>(&self, buf: Extent<'_>, root: usize) -> Result<Collective> {
        self.begin_on::<T>(
            Operation::Broadcast,
            self.rank() != root || buf.is_shared(),
            buf.check().and(self.check_root(root)),
        )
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
        let mut buf = target(buf);
        run!(self.begin_broadcast::<B::Element>(buf.extent(), root), |collective| {
            anywhere!(collective, Flow::Broadcast(root), buf, collective.broadcast(buf.bytes, root))
        })
    }

    /// Starts a [`broadcast`](Self::broadcast) that advances while the caller computes.
    ///
    /// [`Pending`] gives the errors and cancel safety.
    #[track_caller]
    pub fn start_broadcast<B: DataMut + 'static>(&self, buf: B, root: usize) -> Pending<B> {
        let (mut lent, returned) = lend(buf);
        let placed = Placed::to_write(&mut *lent);
        let extent = placed.extent(&lent);
        let (bytes, begun) = (extent.len, self.begin_broadcast::<B::Element>(extent, root));
        let running = run!(begun, |collective| {
            let mut buf = placed.target(&mut lent);
            anywhere!(collective, Flow::Broadcast(root), buf, collective.broadcast(buf.bytes, root))
        });
        Pending::start(&self.group, Work::Other, bytes, returned, running)
    }

    #[track_caller]
    fn begin_allgather<T: Pod>(&self, src: Extent<'_>, dst: Extent<'_>) -> Result<Collective> {
        self.begin_on::<T>(
            Operation::Allgather,
            src.is_shared(),
            self.check_blocks::<T>("dst", dst, src),
        )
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
        let (src, mut dst) = (source(src), target(dst));
        run!(self.begin_allgather::<T>(src.extent(), dst.extent()), |collective| {
            anywhere!(collective, Flow::Allgather, src => dst, collective.allgather(src.bytes, dst.bytes))
        })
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
        let (mut lent, returned) = lend((src, dst));
        let (input, output) = (Placed::to_read(&lent.0), Placed::to_write(&mut lent.1));
        let (src, dst) = (input.extent(&lent.0), output.extent(&lent.1));
        let (bytes, begun) = (dst.len, self.begin_allgather::<S::Element>(src, dst));
        let running = run!(begun, |collective| {
            let (src, dst) = &mut *lent;
            let (src, mut dst) = (input.source(src), output.target(dst));
            anywhere!(collective, Flow::Allgather, src => dst, collective.allgather(src.bytes, dst.bytes))
        });
        Pending::start(&self.group, Work::Other, bytes, returned, running)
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
        let (src, mut dst, is_root) = (source(src), target(dst), self.rank() == root);
        let checked = self.check_rooted::<T>(root, "dst", dst.extent(), src.extent());
        let begun = self.begin_on::<T>(Operation::Gather, src.extent().is_shared(), checked);
        run!(begun, |collective| if src.needs_device(&dst) {
            let dst = if is_root { dst.region() } else { RegionMut::Host(&mut []) };
            collective.on_device(Flow::Gather(root), Operands::new(src.region(), dst)).await
        } else {
            collective.gather(src.bytes, dst.bytes, root).await
        })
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
        let (src, mut dst, is_root) = (source(src), target(dst), self.rank() == root);
        let checked = self.check_rooted::<T>(root, "src", src.extent(), dst.extent());
        let begun =
            self.begin_on::<T>(Operation::Scatter, !is_root || src.extent().is_shared(), checked);
        run!(begun, |collective| if src.needs_device(&dst) {
            let src = if is_root { src.region() } else { Region::Host(&[]) };
            collective.on_device(Flow::Scatter(root), Operands::new(src, dst.region())).await
        } else {
            collective.scatter(src.bytes, dst.bytes, root).await
        })
    }

    #[track_caller]
    #[inline(always)]
    fn begin_alltoall<T: Pod>(&self, src: Extent<'_>, dst: Extent<'_>) -> Result<Collective> {
        let checked = self.check_alltoall::<T>(src, dst);
        self.begin_on::<T>(Operation::Alltoall, src.is_shared(), checked)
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
        let (src, mut dst) = (source(src), target(dst));
        run!(self.begin_alltoall::<T>(src.extent(), dst.extent()), |collective| {
            anywhere!(collective, Flow::Alltoall, src => dst, collective.alltoall(src.bytes, dst.bytes))
        })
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
        let (mut lent, returned) = lend((src, dst));
        let (input, output) = (Placed::to_read(&lent.0), Placed::to_write(&mut lent.1));
        let (src, dst) = (input.extent(&lent.0), output.extent(&lent.1));
        let (bytes, begun) = (src.len, self.begin_alltoall::<S::Element>(src, dst));
        let running = run!(begun, |collective| {
            let (src, dst) = &mut *lent;
            let (src, mut dst) = (input.source(src), output.target(dst));
            anywhere!(collective, Flow::Alltoall, src => dst, collective.alltoall(src.bytes, dst.bytes))
        });
        Pending::start(&self.group, Work::Other, bytes, returned, running)
    }
}
