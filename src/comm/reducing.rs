//! The collectives that reduce.

use bytemuck::Pod;
use rankwire_collectives::{Buffers, Collective, Flow, Operands, Operation, Reduction};

use super::{Checked, Comm, anywhere, check_same_length, run};
use crate::{
    Data, DataMut, Operator, Pending, Result,
    data::{Placed, source, target},
    message::no_empty_elements,
    op::sealed::Reduces,
    pending::lend,
    place::{Extent, Target},
};

/// The reduction of an operator that [`Comm::begin_reduction`] has accepted.
#[inline]
pub(super) fn accepted<T, O: Operator<T>>(op: &O) -> Reduction<'_> {
    Reduces::<T>::reduction(op).expect("the operator was checked")
}

/// These follow the [rules for collectives](Comm#collectives), which give their errors and cancel
/// safety, and the [numeric promises](crate::op).
impl Comm {
    #[track_caller]
    #[inline(always)]
    pub(super) fn begin_reduction<T: Pod, O: Operator<T>>(
        &self,
        operation: Operation,
        op: &O,
        shared: bool,
        checked: Checked,
    ) -> Result<Collective> {
        self.begin(
            operation,
            O::element(),
            shared,
            no_empty_elements::<T>().and(O::check(op)).and(checked),
        )
    }

    /// Replaces each element of `buf` with its reduction over all ranks.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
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
        let mut buf = target(buf);
        let begun = self.begin_reduction(
            Operation::Allreduce,
            &op,
            buf.extent().is_shared(),
            buf.extent().check(),
        );
        run!(begun, |collective| {
            let reduction = accepted(&op);
            anywhere!(
                collective,
                Flow::Allreduce(reduction),
                buf,
                collective.allreduce(Buffers { input: None, output: buf.bytes }, reduction)
            )
        })
    }

    /// Like [`allreduce`](Self::allreduce), but leaves `src` as it is. `dst` has the same length.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn allreduce_into<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
        op: impl Operator<T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (src, mut dst) = (source(src), target(dst));
        let shared = src.extent().is_shared() && dst.extent().is_shared();
        let checked = check_same_length::<T>(src.extent(), dst.extent());
        run!(self.begin_reduction(Operation::Allreduce, &op, shared, checked), |collective| {
            let reduction = accepted(&op);
            anywhere!(collective, Flow::Allreduce(reduction), src => dst,
                collective.allreduce(Buffers { input: Some(src.bytes), output: dst.bytes }, reduction))
        })
    }

    /// Allreduces several buffers as one, so that small ones share their messages.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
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
        let mut parts: Vec<_> = bufs.iter_mut().map(target).collect();
        let shared = parts.iter().all(|part| part.extent().is_shared());
        let checked = parts.iter().try_for_each(|part| part.extent().check());
        let begun = self.begin_reduction(Operation::AllreduceMany, &op, shared, checked);
        run!(begun, |collective| if parts.iter().any(Target::needs_device) {
            let operands = Operands::in_place(parts.iter_mut().map(Target::region).collect());
            collective.on_device(Flow::Allreduce(accepted(&op)), operands).await
        } else {
            let parts = parts.into_iter().map(|part| part.bytes).collect();
            collective.allreduce_many(parts, accepted(&op)).await
        })
    }

    /// Starts an [`allreduce`](Self::allreduce) that advances while the caller computes.
    ///
    /// [`Pending`] gives the errors and cancel safety.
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
        buf: B,
        op: impl Operator<B::Element> + 'static,
    ) -> Pending<B> {
        let (mut lent, returned) = lend(buf);
        let placed = Placed::to_write(&mut *lent);
        let extent = placed.extent(&lent);
        let (bytes, shared) = (extent.len, extent.is_shared());
        let begun = self.begin_reduction(Operation::Allreduce, &op, shared, extent.check());
        let is_built_in = !matches!(Reduces::reduction(&op), Ok(Reduction::Custom(_)));
        let running = run!(begun, |collective| {
            let (mut buf, reduction) = (placed.target(&mut lent), accepted(&op));
            anywhere!(
                collective,
                Flow::Allreduce(reduction),
                buf,
                collective.allreduce(Buffers { input: None, output: buf.bytes }, reduction)
            )
        });
        Pending::reduce(&self.group, is_built_in, bytes, returned, running)
    }

    /// Replaces each element of the `root`'s `buf` with its reduction. The others' stay as they are.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn reduce<B: DataMut + ?Sized>(
        &self,
        buf: &mut B,
        op: impl Operator<B::Element>,
        root: usize,
    ) -> impl Future<Output = Result<()>> + Send {
        let mut buf = target(buf);
        let shared = buf.extent().is_shared();
        let checked = buf.extent().check().and(self.check_root(root));
        run!(self.begin_reduction(Operation::Reduce, &op, shared, checked), |collective| {
            let reduction = accepted(&op);
            anywhere!(
                collective,
                Flow::Reduce(reduction, root),
                buf,
                collective.reduce(buf.bytes, reduction, root)
            )
        })
    }

    #[track_caller]
    fn begin_reduce_scatter<T: Pod>(
        &self,
        src: Extent<'_>,
        dst: Extent<'_>,
        op: &impl Operator<T>,
    ) -> Result<Collective> {
        self.begin_reduction(
            Operation::ReduceScatter,
            op,
            src.is_shared(),
            self.check_blocks::<T>("src", src, dst),
        )
    }

    /// Leaves in rank `r`'s `dst` the reduction of block `r` of every rank's `src`.
    ///
    /// `src` holds one block of `dst`'s length for each rank.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn reduce_scatter<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
        op: impl Operator<T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (src, mut dst) = (source(src), target(dst));
        run!(self.begin_reduce_scatter(src.extent(), dst.extent(), &op), |collective| {
            let reduction = accepted(&op);
            anywhere!(collective, Flow::ReduceScatter(reduction), src => dst,
                collective.reduce_scatter(src.bytes, dst.bytes, reduction))
        })
    }

    /// Starts a [`reduce_scatter`](Self::reduce_scatter) that advances while the caller computes.
    ///
    /// [`Pending`] gives the errors and cancel safety.
    #[track_caller]
    pub fn start_reduce_scatter<S, D>(
        &self,
        src: S,
        dst: D,
        op: impl Operator<S::Element> + 'static,
    ) -> Pending<(S, D)>
    where
        S: Data + 'static,
        D: DataMut<Element = S::Element> + 'static,
    {
        let (mut lent, returned) = lend((src, dst));
        let (input, output) = (Placed::to_read(&lent.0), Placed::to_write(&mut lent.1));
        let (src, dst) = (input.extent(&lent.0), output.extent(&lent.1));
        let (bytes, begun) = (src.len, self.begin_reduce_scatter(src, dst, &op));
        let is_built_in = !matches!(Reduces::reduction(&op), Ok(Reduction::Custom(_)));
        let running = run!(begun, |collective| {
            let (src, dst) = &mut *lent;
            let (src, mut dst, reduction) = (input.source(src), output.target(dst), accepted(&op));
            anywhere!(collective, Flow::ReduceScatter(reduction), src => dst,
                collective.reduce_scatter(src.bytes, dst.bytes, reduction))
        });
        Pending::reduce(&self.group, is_built_in, bytes, returned, running)
    }

    /// Replaces each element of `buf` with its reduction over the ranks up to and including this one.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn scan<B: DataMut + ?Sized>(
        &self,
        buf: &mut B,
        op: impl Operator<B::Element>,
    ) -> impl Future<Output = Result<()>> + Send {
        self.scan_as(Operation::Scan, buf, op)
    }

    /// Replaces each element of `buf` with its reduction over the ranks before this one.
    ///
    /// Rank 0 gets the operator's identity, which is 0 for `Avg`. Under
    /// [`from_fn`](crate::op::from_fn) it keeps its buffer.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn exclusive_scan<B: DataMut + ?Sized>(
        &self,
        buf: &mut B,
        op: impl Operator<B::Element>,
    ) -> impl Future<Output = Result<()>> + Send {
        self.scan_as(Operation::ExclusiveScan, buf, op)
    }

    #[track_caller]
    fn scan_as<B: DataMut + ?Sized>(
        &self,
        operation: Operation,
        buf: &mut B,
        op: impl Operator<B::Element>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (mut buf, inclusive) = (target(buf), operation == Operation::Scan);
        run!(self.begin_reduction(operation, &op, false, buf.extent().check()), |collective| {
            let reduction = accepted(&op);
            anywhere!(
                collective,
                Flow::Scan { reduction, inclusive },
                buf,
                collective.scan(buf.bytes, reduction, inclusive)
            )
        })
    }
}
