//! Reducing one chunk from every rank's part of it, in rank order, as the parts come.

use std::ops::Range;

use rankwire_transport_api::span::Span;

use crate::{Buffers, Reduction, reduction::Side, scratch::Scratch};

pub(super) struct Folder<'a> {
    reduction: Reduction<'a>,
    rank: usize,
    size: usize,
    partials: Partials<'a>,
}

impl<'a> Folder<'a> {
    pub fn new(reduction: Reduction<'a>, (rank, size): (usize, usize), chunk: usize) -> Self {
        let partials = Partials::new(reduction, if size == 2 { 0 } else { chunk });
        Self { reduction, rank, size, partials }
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
            return self.partials.add(peer, offset, bytes);
        }
        let run = chunk.part(offset..offset + bytes.len());
        let mut sources = [Some(bytes); 2];
        sources[self.rank] = run.input.map(Span::from);
        self.reduction.fold(run.output, &sources);
    }

    pub fn add_own(&mut self, chunk: &Buffers<'_>) {
        if self.size != 2 {
            self.partials.add(self.rank, 0, chunk.input().into());
        }
    }

    pub fn finish(&mut self, chunk: &mut Buffers<'_>) {
        if self.size != 2 {
            self.partials.finish(0, chunk.output, self.size);
        }
    }
}

/// The partial results for a chunk. Offsets and lengths count the bytes of its elements.
pub(super) struct Partials<'a> {
    reduction: Reduction<'a>,
    partials: Scratch,
    widened: Scratch,
}

impl<'a> Partials<'a> {
    pub fn new(reduction: Reduction<'a>, chunk: usize) -> Self {
        let len = reduction.widened(chunk);
        let widened = Scratch::new(if reduction.widens() { len } else { 0 });
        Self { reduction, partials: Scratch::new(len), widened }
    }

    fn widened_range(&self, offset: usize, len: usize) -> Range<usize> {
        self.reduction.widened(offset)..self.reduction.widened(offset + len)
    }

    pub fn of(&mut self, elements: Range<usize>) -> &mut [u8] {
        let run = self.widened_range(elements.start, elements.len());
        &mut self.partials[run]
    }

    /// Adds one rank's elements on the right of the `held` ranks' before it.
    pub fn add(&mut self, held: usize, offset: usize, bytes: Span<'_>) {
        let run = self.widened_range(offset, bytes.len());
        let partials = &mut self.partials[run.clone()];
        if held == 0 {
            self.reduction.widen(partials, bytes);
        } else if self.reduction.widens() {
            self.reduction.widen(&mut self.widened[run.clone()], bytes);
            self.reduction.absorb((partials, held), (self.widened[run].into(), 1), Side::Right);
        } else {
            self.reduction.absorb((partials, held), (bytes, 1), Side::Right);
        }
    }

    /// Fills `output` with the results from `offset` on, now that so many `ranks` are in them.
    pub fn finish(&self, offset: usize, output: &mut [u8], ranks: usize) {
        let partials = &self.partials[self.widened_range(offset, output.len())];
        self.reduction.finish(output, Some(partials.into()), ranks);
    }
}
