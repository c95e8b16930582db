//! What goes where in each fixed-length collective.
//!
//! Each rank offers each *owner* a piece of its input. A collective that only moves data puts the
//! pieces in the owner's output. In the others, the owner makes results of them and hands those out.

use std::ops::Range;

use rankwire_core::group::Overflow;

use crate::{Reduction, split};

/// A fixed-length collective, with its operator and its root.
#[derive(Clone, Copy)]
pub enum Flow<'a> {
    /// `allreduce` in all its forms.
    Allreduce(Reduction<'a>),
    /// `reduce`
    Reduce(Reduction<'a>, usize),
    /// `reduce_scatter`
    ReduceScatter(Reduction<'a>),
    /// `scan` and `exclusive_scan`
    Scan {
        /// The operator.
        reduction: Reduction<'a>,
        /// Whether a rank's own elements count.
        inclusive: bool,
    },
    /// `broadcast`
    Broadcast(usize),
    /// `allgather`
    Allgather,
    /// `gather`
    Gather(usize),
    /// `scatter`
    Scatter(usize),
    /// `alltoall`
    Alltoall,
}

impl<'a> Flow<'a> {
    pub(super) fn reduction(self) -> Option<Reduction<'a>> {
        match self {
            Self::Allreduce(reduction)
            | Self::Reduce(reduction, _)
            | Self::ReduceScatter(reduction)
            | Self::Scan { reduction, .. } => Some(reduction),
            _ => None,
        }
    }

    /// The same, whose reduction notes an overflow there.
    pub(super) fn noting(mut self, overflow: Option<&'a Overflow>) -> Self {
        if let Self::Allreduce(reduction)
        | Self::Reduce(reduction, _)
        | Self::ReduceScatter(reduction)
        | Self::Scan { reduction, .. } = &mut self
        {
            *reduction = reduction.noting(overflow);
        }
        self
    }

    pub(super) fn root(self) -> Option<usize> {
        match self {
            Self::Reduce(_, root)
            | Self::Broadcast(root)
            | Self::Gather(root)
            | Self::Scatter(root) => Some(root),
            _ => None,
        }
    }

    /// The length that the ranks agree on.
    pub(super) fn described_len(self, input: usize, output: usize) -> usize {
        match self {
            Self::Allgather | Self::Gather(_) => input,
            _ => output,
        }
    }
}

/// A flow in a group of `size`, for the agreed length. An empty range means that nothing moves.
#[derive(Clone, Copy)]
pub(super) struct Pattern<'a> {
    pub flow: Flow<'a>,
    pub size: usize,
    pub len: usize,
}

impl Pattern<'_> {
    /// No cut may fall inside so many bytes.
    pub fn element(&self) -> usize {
        self.flow.reduction().map_or(1, Reduction::element_size)
    }

    fn share(&self, owner: usize) -> Range<usize> {
        match self.flow {
            Flow::Broadcast(root) if owner == root => 0..0,
            Flow::Broadcast(root) => {
                split::part(&(0..self.len), 1, self.size - 1, owner - usize::from(owner > root))
            }
            _ => split::part(&(0..self.len), self.element(), self.size, owner),
        }
    }

    fn block(&self, index: usize) -> Range<usize> {
        let len = if matches!(self.flow, Flow::Alltoall) { self.len / self.size } else { self.len };
        index * len..(index + 1) * len
    }

    /// What `source` offers `owner`, in the source's input.
    pub fn piece(&self, source: usize, owner: usize) -> Range<usize> {
        match self.flow {
            Flow::Broadcast(root) | Flow::Scatter(root) if source != root => 0..0,
            Flow::Gather(root) if owner != root => 0..0,
            Flow::Allreduce(_) | Flow::Reduce(..) | Flow::Scan { .. } | Flow::Broadcast(_) => {
                self.share(owner)
            }
            Flow::ReduceScatter(_) | Flow::Scatter(_) | Flow::Alltoall => self.block(owner),
            Flow::Allgather | Flow::Gather(_) => self.block(0),
        }
    }

    /// Where the piece of `source` goes in its owner's output, if no results are made of it.
    pub fn destination(&self, source: usize) -> Option<Range<usize>> {
        match self.flow {
            Flow::Allgather | Flow::Gather(_) | Flow::Alltoall => Some(self.block(source)),
            Flow::Scatter(_) => Some(self.block(0)),
            _ => None,
        }
    }

    /// What `owner` hands `receiver`, in the receiver's output.
    pub fn result(&self, owner: usize, receiver: usize) -> Range<usize> {
        match self.flow {
            Flow::Allreduce(_) => self.share(owner),
            Flow::Reduce(_, root) if receiver == root => self.share(owner),
            Flow::Broadcast(root) if receiver != root => self.share(owner),
            Flow::Scan { .. } if receiver > 0 => self.share(owner),
            Flow::ReduceScatter(_) if receiver == owner => self.block(0),
            _ => 0..0,
        }
    }

    /// Whether `reader` needs any bytes of `rank`.
    pub fn reads(&self, reader: usize, rank: usize) -> bool {
        !self.piece(rank, reader).is_empty() || !self.result(rank, reader).is_empty()
    }

    pub fn longest_piece(&self) -> usize {
        let source = self.flow.root().unwrap_or(0);
        (0..self.size).map(|owner| self.piece(source, owner).len()).max().unwrap_or(0)
    }

    /// How many different pieces a rank offers the others.
    pub fn distinct_pieces(&self) -> usize {
        if matches!(self.flow, Flow::Allgather | Flow::Gather(_)) { 1 } else { self.size - 1 }
    }

    /// How many different results an owner makes.
    pub fn distinct_results(&self) -> usize {
        match self.flow {
            Flow::Scan { .. } => self.size,
            _ => usize::from(self.destination(0).is_none()),
        }
    }
}
