//! The collectives that reduce.

use bytemuck::Pod;
use rankwire_collectives::{Buffers, Collective, Operation, Reduction};

use super::{Checked, Comm, check_same_length, run};
use crate::{
    Data, DataMut, Operator, Pending, Result,
    buffer::is_shared,
    data::{bytes, bytes_mut},
    op::sealed::Reduces,
};

/// The reduction of an operator that [`Comm::begin_reduction`] has accepted.
#[inline]
fn accepted<T, O: Operator<T>>(op: &O) -> Reduction<'_> {
    Reduces::<T>::reduction(op).expect("the operator was checked")
}

/// These follow the [rules for collectives](Comm#collectives), which give their errors and cancel
/// safety, and the [numeric promises](crate::op).
impl Comm {
    #[track_caller]
    #[inline(always)]
    fn begin_reduction<T: Pod>(
        &self,
        operation: Operation,
        op: &impl Operator<T>,
        shared: bool,
        checked: Checked,
    ) -> Result<Collective> {
        self.begin_on::<T>(operation, shared, Reduces::<T>::reduction(op).and(checked))
    }

    /// Replaces each element of `buf` with its reduction over all ranks.
    ///
    /// ```
    /// # use rankwire::prelude::*;
    /// # rankwire::block_on(rankwire::local(3, |world| async move {
    /// let mut counts = [1, world.rank()];
    /// world.allreduce(&mut counts, Sum).await?;
    /// assert_eq!(counts, [3, 3]);
    /// # Ok(()) })).unwrap();
    /// ```
    #[track_caller]
    #[inline(always)]
    pub fn allreduce<B: DataMut + ?Sized>(
        &self,
        buf: &mut B,
        op: impl Operator<B::Element>,
    ) -> impl Future<Output = Result<()>> + Send {
        let output = bytes_mut(buf);
        let begun = self.begin_reduction(Operation::Allreduce, &op, is_shared(output), Ok(()));
        run!(begun, |collective| collective
            .allreduce(Buffers { input: None, output }, accepted(&op))
            .await)
    }

    /// Like [`allreduce`](Self::allreduce), but leaves `src` as it is. `dst` has the same length.
    #[track_caller]
    pub fn allreduce_into<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
        op: impl Operator<T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (input, output) = (bytes(src), bytes_mut(dst));
        let shared = is_shared(input) && is_shared(output);
        let begun = self.begin_reduction(
            Operation::Allreduce,
            &op,
            shared,
            check_same_length::<T>(input, output),
        );
        run!(begun, |collective| collective
            .allreduce(Buffers { input: Some(input), output }, accepted(&op))
            .await)
    }

    /// The reduction of one value over all ranks.
    #[track_caller]
    #[inline(always)]
    pub fn allreduce_value<T: Pod + Send + Sync>(
        &self,
        mut value: T,
        op: impl Operator<T>,
    ) -> impl Future<Output = Result<T>> + Send {
        run!(self.begin_reduction(Operation::Allreduce, &op, false, Ok(())), |collective| {
            let buffers = Buffers { input: None, output: bytemuck::bytes_of_mut(&mut value) };
            collective.allreduce(buffers, accepted(&op)).await.map(|()| value)
        })
    }

    /// Allreduces several buffers as one, so that small ones share their messages.
    ///
    /// ```
    /// # use rankwire::prelude::*;
    /// # rankwire::block_on(rankwire::local(2, |world| async move {
    /// let (mut weights, mut bias) = (vec![1.0f32; 100], vec![2.0; 10]);
    /// world.allreduce_many(&mut [&mut weights[..], &mut bias[..]], Sum).await?;
    /// assert_eq!((weights[99], bias[0]), (2.0, 4.0));
    /// # Ok(()) })).unwrap();
    /// ```
    #[track_caller]
    pub fn allreduce_many<B: DataMut>(
        &self,
        bufs: &mut [B],
        op: impl Operator<B::Element>,
    ) -> impl Future<Output = Result<()>> + Send {
        let parts: Vec<_> = bufs.iter_mut().map(bytes_mut).collect();
        let shared = parts.iter().all(|part| is_shared(part));
        let begun = self.begin_reduction(Operation::AllreduceMany, &op, shared, Ok(()));
        run!(begun, |collective| collective.allreduce_many(parts, accepted(&op)).await)
    }

    /// Starts an [`allreduce`](Self::allreduce) that advances while the caller computes.
    ///
    /// ```
    /// # use rankwire::prelude::*;
    /// # rankwire::block_on(rankwire::local(2, |world| async move {
    /// let pending = world.start_allreduce(vec![1.0f32; 1000], Sum);
    /// // Compute the next layer's gradient here.
    /// assert_eq!(pending.await?, [2.0; 1000]);
    /// # Ok(()) })).unwrap();
    /// ```
    #[track_caller]
    pub fn start_allreduce<B: DataMut + 'static>(
        &self,
        mut buf: B,
        op: impl Operator<B::Element> + 'static,
    ) -> Pending<B> {
        let begun = self.begin_reduction(Operation::Allreduce, &op, is_shared(bytes(&buf)), Ok(()));
        let running = run!(begun, |collective| {
            let buffers = Buffers { input: None, output: bytes_mut(&mut buf) };
            collective.allreduce(buffers, accepted(&op)).await.map(|()| buf)
        });
        Pending::start(&self.group, running)
    }

    /// Replaces each element of the `root`'s `buf` with its reduction. The others' stay as they are.
    #[track_caller]
    pub fn reduce<B: DataMut + ?Sized>(
        &self,
        buf: &mut B,
        op: impl Operator<B::Element>,
        root: usize,
    ) -> impl Future<Output = Result<()>> + Send {
        let buf = bytes_mut(buf);
        let begun =
            self.begin_reduction(Operation::Reduce, &op, is_shared(buf), self.check_root(root));
        run!(begun, |collective| collective.reduce(buf, accepted(&op), root).await)
    }

    #[track_caller]
    fn begin_reduce_scatter<T: Pod>(
        &self,
        src: &[u8],
        dst: &[u8],
        op: &impl Operator<T>,
    ) -> Result<Collective> {
        self.begin_reduction(
            Operation::ReduceScatter,
            op,
            is_shared(src),
            self.check_blocks::<T>("src", src, dst),
        )
    }

    /// Leaves in rank `r`'s `dst` the reduction of block `r` of every rank's `src`.
    ///
    /// `src` holds one block of `dst`'s length for each rank.
    #[track_caller]
    pub fn reduce_scatter<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
        op: impl Operator<T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (src, dst) = (bytes(src), bytes_mut(dst));
        run!(self.begin_reduce_scatter(src, dst, &op), |collective| collective
            .reduce_scatter(src, dst, accepted(&op))
            .await)
    }

    /// Starts a [`reduce_scatter`](Self::reduce_scatter) that advances while the caller computes.
    #[track_caller]
    pub fn start_reduce_scatter<S, D>(
        &self,
        src: S,
        mut dst: D,
        op: impl Operator<S::Element> + 'static,
    ) -> Pending<(S, D)>
    where
        S: Data + 'static,
        D: DataMut<Element = S::Element> + 'static,
    {
        let running =
            run!(self.begin_reduce_scatter(bytes(&src), bytes(&dst), &op), |collective| {
                collective
                    .reduce_scatter(bytes(&src), bytes_mut(&mut dst), accepted(&op))
                    .await
                    .map(|()| (src, dst))
            });
        Pending::start(&self.group, running)
    }

    /// Replaces each element of `buf` with its reduction over the ranks up to and including this one.
    #[track_caller]
    pub fn scan<B: DataMut + ?Sized>(
        &self,
        buf: &mut B,
        op: impl Operator<B::Element>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (buf, begun) =
            (bytes_mut(buf), self.begin_reduction(Operation::Scan, &op, false, Ok(())));
        run!(begun, |collective| collective.scan(buf, accepted(&op), true).await)
    }

    /// Replaces each element of `buf` with its reduction over the ranks before this one.
    ///
    /// Rank 0 gets the operator's identity, which is 0 for `Avg`. Under
    /// [`from_fn`](crate::op::from_fn) it keeps its buffer.
    #[track_caller]
    pub fn exclusive_scan<B: DataMut + ?Sized>(
        &self,
        buf: &mut B,
        op: impl Operator<B::Element>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (buf, begun) =
            (bytes_mut(buf), self.begin_reduction(Operation::ExclusiveScan, &op, false, Ok(())));
        run!(begun, |collective| collective.scan(buf, accepted(&op), false).await)
    }
}
