//! What the collectives on buffers share, whether they are awaited, started or enqueued.

use bytemuck::Pod;
use rankwire_collectives::{Collective, Operation, Pattern, Reduction};
use rankwire_core::group::Outcome;
use rankwire_transport_api::device::{Region, RegionMut};

use super::{Checked, Comm, run};
use crate::{
    Data, DataMut, Pending, Result,
    data::{Placed, source, target},
    op::sealed::Reduces,
    pending::lend,
    place::Extent,
};

/// The reduction of an operator that has been checked.
#[inline]
pub(crate) fn accepted<T, O: Reduces<T>>(op: &O) -> Reduction<'_> {
    O::reduction(op).expect("the operator was checked")
}

/// The two buffers, each empty if `rank` does not look at it.
#[inline(always)]
pub(super) fn used<'a, O>(
    pattern: &Pattern<O>,
    rank: usize,
    src: Region<'a>,
    dst: RegionMut<'a>,
) -> (Region<'a>, RegionMut<'a>) {
    let [reads, writes] = pattern.uses(rank);
    let src = if reads { src } else { Region::Host(&[]) };
    (src, if writes { dst } else { RegionMut::Host(&mut []) })
}

#[inline(always)]
fn run_between<'a, T, O: Reduces<T>>(
    collective: &'a mut Collective,
    pattern: &'a Pattern<O>,
    src: Region<'a>,
    dst: RegionMut<'a>,
) -> impl Future<Output = Outcome> {
    let (src, dst) = used(pattern, collective.call().rank(), src, dst);
    collective.run(pattern.map(accepted), Some(src), dst)
}

impl Comm {
    /// Checks the arguments, and gives the call its place. If it works in place, `src` is `dst`.
    #[track_caller]
    #[inline(always)]
    pub(crate) fn begin_pattern<T: Pod, O: Reduces<T>>(
        &self,
        operation: Operation,
        pattern: &Pattern<O>,
        [src, dst]: [Extent<'_>; 2],
    ) -> Result<Collective> {
        let checked = self.check_buffers::<T, O>(pattern, src, dst);
        let shared = self.is_shared(pattern, src, dst);
        self.begin_reduction(operation, pattern.operator(), shared, checked)
    }

    /// Whether the peers can map what they would read here.
    #[inline(always)]
    pub(super) fn is_shared<O>(
        &self,
        pattern: &Pattern<O>,
        src: Extent<'_>,
        dst: Extent<'_>,
    ) -> bool {
        match *pattern {
            Pattern::Allreduce(_) => src.is_shared() && dst.is_shared(),
            Pattern::Broadcast(root) | Pattern::Scatter(root) if root != self.rank() => true,
            _ => src.is_shared(),
        }
    }

    #[inline(always)]
    fn check_buffers<T, O>(
        &self,
        pattern: &Pattern<O>,
        src: Extent<'_>,
        dst: Extent<'_>,
    ) -> Checked {
        match *pattern {
            Pattern::Reduce(_, root) | Pattern::Broadcast(root) => {
                dst.check().and(self.check_root(root))
            }
            Pattern::Gather(root) if root != self.rank() => src.check().and(self.check_root(root)),
            Pattern::Scatter(root) if root != self.rank() => dst.check().and(self.check_root(root)),
            Pattern::Allgather | Pattern::Gather(_) => self.check_blocks::<T>("dst", dst, src),
            Pattern::ReduceScatter(_) | Pattern::Scatter(_) => {
                self.check_blocks::<T>("src", src, dst)
            }
            Pattern::Alltoall => {
                self.check_divisible::<T>("src", src).and(check_same_length::<T>(src, dst))
            }
            Pattern::Allreduce(_) | Pattern::Scan { .. } => check_same_length::<T>(src, dst),
        }
    }

    /// Checks that the buffer called `name` holds one `block` for each rank.
    fn check_blocks<T>(&self, name: &str, all: Extent<'_>, block: Extent<'_>) -> Checked {
        all.check().and(block.check())?;
        if Some(all.len) == block.len.checked_mul(self.size()) {
            return Ok(());
        }
        let (has, each, size) = (all.count::<T>(), block.count::<T>(), self.size());
        Err(format!(
            "`{name}` has {has} elements, and must have {}: {each} for each of {size} ranks",
            each.saturating_mul(size)
        ))
    }

    #[track_caller]
    #[inline(always)]
    pub(super) fn in_place<B: DataMut + ?Sized, O: Reduces<B::Element>>(
        &self,
        operation: Operation,
        pattern: Pattern<O>,
        buf: &mut B,
    ) -> impl Future<Output = Result<()>> + Send {
        let mut buf = target(buf);
        run!(self.begin_pattern(operation, &pattern, [buf.extent(); 2]), |collective| {
            collective.run(pattern.map(accepted), None, buf.region()).await
        })
    }

    #[track_caller]
    #[inline(always)]
    pub(super) fn between<T: Pod, O: Reduces<T>>(
        &self,
        operation: Operation,
        pattern: Pattern<O>,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
    ) -> impl Future<Output = Result<()>> + Send {
        let (src, mut dst) = (source(src), target(dst));
        run!(self.begin_pattern(operation, &pattern, [src.extent(), dst.extent()]), |collective| {
            run_between(collective, &pattern, src.region(), dst.region()).await
        })
    }

    #[track_caller]
    pub(super) fn start_in_place<B: DataMut + 'static, O: Reduces<B::Element> + 'static>(
        &self,
        operation: Operation,
        pattern: Pattern<O>,
        buf: B,
    ) -> Pending<B> {
        let (mut lent, returned) = lend(buf);
        let placed = Placed::to_write(&mut *lent);
        let extent = placed.extent(&lent);
        let (bytes, begun) = (extent.len, self.begin_pattern(operation, &pattern, [extent; 2]));
        let running = run!(begun, |collective| {
            collective.run(pattern.map(accepted), None, placed.region_mut(&mut lent)).await
        });
        Pending::reduce(&self.group, O::IS_BUILT_IN, bytes, returned, running)
    }

    #[track_caller]
    pub(super) fn start_between<S, D, O>(
        &self,
        operation: Operation,
        pattern: Pattern<O>,
        src: S,
        dst: D,
    ) -> Pending<(S, D)>
    where
        S: Data + 'static,
        D: DataMut<Element = S::Element> + 'static,
        O: Reduces<S::Element> + 'static,
    {
        let (mut lent, returned) = lend((src, dst));
        let (input, output) = (Placed::to_read(&lent.0), Placed::to_write(&mut lent.1));
        let [src, dst] = [input.extent(&lent.0), output.extent(&lent.1)];
        let (bytes, begun) =
            (src.len.max(dst.len), self.begin_pattern(operation, &pattern, [src, dst]));
        let running = run!(begun, |collective| {
            let (src, dst) = &mut *lent;
            run_between(collective, &pattern, input.region(src), output.region_mut(dst)).await
        });
        Pending::reduce(&self.group, O::IS_BUILT_IN, bytes, returned, running)
    }
}

#[inline]
fn check_same_length<T>(src: Extent<'_>, dst: Extent<'_>) -> Checked {
    src.check().and(dst.check())?;
    match (src.count::<T>(), dst.count::<T>()) {
        (src, dst) if src == dst => Ok(()),
        (src, dst) => Err(format!("`dst` has {dst} elements, and must have {src}, as `src` does")),
    }
}
