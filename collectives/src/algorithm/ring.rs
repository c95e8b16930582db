//! Chunks go round a ring. Each rank sends the least that it can, and needs only two links.
//!
//! An allreduce is a reduce-scatter of `size - 1` steps, and then an allgather of as many. Its buffer is
//! cut into *segments*, each segment into one *block* per rank, and each block into at most `depth` chunks.
//! A rank passes each chunk on as soon as it has it, so `depth` chunks are always in flight.

use std::ops::Range;

use rankwire_transport_api::span::Span;

use crate::{
    Buffers, Collective, Outcome, Reduction, plan::Pace, reduction::Side, scratch::Scratch, split,
};

impl Collective {
    fn neighbours(&self) -> (usize, usize) {
        let (rank, size) = self.place();
        ((rank + size - 1) % size, (rank + 1) % size)
    }

    /// Each block is reduced on its first way round, and spread on its second. A block's operands
    /// start at its own rank, so the operator must commute.
    pub(crate) async fn allreduce_ring(
        &mut self,
        buffers: &mut Buffers<'_>,
        reduction: Reduction<'_>,
    ) -> Outcome {
        let ((rank, size), element) = (self.place(), self.element_size);
        let Pace { chunk, depth, window } = self.plan.pace(reduction.partial_size(), 1, 1);
        let chunk = chunk / reduction.partial_size() * element;
        self.call.set_max_in_flight(window);
        let (previous, next) = self.neighbours();

        // A segment is still in the cache when its results come round.
        let all = 0..buffers.output.len();
        let segments = all.len().div_ceil(size * depth * chunk);
        let chunks = all.len().div_ceil(segments.max(1) * size * chunk);
        let chunk_of = |segment, block: usize, index| {
            let segment = split::part(&all, element, segments, segment);
            split::part(&split::part(&segment, element, size, block % size), element, chunks, index)
        };
        let longest = reduction.widened(chunk + split::ROUNDING);
        let mut partials = Scratch::new(if reduction.widens() { longest } else { 0 });

        let last_step = 2 * size - 3;
        for index in 0..chunks {
            let first = &buffers.input()[chunk_of(0, rank, index)];
            self.start_round(next, first, reduction, &mut partials).await?;
        }
        for segment in 0..segments {
            for step in 0..=last_step {
                for index in 0..chunks {
                    let mut part =
                        buffers.part(chunk_of(segment, rank + 2 * size - 1 - step, index));
                    let outgoing = if step < size - 1 {
                        self.receive_and_reduce(&mut part, reduction, &mut partials, step + 1)
                            .await?
                    } else {
                        self.call.receive(previous, part.output).await?;
                        None
                    };
                    if step < last_step {
                        self.call
                            .send(next, outgoing.map_or(&*part.output, |run| &partials[run]))
                            .await?;
                    } else if segment + 1 < segments {
                        let first = &buffers.input()[chunk_of(segment + 1, rank, index)];
                        self.start_round(next, first, reduction, &mut partials).await?;
                    }
                }
            }
        }
        Ok(())
    }

    async fn start_round(
        &mut self,
        next: usize,
        elements: &[u8],
        reduction: Reduction<'_>,
        partials: &mut [u8],
    ) -> Outcome {
        if !reduction.widens() {
            return self.call.send(next, elements).await;
        }
        let partials = &mut partials[..reduction.widened(elements.len())];
        reduction.widen(partials, elements.into());
        self.call.send(next, partials).await
    }

    /// Adds this rank's part to a passing chunk of so many `ranks`. Returns where in `partials` the
    /// result is, unless it is in the output.
    async fn receive_and_reduce(
        &mut self,
        part: &mut Buffers<'_>,
        reduction: Reduction<'_>,
        partials: &mut [u8],
        ranks: usize,
    ) -> Outcome<Option<Range<usize>>> {
        let (len, element) = (reduction.widened(part.output.len()), reduction.partial_size());
        let widened = reduction.widens().then_some(0..len);
        if reduction.widens() {
            reduction.widen(&mut partials[..len], part.input().into());
        }
        let add = |offset: usize, bytes: Span<'_>| {
            let run = offset..offset + bytes.len();
            if reduction.widens() {
                return reduction.absorb((&mut partials[run], 1), (bytes, ranks), Side::Left);
            }
            let run = part.part(run);
            reduction.combine(run.output, [Some(bytes), run.input.map(Span::from)], [ranks, 1]);
        };
        self.call.visit(self.neighbours().0, len, element, add).await?;
        if ranks + 1 < self.call.size() {
            return Ok(widened);
        }
        reduction.finish(part.output, widened.map(|run| partials[run].into()), self.call.size());
        Ok(None)
    }

    /// Fills every rank's block, given this rank's.
    pub(crate) async fn allgather_ring(&mut self, blocks: &mut [&mut [u8]]) -> Outcome {
        let (rank, size) = self.place();
        let Pace { chunk, depth, window } = self.plan.pace(1, 1, 1);
        self.call.set_max_in_flight(window);
        let (previous, next) = self.neighbours();
        let rounds =
            blocks.iter().map(|block| block.len().div_ceil(depth * chunk)).max().unwrap_or(0);
        let chunk_of = |block: &[u8], round, index| {
            split::chunk(&(0..block.len()), chunk, round * depth + index)
        };

        self.call.send(next, &blocks[rank][..blocks[rank].len().min(depth * chunk)]).await?;
        for round in 0..rounds {
            for step in 1..size {
                for index in 0..depth {
                    let owner = (rank + size - step) % size;
                    let run = chunk_of(blocks[owner], round, index);
                    self.call.receive(previous, &mut blocks[owner][run]).await?;
                    let (owner, round) =
                        if step + 1 < size { (owner, round) } else { (rank, round + 1) };
                    self.call
                        .send(next, &blocks[owner][chunk_of(blocks[owner], round, index)])
                        .await?;
                }
            }
        }
        Ok(())
    }
}
