//! The collectives that move blocks of one length.

use bytemuck::Pod;
use rankwire_collectives::{Collective, Element, Operation};

use super::{Comm, check_same_length, run};
use crate::{
    Data, DataMut, Pending, Result,
    buffer::is_shared,
    data::{bytes, bytes_mut},
};

/// These follow the [rules for collectives](Comm#collectives), which give their errors and cancel
/// safety. Their elements may be of any plain type.
impl Comm {
    /// Returns once every rank has called it.
    #[track_caller]
    pub fn barrier(&self) -> impl Future<Output = Result<()>> + Send {
        run!(self.begin(Operation::Barrier, Element::NONE, false, Ok(())), |collective| collective
            .barrier()
            .await)
    }

    #[track_caller]
    fn begin_broadcast<T: Pod>(&self, buf: &[u8], root: usize) -> Result<Collective> {
        self.begin_on::<T>(
            Operation::Broadcast,
            self.rank() != root || is_shared(buf),
            self.check_root(root),
        )
    }

    /// Copies the `root`'s `buf` into every other rank's, which has the same length.
    #[track_caller]
    pub fn broadcast<B: DataMut + ?Sized>(
        &self,
        buf: &mut B,
        root: usize,
    ) -> impl Future<Output = Result<()>> + Send {
        let buf = bytes_mut(buf);
        run!(self.begin_broadcast::<B::Element>(buf, root), |collective| collective
            .broadcast(buf, root)
            .await)
    }

    /// Starts a [`broadcast`](Self::broadcast) that advances while the caller computes.
    #[track_caller]
    pub fn start_broadcast<B: DataMut + 'static>(&self, mut buf: B, root: usize) -> Pending<B> {
        let running = run!(self.begin_broadcast::<B::Element>(bytes(&buf), root), |collective| {
            collective.broadcast(bytes_mut(&mut buf), root).await.map(|()| buf)
        });
        Pending::start(&self.group, running)
    }

    #[track_caller]
    fn begin_allgather<T: Pod>(&self, src: &[u8], dst: &[u8]) -> Result<Collective> {
        self.begin_on::<T>(
            Operation::Allgather,
            is_shared(src),
            self.check_blocks::<T>("dst", dst, src),
        )
    }

    /// Fills every rank's `dst` with all ranks' `src`, in rank order.
    #[track_caller]
    pub fn allgather<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
    ) -> impl Future<Output = Result<()>> + Send {
        let (src, dst) = (bytes(src), bytes_mut(dst));
        run!(self.begin_allgather::<T>(src, dst), |collective| collective.allgather(src, dst).await)
    }

    /// Starts an [`allgather`](Self::allgather) that advances while the caller computes.
    #[track_caller]
    pub fn start_allgather<S, D>(&self, src: S, mut dst: D) -> Pending<(S, D)>
    where
        S: Data + 'static,
        D: DataMut<Element = S::Element> + 'static,
    {
        let running =
            run!(self.begin_allgather::<S::Element>(bytes(&src), bytes(&dst)), |collective| {
                collective.allgather(bytes(&src), bytes_mut(&mut dst)).await.map(|()| (src, dst))
            });
        Pending::start(&self.group, running)
    }

    /// Fills the `root`'s `dst` with all ranks' `src`, in rank order.
    ///
    /// On the other ranks, `dst` may have any length and stays as it is.
    #[track_caller]
    pub fn gather<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
        root: usize,
    ) -> impl Future<Output = Result<()>> + Send {
        let (src, dst) = (bytes(src), bytes_mut(dst));
        let checked = if self.rank() == root {
            self.check_blocks::<T>("dst", dst, src)
        } else {
            self.check_root(root)
        };
        let begun = self.begin_on::<T>(Operation::Gather, is_shared(src), checked);
        run!(begun, |collective| collective.gather(src, dst, root).await)
    }

    /// Fills rank `r`'s `dst` with block `r` of the `root`'s `src`.
    ///
    /// On the other ranks, `src` may have any length and is not read.
    #[track_caller]
    pub fn scatter<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
        root: usize,
    ) -> impl Future<Output = Result<()>> + Send {
        let (src, dst, is_root) = (bytes(src), bytes_mut(dst), self.rank() == root);
        let checked =
            if is_root { self.check_blocks::<T>("src", src, dst) } else { self.check_root(root) };
        let begun = self.begin_on::<T>(Operation::Scatter, !is_root || is_shared(src), checked);
        run!(begun, |collective| collective.scatter(src, dst, root).await)
    }

    /// Copies block `r` of rank `s`'s `src` to block `s` of rank `r`'s `dst`.
    ///
    /// The two have the same length, which is a multiple of the group's size.
    #[track_caller]
    pub fn alltoall<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
    ) -> impl Future<Output = Result<()>> + Send {
        let (src, dst) = (bytes(src), bytes_mut(dst));
        let (count, size) = (src.len() / size_of::<T>().max(1), self.size());
        let checked = match count % size {
            0 => check_same_length::<T>(src, dst),
            _ => Err(format!(
                "`src` has {count} elements, and must have a multiple of {size}: one block for each rank"
            )),
        };
        run!(self.begin_on::<T>(Operation::Alltoall, is_shared(src), checked), |collective| {
            collective.alltoall(src, dst).await
        })
    }
}
