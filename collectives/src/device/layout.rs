//! Where the chunks of a collective lie in a rank's ring and in its staging memory.
//!
//! Every rank has the same layout, so a reader knows where to look in a peer's ring.

use std::ops::Range;

use super::flow::Pattern;
use crate::split;

/// A slot of the ring is written, announced, read and released in four turns.
const RING_GENERATIONS: usize = 4;
/// One generation is on its way to or from the device while the other is on the wire.
const STAGING_GENERATIONS: usize = 2;
/// Kernels are fastest on aligned memory.
const ALIGNMENT: usize = 256;

/// The two kinds of bytes that travel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Piece,
    Result,
}

/// One chunk on its way from one rank to another.
#[derive(Clone, Copy)]
pub(super) struct Item {
    pub kind: Kind,
    pub from: usize,
    pub to: usize,
    pub index: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Layout<'a> {
    pub pattern: Pattern<'a>,
    pub chunk: usize,
    /// The number of chunks in the longest piece.
    pub count: usize,
    stride: usize,
    /// Whether every piece can be read where it lies.
    all_mapped: bool,
}

impl<'a> Layout<'a> {
    /// `turn` is what a rank takes on at a time, from all ranks together.
    pub fn new(pattern: Pattern<'a>, turn: usize, all_mapped: bool) -> Self {
        let (longest, element) = (pattern.longest_piece(), pattern.element());
        let even = turn / pattern.size;
        let even = if even > ALIGNMENT { even - even % ALIGNMENT } else { even };
        let chunk = (even.min(longest) / element).max(1) * element;
        let stride = chunk.next_multiple_of(ALIGNMENT);
        Self { pattern, chunk, count: longest.div_ceil(chunk), stride, all_mapped }
    }

    /// A piece's chunk in its source's input, or a result's in its receiver's output.
    pub fn range(&self, item: Item) -> Range<usize> {
        let whole = match item.kind {
            Kind::Piece => self.pattern.piece(item.from, item.to),
            Kind::Result => self.pattern.result(item.from, item.to),
        };
        split::chunk(&whole, self.chunk, item.index)
    }

    fn slot(&self, number: usize, item: Item) -> Range<usize> {
        number * self.stride..number * self.stride + self.range(item).len()
    }

    fn outgoing_slots(&self) -> usize {
        self.pattern.distinct_pieces() + self.pattern.distinct_results()
    }

    /// Items with the same bytes have the same number.
    pub fn outgoing_number(&self, item: Item) -> usize {
        let Pattern { size, .. } = self.pattern;
        match item.kind {
            Kind::Piece => (item.to + size - item.from - 1) % size % self.pattern.distinct_pieces(),
            Kind::Result => {
                self.pattern.distinct_pieces() + item.to % self.pattern.distinct_results()
            }
        }
    }

    /// Where the sender's ring holds an item.
    pub fn in_ring(&self, item: Item) -> Range<usize> {
        let generation = item.index % RING_GENERATIONS;
        self.slot(generation * self.outgoing_slots() + self.outgoing_number(item), item)
    }

    fn exported_slots(&self) -> usize {
        self.count.min(RING_GENERATIONS) * self.outgoing_slots()
    }

    /// What peers may read of a ring.
    pub fn exported_len(&self) -> usize {
        self.exported_slots() * self.stride
    }

    fn landing_slots(&self) -> usize {
        match self.pattern.distinct_results() {
            0 => 0,
            _ if self.all_mapped => 1,
            _ => self.pattern.size,
        }
    }

    /// Where the owner's ring holds a piece that cannot be reduced where it lies.
    pub fn landing(&self, piece: Item) -> Range<usize> {
        self.slot(self.exported_slots() + piece.from % self.landing_slots(), piece)
    }

    /// Where the owner's ring holds `len` bytes of partial results.
    pub fn partials(&self, len: usize) -> Range<usize> {
        let start = (self.exported_slots() + self.landing_slots()) * self.stride;
        start..start + len
    }

    pub fn ring_len(&self) -> usize {
        let partials = self.pattern.flow.reduction().map_or(0, |it| it.widened(self.stride));
        self.partials(partials).end
    }

    fn staging_slots(&self) -> usize {
        self.outgoing_slots() + 2 * self.pattern.size
    }

    /// Where the sender's staging memory holds an item.
    pub fn staged_out(&self, item: Item) -> Range<usize> {
        let generation = item.index % STAGING_GENERATIONS;
        self.slot(generation * self.staging_slots() + self.outgoing_number(item), item)
    }

    /// Where the receiver's does.
    pub fn staged_in(&self, item: Item) -> Range<usize> {
        // A rank's own piece comes a turn early, so it takes turns with the slot of its own result.
        let is_second = if item.from == item.to {
            item.index / STAGING_GENERATIONS % 2 == 1
        } else {
            item.kind == Kind::Result
        };
        let number = self.outgoing_slots() + 2 * item.from + usize::from(is_second);
        self.slot(item.index % STAGING_GENERATIONS * self.staging_slots() + number, item)
    }

    pub fn staging_len(&self) -> usize {
        self.count.min(STAGING_GENERATIONS) * self.staging_slots() * self.stride
    }
}
