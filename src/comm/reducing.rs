//! The collectives that reduce.

use bytemuck::Pod;
use rankwire_collectives::{Buffers, Collective, Flow, Operands, Operation, Pattern};
use rankwire_transport_api::device::RegionMut;

use super::{Checked, Comm, buffers::accepted, run};
use crate::{
    Data, DataMut, Operator, Pending, Result,
    data::target,
    message::no_empty_elements,
    op::sealed::Reduces,
    place::{Locate, Target},
};

/// These follow the [rules for collectives](Comm#collectives), which give their errors and cancel
/// safety, and the [numeric promises](crate::op).
impl Comm {
    #[track_caller]
    #[inline(always)]
    pub(super) fn begin_reduction<T: Pod, O: Reduces<T>>(
        &self,
        operation: Operation,
        op: Option<&O>,
        shared: bool,
        checked: Checked,
    ) -> Result<Collective> {
        let checked = no_empty_elements::<T>().and(op.map_or(Ok(()), O::check)).and(checked);
        self.begin(operation, O::element(), shared, checked)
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
        let buf = target(buf);
        let (shared, checked) = (buf.extent().is_shared(), buf.extent().check());
        run!(self.begin_reduction(Operation::Allreduce, Some(&op), shared, checked), |collective| {
            let reduction = accepted(&op);
            match buf.place.device().map(RegionMut::Device) {
                None => {
                    collective
                        .allreduce(Buffers { input: None, output: buf.bytes }, reduction)
                        .await
                }
                Some(buf) => {
                    collective.on_device(Flow::Allreduce(reduction), Operands::new(None, buf)).await
                }
            }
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
        self.between(Operation::Allreduce, Pattern::Allreduce(op), src, dst)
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
        let begun = self.begin_reduction(Operation::AllreduceMany, Some(&op), shared, checked);
        run!(begun, |collective| if parts.iter().any(|it| it.place.device().is_some()) {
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
        self.start_in_place(Operation::Allreduce, Pattern::Allreduce(op), buf)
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
        self.in_place(Operation::Reduce, Pattern::Reduce(op, root), buf)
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
        self.between(Operation::ReduceScatter, Pattern::ReduceScatter(op), src, dst)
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
        self.start_between(Operation::ReduceScatter, Pattern::ReduceScatter(op), src, dst)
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
        self.in_place(Operation::Scan, Pattern::Scan { reduction: op, inclusive: true }, buf)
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
        let pattern = Pattern::Scan { reduction: op, inclusive: false };
        self.in_place(Operation::ExclusiveScan, pattern, buf)
    }
}
