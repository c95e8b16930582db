//! The logarithmic algorithms: what each small collective sends along with the preflight.

use std::ops::Range;

use rankwire_transport_api::span::Span;

use crate::{
    Reduction,
    reduction::Side::{self, Left, Right},
};

/// A payload that travels with the descriptions.
pub(crate) trait InlinePayload: Send {
    /// Whether the call's payload travels this way.
    #[inline]
    fn piggybacks(&self) -> bool {
        true
    }

    /// What to send for these ranks.
    fn outgoing(&self, ranks: &Range<usize>, partner: usize) -> &[u8];

    /// How many bytes come for these ranks, and the size of the elements among them.
    fn incoming(&self, ranks: &Range<usize>) -> (usize, usize);

    /// Takes in a run of those bytes.
    fn absorb(&mut self, ranks: &Range<usize>, offset: usize, bytes: Span<'_>);
}

/// The descriptions alone.
pub(crate) struct Nothing;

impl InlinePayload for Nothing {
    #[inline]
    fn piggybacks(&self) -> bool {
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
    /// How many ranks are in `partials`.
    held: usize,
}

impl<'a> Total<'a> {
    #[inline]
    pub fn new(partials: &'a mut [u8], reduction: Reduction<'a>, rank: usize) -> Self {
        Self { partials, reduction, rank, held: 1 }
    }
}

impl InlinePayload for Total<'_> {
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
            Some(side) => self.reduction.absorb((partials, self.held), (bytes, ranks.len()), side),
            None => bytes.copy_to(partials),
        }
        if offset + bytes.len() == self.partials.len() {
            self.held += ranks.len();
        }
    }
}

/// Every rank ends with the reduction over the ranks before it.
pub(crate) struct Prefix<'a> {
    /// Over the ranks that this one has heard of.
    pub total: Total<'a>,
    /// Over those of them that come before it. Rank 0's means nothing.
    pub before: &'a mut [u8],
    /// The same for each of this rank's followers, one after the other. Each starts as this rank's own part.
    pub through: &'a mut [u8],
    pub size: usize,
}

impl InlinePayload for Prefix<'_> {
    fn outgoing(&self, ranks: &Range<usize>, partner: usize) -> &[u8] {
        let Total { partials, rank, .. } = &self.total;
        if ranks.len() < self.size {
            return partials;
        }
        &self.through[(partner - rank - 1) * partials.len()..][..partials.len()]
    }

    fn incoming(&self, ranks: &Range<usize>) -> (usize, usize) {
        self.total.incoming(ranks)
    }

    fn absorb(&mut self, ranks: &Range<usize>, offset: usize, bytes: Span<'_>) {
        let (Total { reduction, rank, .. }, run) = (&self.total, offset..offset + bytes.len());
        let Some(side) = side_of(ranks, *rank) else { return bytes.copy_to(&mut self.before[run]) };
        for (through, follower) in self.through.chunks_mut(self.before.len()).zip(rank + 1..) {
            if ranks.end <= follower {
                let held = if side == Left { follower - ranks.end } else { ranks.start - rank };
                reduction.absorb((&mut through[run.clone()], held), (bytes, ranks.len()), side);
            }
        }
        if ranks.end == *rank {
            bytes.copy_to(&mut self.before[run]);
        } else if side == Left {
            reduction.absorb((&mut self.before[run], rank - ranks.end), (bytes, ranks.len()), Left);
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

impl InlinePayload for FromRoot<'_> {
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

impl<F: Fn(usize) -> usize + Send> InlinePayload for Blocks<'_, F> {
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

/// Two ranks each get the other's bytes.
pub(crate) struct Swap<'a> {
    pub outgoing: &'a [u8],
    pub incoming: &'a mut [u8],
}

impl InlinePayload for Swap<'_> {
    #[inline]
    fn outgoing(&self, _: &Range<usize>, _: usize) -> &[u8] {
        self.outgoing
    }

    #[inline]
    fn incoming(&self, _: &Range<usize>) -> (usize, usize) {
        (self.incoming.len(), 1)
    }

    #[inline]
    fn absorb(&mut self, _: &Range<usize>, offset: usize, bytes: Span<'_>) {
        bytes.copy_to(&mut self.incoming[offset..]);
    }
}
