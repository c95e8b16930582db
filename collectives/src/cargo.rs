//! The logarithmic algorithms: what each small collective sends along with the agreement.

use std::ops::Range;

use rankwire_core::Span;

use crate::{
    Reduction,
    agreement::Cargo,
    reduction::Side::{self, Left, Right},
};

/// The descriptions alone.
pub(crate) struct Nothing;

impl Cargo for Nothing {
    #[inline]
    fn rides(&self) -> bool {
        false
    }

    fn outgoing(&self, _: &Range<usize>, _: usize) -> &[u8] {
        &[]
    }

    fn incoming(&self, _: &Range<usize>) -> (usize, usize) {
        (0, 1)
    }

    fn absorb(&mut self, _: &Range<usize>, _: usize, _: Span<'_>) {}
}

/// On which side of this rank's part that of `ranks` belongs. `None` if it includes this rank's.
#[inline]
fn side_of(ranks: &Range<usize>, rank: usize) -> Option<Side> {
    (!ranks.contains(&rank)).then_some(if ranks.start < rank { Left } else { Right })
}

/// Every rank ends with the reduction of all ranks' `partials`.
pub(crate) struct Total<'a> {
    pub partials: &'a mut [u8],
    pub reduction: Reduction<'a>,
    pub rank: usize,
}

impl Cargo for Total<'_> {
    #[inline]
    fn outgoing(&self, _: &Range<usize>, _: usize) -> &[u8] {
        self.partials
    }

    #[inline]
    fn incoming(&self, _: &Range<usize>) -> (usize, usize) {
        (self.partials.len(), self.reduction.partial_size())
    }

    #[inline]
    fn absorb(&mut self, ranks: &Range<usize>, offset: usize, bytes: Span<'_>) {
        let partials = &mut self.partials[offset..offset + bytes.len()];
        match side_of(ranks, self.rank) {
            Some(side) => self.reduction.absorb(partials, bytes, side),
            None => bytes.copy_to(partials),
        }
    }
}

/// Every rank ends with the reduction over the ranks before it.
pub(crate) struct Prefix<'a> {
    /// Over the ranks that this one has heard of.
    pub total: Total<'a>,
    /// Over those of them that come before it. Rank 0's means nothing.
    pub before: &'a mut [u8],
    /// The same for this rank's guest. It starts as this rank's own part.
    pub through: &'a mut [u8],
    pub size: usize,
}

impl Cargo for Prefix<'_> {
    fn outgoing(&self, ranks: &Range<usize>, _: usize) -> &[u8] {
        if ranks.len() == self.size { self.through } else { self.total.partials }
    }

    fn incoming(&self, ranks: &Range<usize>) -> (usize, usize) {
        self.total.incoming(ranks)
    }

    fn absorb(&mut self, ranks: &Range<usize>, offset: usize, bytes: Span<'_>) {
        let (Total { reduction, rank, .. }, run) = (&self.total, offset..offset + bytes.len());
        match side_of(ranks, *rank) {
            None => return bytes.copy_to(&mut self.before[run]),
            Some(Right) => {}
            Some(Left) => {
                reduction.absorb(&mut self.through[run.clone()], bytes, Left);
                if ranks.end == *rank {
                    bytes.copy_to(&mut self.before[run]);
                } else {
                    reduction.absorb(&mut self.before[run], bytes, Left);
                }
            }
        }
        self.total.absorb(ranks, offset, bytes);
    }
}

/// Every rank ends with the root's `bytes`.
pub(crate) struct FromRoot<'a> {
    pub bytes: &'a mut [u8],
    pub root: usize,
    pub rank: usize,
}

impl Cargo for FromRoot<'_> {
    #[inline]
    fn outgoing(&self, ranks: &Range<usize>, partner: usize) -> &[u8] {
        if ranks.contains(&self.root) && partner != self.root { self.bytes } else { &[] }
    }

    #[inline]
    fn incoming(&self, ranks: &Range<usize>) -> (usize, usize) {
        (if ranks.contains(&self.root) && self.rank != self.root { self.bytes.len() } else { 0 }, 1)
    }

    #[inline]
    fn absorb(&mut self, _: &Range<usize>, offset: usize, bytes: Span<'_>) {
        bytes.copy_to(&mut self.bytes[offset..]);
    }
}

/// Every rank ends with every rank's block. That of rank `r` starts at `start(r)` in `bytes`.
pub(crate) struct Blocks<'a, F> {
    pub bytes: &'a mut [u8],
    pub start: F,
}

impl<F: Fn(usize) -> usize + Send> Cargo for Blocks<'_, F> {
    #[inline]
    fn outgoing(&self, ranks: &Range<usize>, _: usize) -> &[u8] {
        &self.bytes[(self.start)(ranks.start)..(self.start)(ranks.end)]
    }

    #[inline]
    fn incoming(&self, ranks: &Range<usize>) -> (usize, usize) {
        ((self.start)(ranks.end) - (self.start)(ranks.start), 1)
    }

    #[inline]
    fn absorb(&mut self, ranks: &Range<usize>, offset: usize, bytes: Span<'_>) {
        bytes.copy_to(&mut self.bytes[(self.start)(ranks.start) + offset..]);
    }
}
