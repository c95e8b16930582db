//! The collectives that reduce.

use std::sync::Arc;

use rankwire_codec::fingerprint;
use rankwire_core::group::Overflow;
use rankwire_transport_api::{copy::FillFrom, device::RegionMut, span::Span};

use crate::{
    Algorithm, Buffers, Collective, Flow, Operands, Outcome, Reduction,
    algorithm::memory::{Slice, SliceMut},
    inline::{Prefix, Total},
    moving::only,
    reduction::Side,
    scratch::Scratch,
    select::{Facts, SEGMENT, Task},
    split,
};

impl Collective {
    /// Notes what the ranks must agree on.
    #[inline(always)]
    pub(crate) fn describe(&mut self, flow: Flow<'_>, len: usize) {
        self.description.len = len as u64;
        flow.root().inspect(|&root| self.description.root = root as u16);
        if let Some(reduction) = flow.reduction() {
            self.element_size = reduction.element_size();
            self.description.set_operator(reduction);
            if reduction.operator().is_none() {
                self.call.note_users_code();
            }
        }
    }

    /// Where `reduction` is to note an overflow, if it can have one.
    #[inline]
    pub(crate) fn overflow_of(
        &mut self,
        reduction: Option<Reduction<'_>>,
    ) -> Option<Arc<Overflow>> {
        reduction?.can_overflow().then(|| self.call.overflow())
    }

    /// The partial results for `elements`.
    fn widened(elements: &[u8], reduction: Reduction<'_>) -> Scratch {
        let mut partials = Scratch::new(reduction.widened(elements.len()));
        reduction.widen(&mut partials, elements.into());
        partials
    }

    /// The partial results over all ranks, carried by the preflight.
    pub(crate) async fn total(
        &mut self,
        elements: &[u8],
        reduction: Reduction<'_>,
    ) -> Outcome<Scratch> {
        let (mut partials, rank) = (Self::widened(elements, reduction), self.call.rank());
        self.preflight(&mut Total::new(&mut partials, reduction, rank)).await?;
        Ok(partials)
    }

    /// Leaves the reduction over all ranks in every rank's output.
    #[inline]
    pub async fn allreduce(
        &mut self,
        mut buffers: Buffers<'_>,
        reduction: Reduction<'_>,
    ) -> Outcome {
        let ((rank, size), len) = (self.place(), buffers.output.len());
        self.describe(Flow::Allreduce(reduction), len);
        let overflow = self.overflow_of(Some(reduction));
        let reduction = reduction.noting(overflow.as_deref());

        if reduction.widens() || !self.piggybacks(Task::Allreduce, len, Some(reduction)) {
            // Boxed, so that the future of a small call stays small.
            return Box::pin(self.allreduce_any(&mut buffers, reduction, false)).await;
        }
        if let Some(input) = buffers.input {
            buffers.output.fill_from(input);
        }
        self.preflight(&mut Total::new(buffers.output, reduction, rank)).await?;
        reduction.finish(buffers.output, None, size);
        Ok(())
    }

    async fn allreduce_any(
        &mut self,
        buffers: &mut Buffers<'_>,
        reduction: Reduction<'_>,
        agreed: bool,
    ) -> Outcome {
        let (size, len) = (self.call.size(), buffers.output.len());
        if !agreed {
            if self.piggybacks(Task::Allreduce, len, Some(reduction)) {
                return self
                    .in_preflight(Flow::Allreduce(reduction), buffers.input, buffers.output)
                    .await;
            }
            self.preflight_for(Task::Allreduce, len).await?;
            if self.meets_device {
                let operands = Operands::on_host(buffers.input, buffers.output);
                return self.in_stages(Flow::Allreduce(reduction), operands).await;
            }
        }
        if size == 1 {
            buffers.input.into_iter().for_each(|input| buffers.output.fill_from(input));
            return Ok(());
        }
        match self.select(Task::Allreduce, len, Some(reduction)) {
            Algorithm::Hierarchical => {
                Box::pin(self.allreduce_hierarchical(buffers.part(0..len), reduction)).await
            }
            Algorithm::Segmented => Box::pin(self.allreduce_segmented(buffers, reduction)).await,
            Algorithm::Direct => self.allreduce_direct(buffers, reduction).await,
            Algorithm::Ring => self.allreduce_ring(buffers, reduction).await,
            Algorithm::Halving => Box::pin(self.allreduce_halving(buffers, reduction)).await,
            Algorithm::Pairwise => self.allreduce_pairwise(buffers, reduction, 0..len, 0).await,
            other => unreachable!("{other:?} has no allreduce"),
        }
    }

    /// One segment after the other piggybacks on a preflight.
    async fn allreduce_segmented(
        &mut self,
        buffers: &mut Buffers<'_>,
        reduction: Reduction<'_>,
    ) -> Outcome {
        let segment = (self.plan.tuning.chunk.unwrap_or(SEGMENT) / reduction.partial_size()).max(1)
            * reduction.partial_size();
        let ((rank, size), all) = (self.place(), 0..buffers.output.len());
        let count = reduction.widened(all.len()).div_ceil(segment);
        for index in 0..count {
            let part = buffers.part(split::part(&all, self.element_size, count, index));
            if reduction.widens() {
                self.in_preflight(Flow::Allreduce(reduction), part.input, part.output).await?;
            } else {
                part.input.into_iter().for_each(|input| part.output.fill_from(input));
                self.preflight(&mut Total::new(part.output, reduction, rank)).await?;
                reduction.finish(part.output, None, size);
            }
        }
        Ok(())
    }

    /// Describes the parts of an `allreduce_many`, and returns their total length.
    pub(crate) fn describe_parts(&mut self, lens: impl Iterator<Item = usize>) -> usize {
        let lens: Vec<_> = lens.map(|len| len as u64).collect();
        self.description.len = lens.iter().sum();
        self.identity.parts = fingerprint(lens.iter().flat_map(|len| len.to_le_bytes()));
        self.description.len as usize
    }

    /// Allreduces the concatenation of `parts`, a stage at a time.
    pub async fn allreduce_many(
        &mut self,
        mut parts: Vec<&mut [u8]>,
        reduction: Reduction<'_>,
    ) -> Outcome {
        let mut left = self.describe_parts(parts.iter().map(|part| part.len()));
        self.describe(Flow::Allreduce(reduction), left);
        let overflow = self.overflow_of(Some(reduction));
        let reduction = reduction.noting(overflow.as_deref());
        let piggybacks = left <= self.plan.stage(self.element_size)
            && self.piggybacks(Task::Allreduce, left, Some(reduction));
        if !piggybacks {
            self.preflight_for(Task::Allreduce, left.min(self.plan.stage(self.element_size)))
                .await?;
            if self.meets_device {
                let operands = Operands::in_place(parts.into_iter().map(RegionMut::Host).collect());
                return self.in_stages(Flow::Allreduce(reduction), operands).await;
            }
        }

        let (mut next, mut agreed) = (0, !piggybacks);
        while left > 0 || !agreed {
            let len = left.min(self.plan.stage(self.element_size));
            let (mut runs, mut missing) = (Vec::new(), len);
            while missing > 0 {
                let take = missing.min(parts[next].len());
                runs.extend(parts[next].split_off_mut(..take).filter(|run| !run.is_empty()));
                next += usize::from(parts[next].is_empty());
                missing -= take;
            }
            if let [whole] = &mut runs[..] {
                self.allreduce_any(&mut Buffers { input: None, output: whole }, reduction, agreed)
                    .await?;
            } else {
                let mut packed = Scratch::new(len);
                let slots = split::slices(&mut packed, runs.iter().map(|run| run.len()));
                for (slot, run) in slots.into_iter().zip(&runs) {
                    slot.fill_from(run);
                }
                let mut buffers = Buffers { input: None, output: &mut packed };
                self.allreduce_any(&mut buffers, reduction, agreed).await?;
                let slots = split::slices(&mut packed, runs.iter().map(|run| run.len()));
                for (slot, run) in slots.into_iter().zip(runs) {
                    run.fill_from(slot);
                }
            }
            (left, agreed) = (left - len, true);
        }
        Ok(())
    }

    async fn reduce_shares(
        &mut self,
        shares: &[&[u8]],
        output: &mut [u8],
        reduction: Reduction<'_>,
        algorithm: Algorithm,
    ) -> Outcome {
        if algorithm == Algorithm::Direct {
            let shares = Vec::from_iter(shares.iter().map(|share| Slice::Host(share)));
            let (output, size) = (SliceMut::Host(output), self.call.size());
            if self.reduce_scatter_direct(&shares, output, (reduction, size), None).await? {
                return Ok(());
            }
        }
        debug_assert!(matches!(algorithm, Algorithm::Direct | Algorithm::Pairwise));
        self.reduce_scatter_pairwise(shares, output, reduction).await
    }

    /// Leaves in `output` the reduction of `shares[rank]` over all ranks.
    pub(crate) async fn reduce_scatter_blocks(
        &mut self,
        shares: &[&[u8]],
        output: &mut [u8],
        reduction: Reduction<'_>,
    ) -> Outcome {
        let len = shares.iter().map(|it| it.len()).sum();
        let algorithm = self.select(Task::ReduceScatter, len, Some(reduction));
        if algorithm == Algorithm::Hierarchical {
            return Box::pin(self.reduce_scatter_hierarchical(shares, output, reduction)).await;
        }
        self.reduce_shares(shares, output, reduction, algorithm).await
    }

    /// Leaves the reduction over all ranks in the root's `bytes`. Every rank does a share of it.
    pub(crate) async fn reduce(
        &mut self,
        bytes: &mut [u8],
        reduction: Reduction<'_>,
        root: usize,
    ) -> Outcome {
        let ((rank, size), element) = (self.place(), self.element_size);
        let algorithm = self.select(Task::Reduce, bytes.len(), Some(reduction));
        if algorithm == Algorithm::Hierarchical {
            return Box::pin(self.reduce_hierarchical(bytes, reduction, root)).await;
        }
        for stage in split::chunks(0..bytes.len(), self.plan.stage(element)) {
            let share = |owner| split::part(&stage, element, size, owner);
            let shares: Vec<_> = (0..size).map(|owner| &bytes[share(owner)]).collect();
            let mut reduced = Scratch::new(share(rank).len());
            self.reduce_shares(&shares, &mut reduced, reduction, algorithm).await?;
            let lens = (0..size).map(|owner| if rank == root { share(owner).len() } else { 0 });
            let gathering =
                Facts { is_shared: false, ..self.facts(Task::Gather, stage.len(), None) };
            let algorithm = gathering.choose().algorithm();
            let mut blocks = split::slices(&mut bytes[stage.clone()], lens);
            self.exchange(&only(size, root, &reduced[..]), &mut blocks, algorithm).await?;
        }
        Ok(())
    }

    /// A scan that piggybacks. It takes in the ranks before this one, and if `inclusive`, this one.
    pub(crate) async fn scan_inline(
        &mut self,
        bytes: &mut [u8],
        reduction: Reduction<'_>,
        inclusive: bool,
    ) -> Outcome {
        let (rank, size) = self.place();
        let [mut own, mut total, mut before] = [(); 3].map(|()| Self::widened(bytes, reduction));
        let mut through = Scratch::new(self.plan.doubling().most_followers() * own.len());
        through.chunks_mut(own.len().max(1)).for_each(|part| part.fill_from(&own));
        let total = Total::new(&mut total, reduction, rank);
        self.preflight(&mut Prefix { total, before: &mut before, through: &mut through, size })
            .await?;
        let before = Span::from(&before[..]);
        match (inclusive, rank) {
            (true, 0) => {}
            (false, 0) => reduction.identity(bytes),
            (false, _) => reduction.finish(bytes, Some(before), rank),
            (true, _) => {
                reduction.absorb((&mut own, 1), (before, rank), Side::Left);
                reduction.finish(bytes, Some(own[..].into()), rank + 1);
            }
        }
        Ok(())
    }
}
