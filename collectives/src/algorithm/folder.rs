//! Reducing one chunk from every rank's part of it, in rank order, as the parts come.

use std::ops::Range;

use rankwire_core::Span;

use crate::{Buffers, Reduction, reduction::Side, scratch::Scratch};

pub(super) struct Folder<'a> {
    reduction: Reduction<'a>,
    rank: usize,
    size: usize,
    partials: Scratch,
    widened: Scratch,
}

impl<'a> Folder<'a> {
    pub fn new(reduction: Reduction<'a>, (rank, size): (usize, usize), chunk: usize) -> Self {
        let len = if size == 2 { 0 } else { reduction.widened(chunk) };
        let widened = Scratch::new(if reduction.widens() { len } else { 0 });
        Self { reduction, rank, size, partials: Scratch::new(len), widened }
    }

    /// Adds the run of a peer's part that starts at `offset`.
    ///
    /// Between two ranks this writes the result. Otherwise the output is untouched until the end.
    pub fn add_peer(
        &mut self,
        peer: usize,
        offset: usize,
        bytes: Span<'_>,
        chunk: &mut Buffers<'_>,
    ) {
        if self.size > 2 {
            return self.add(peer, offset, bytes);
        }
        let run = chunk.part(offset..offset + bytes.len());
        let mut sources = [Some(bytes); 2];
        sources[self.rank] = run.input.map(Span::from);
        self.reduction.fold(run.output, &sources);
    }

    pub fn add_own(&mut self, chunk: &Buffers<'_>) {
        if self.size != 2 {
            self.add(self.rank, 0, chunk.input().into());
        }
    }

    pub fn finish(&mut self, chunk: &mut Buffers<'_>) {
        if self.size != 2 {
            let partials = &self.partials[self.widened_range(0, chunk.output.len())];
            self.reduction.finish(chunk.output, Some(partials.into()), self.size);
        }
    }

    fn widened_range(&self, offset: usize, len: usize) -> Range<usize> {
        self.reduction.widened(offset)..self.reduction.widened(offset + len)
    }

    fn add(&mut self, rank: usize, offset: usize, bytes: Span<'_>) {
        let run = self.widened_range(offset, bytes.len());
        let partials = &mut self.partials[run.clone()];
        if rank == 0 {
            self.reduction.widen(partials, bytes);
        } else if self.reduction.widens() {
            self.reduction.widen(&mut self.widened[run.clone()], bytes);
            self.reduction.absorb(partials, self.widened[run].into(), Side::Right);
        } else {
            self.reduction.absorb(partials, bytes, Side::Right);
        }
    }
}
