//! The collectives that put blocks of different lengths in the caller's memory.

use bytemuck::Pod;
use rankwire_collectives::{Collective, Flow, Layout, Operands, Operation, Pattern};
use rankwire_core::group::{Outcome, Work};
use rankwire_transport_api::device::{Region, RegionMut};

use super::{
    Checked, Comm,
    buffers::{accepted, used},
    run,
};
use crate::{
    Data, DataMut, Operator, Pending, Result,
    data::{Placed, source, target},
    op::sealed::Reduces,
    pending::lend,
    place::Extent,
};

/// Runs `flow` on the blocks of `layout`.
#[inline(always)]
async fn counted(
    collective: &mut Collective,
    flow: Flow<'_>,
    mut layout: Layout,
    (src, dst): (Option<Region<'_>>, RegionMut<'_>),
) -> Outcome {
    match (src, dst) {
        (None, RegionMut::Host(dst)) => collective.counted(flow, &mut layout, None, dst).await,
        (Some(Region::Host(src)), RegionMut::Host(dst)) => {
            collective.counted(flow, &mut layout, Some(src), dst).await
        }
        (src, dst) => {
            collective.counted_on_device(flow, &mut layout, Operands::new(src, dst)).await
        }
    }
}

/// These follow the [rules for collectives](Comm#collectives), which give their errors and cancel safety.
///
/// Counts are in elements, one for each rank. A buffer holds its blocks end to end in rank order, and nothing
/// else. Counts that disagree between ranks are `Mismatch`, and what `dst` then holds is unspecified.
impl Comm {
    /// Checks that a buffer holds the blocks that its counts tell of. Each comes with its name.
    #[inline]
    fn check_counts<T>(
        &self,
        (name, buffer): (&str, Extent<'_>),
        (list, counts): (&str, &[usize]),
    ) -> Checked {
        buffer.check().and(self.check_one_per_rank(list, counts.len()))?;
        match (buffer.count::<T>(), counts.iter().map(|&count| count as u128).sum()) {
            (has, sum) if has as u128 == sum => Ok(()),
            (has, sum) => Err(format!(
                "`{name}` has {has} elements, and must have {sum}, the sum of `{list}`"
            )),
        }
    }

    /// Checks that a buffer is this rank's block, if there are `counts`.
    fn check_own<T>(&self, (name, buffer): (&str, Extent<'_>), counts: &[usize]) -> Checked {
        buffer.check()?;
        if counts.is_empty() {
            return Ok(());
        }
        self.check_one_per_rank("counts", counts.len())?;
        match (buffer.count::<T>(), counts[self.rank()]) {
            (has, own) if has == own => Ok(()),
            (has, own) => Err(format!(
                "`{name}` has {has} elements, and must have {own}, this rank's entry in `counts`"
            )),
        }
    }

    #[track_caller]
    #[inline(always)]
    fn begin_alltoallv<T: Pod>(
        &self,
        src: Extent<'_>,
        send_counts: &[usize],
        dst: Extent<'_>,
        receive_counts: &[usize],
    ) -> Result<Collective> {
        let checked = self
            .check_counts::<T>(("src", src), ("send_counts", send_counts))
            .and(self.check_counts::<T>(("dst", dst), ("receive_counts", receive_counts)));
        self.begin_on::<T>(Operation::AlltoallvInto, src.is_shared(), checked)
    }

    /// Copies block `r` of rank `s`'s `src` to block `s` of rank `r`'s `dst`.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    ///
    /// ```
    /// # rankwire::block_on(rankwire::local(2, |world| async move {
    /// let (src, send_counts) = [(vec![1, 2, 3], [1, 2]), (vec![4], [1, 0])][world.rank()].clone();
    /// let mut receive_counts = [0; 2];
    /// world.alltoall(&send_counts, &mut receive_counts).await?;
    /// let mut dst = vec![0; receive_counts.iter().sum()];
    /// world.alltoallv_into(&src, &send_counts, &mut dst, &receive_counts).await?;
    /// assert_eq!(dst, [[1, 4], [2, 3]][world.rank()]);
    /// # Ok(()) })).unwrap();
    /// ```
    #[track_caller]
    pub fn alltoallv_into<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        send_counts: &[usize],
        dst: &mut (impl DataMut<Element = T> + ?Sized),
        receive_counts: &[usize],
    ) -> impl Future<Output = Result<()>> + Send {
        let (src, mut dst) = (source(src), target(dst));
        let begun =
            self.begin_alltoallv::<T>(src.extent(), send_counts, dst.extent(), receive_counts);
        run!(begun, |collective| {
            let layout = Layout::new(send_counts, receive_counts, size_of::<T>());
            counted(collective, Flow::Alltoall, layout, (Some(src.region()), dst.region())).await
        })
    }

    /// Starts an [`alltoallv_into`](Self::alltoallv_into) that advances while the caller computes.
    ///
    /// [`Pending`] gives the errors and cancel safety.
    #[track_caller]
    pub fn start_alltoallv_into<S, D>(
        &self,
        src: S,
        send_counts: &[usize],
        dst: D,
        receive_counts: &[usize],
    ) -> Pending<(S, D)>
    where
        S: Data + 'static,
        D: DataMut<Element = S::Element> + 'static,
    {
        let (mut lent, returned) = lend((src, dst));
        let (input, output) = (Placed::to_read(&lent.0), Placed::to_write(&mut lent.1));
        let (src, dst) = (input.extent(&lent.0), output.extent(&lent.1));
        let bytes = src.len.max(dst.len);
        let begun = self.begin_alltoallv::<S::Element>(src, send_counts, dst, receive_counts);
        let layout = Layout::new(send_counts, receive_counts, size_of::<S::Element>());
        let running = run!(begun, |collective| {
            let (src, dst) = &mut *lent;
            let buffers = (Some(input.region(src)), output.region_mut(dst));
            counted(collective, Flow::Alltoall, layout, buffers).await
        });
        Pending::start(&self.group, Work::Other, bytes, returned, running)
    }

    /// Fills every rank's `dst` with all ranks' `src`. Rank `r`'s has `counts[r]` elements.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn allgatherv_into<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
        counts: &[usize],
    ) -> impl Future<Output = Result<()>> + Send {
        self.with_counts(Operation::AllgathervInto, Flow::Allgather, src, dst, counts)
    }

    /// An [`allgather`](Self::allgather) of equal blocks, of which this rank's is in its place in `buf` already.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn allgather_in_place<B: DataMut + ?Sized>(
        &self,
        buf: &mut B,
    ) -> impl Future<Output = Result<()>> + Send {
        let (mut buf, size) = (target(buf), self.size());
        let checked = self.check_divisible::<B::Element>("buf", buf.extent());
        let shared = buf.extent().is_shared();
        let begun = self.begin_on::<B::Element>(Operation::AllgatherInPlace, shared, checked);
        run!(begun, |collective| {
            let layout = Layout::in_place((self.rank(), size), buf.extent().len / size);
            counted(collective, Flow::Allgather, layout, (None, buf.region())).await
        })
    }

    /// Leaves in rank `r`'s `dst` the reduction of block `r` of every rank's `src`, which has `counts[r]` elements.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn reduce_scatterv<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
        counts: &[usize],
        op: impl Operator<T>,
    ) -> impl Future<Output = Result<()>> + Send {
        self.with_counts(Operation::ReduceScatterv, Pattern::ReduceScatter(op), src, dst, counts)
    }

    /// A call with one buffer of all blocks, which has those `counts`, and one of this rank's own.
    #[track_caller]
    #[inline(always)]
    fn with_counts<T: Pod, O: Reduces<T>>(
        &self,
        operation: Operation,
        pattern: Pattern<O>,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
        counts: &[usize],
    ) -> impl Future<Output = Result<()>> + Send {
        let (src, mut dst) = (source(src), target(dst));
        let gathers = matches!(pattern, Pattern::Allgather | Pattern::Gather(_));
        let (input, output) = (("src", src.extent()), ("dst", dst.extent()));
        let (all, own) = if gathers { (output, input) } else { (input, output) };
        let (checked, of_all) = match pattern {
            Pattern::Gather(root) | Pattern::Scatter(root) if root != self.rank() => {
                (self.check_root(root), &[][..])
            }
            _ => (self.check_counts::<T>(all, ("counts", counts)), counts),
        };
        let checked = checked.and(self.check_own::<T>(own, counts));
        let (shared, count) = (self.is_shared(&pattern, input.1, output.1), own.1.count::<T>());
        run!(self.begin_reduction(operation, pattern.operator(), shared, checked), |collective| {
            let (read, written) =
                if gathers { (&[count][..], of_all) } else { (of_all, &[count][..]) };
            let layout = Layout::new(read, written, size_of::<T>()).agreeing_on(counts);
            let (src, dst) = used(&pattern, self.rank(), src.region(), dst.region());
            counted(collective, pattern.map(accepted), layout, (Some(src), dst)).await
        })
    }

    /// Fills the `root`'s `dst` with all ranks' `src`. Rank `r`'s has `counts[r]` elements.
    ///
    /// On the other ranks, `dst` may have any length and stays as it is, and `counts` may be empty.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn gatherv_into<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
        counts: &[usize],
        root: usize,
    ) -> impl Future<Output = Result<()>> + Send {
        self.with_counts(Operation::GathervInto, Flow::Gather(root), src, dst, counts)
    }

    /// Fills rank `r`'s `dst` with block `r` of the `root`'s `src`, which has `counts[r]` elements.
    ///
    /// On the other ranks, `src` may have any length and is not read, and `counts` may be empty.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn scatterv_into<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        counts: &[usize],
        dst: &mut (impl DataMut<Element = T> + ?Sized),
        root: usize,
    ) -> impl Future<Output = Result<()>> + Send {
        self.with_counts(Operation::ScattervInto, Flow::Scatter(root), src, dst, counts)
    }
}
