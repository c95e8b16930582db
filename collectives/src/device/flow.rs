//! What each collective on buffers reads and writes.

use rankwire_core::group::Overflow;

use crate::Reduction;

/// A collective on buffers, with its operator and its root.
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
    /// Its operator, if it reduces.
    pub fn reduction(self) -> Option<Reduction<'a>> {
        match self {
            Self::Allreduce(reduction)
            | Self::Reduce(reduction, _)
            | Self::ReduceScatter(reduction)
            | Self::Scan { reduction, .. } => Some(reduction),
            _ => None,
        }
    }

    /// The same, whose reduction notes an overflow there.
    pub(crate) fn noting(mut self, overflow: Option<&'a Overflow>) -> Self {
        if let Self::Allreduce(reduction)
        | Self::Reduce(reduction, _)
        | Self::ReduceScatter(reduction)
        | Self::Scan { reduction, .. } = &mut self
        {
            *reduction = reduction.noting(overflow);
        }
        self
    }

    pub(crate) fn root(self) -> Option<usize> {
        match self {
            Self::Reduce(_, root)
            | Self::Broadcast(root)
            | Self::Gather(root)
            | Self::Scatter(root) => Some(root),
            _ => None,
        }
    }

    /// How many blocks `rank` reads and writes in a group of `size`.
    pub(super) fn blocks(self, (rank, size): (usize, usize)) -> [usize; 2] {
        let on_root = |blocks: usize| if Some(rank) == self.root() { blocks } else { 0 };
        match self {
            Self::Allreduce(_) | Self::Scan { .. } => [1, 1],
            Self::Reduce(..) => [1, on_root(1)],
            Self::ReduceScatter(_) => [size, 1],
            Self::Broadcast(_) => [on_root(1), 1 - on_root(1)],
            Self::Allgather => [1, size],
            Self::Gather(_) => [1, on_root(size)],
            Self::Scatter(_) => [on_root(size), 1],
            Self::Alltoall => [size, size],
        }
    }

    /// The most blocks that any rank's buffer has.
    pub(super) fn most_blocks(self, size: usize) -> usize {
        let [read, written] = self.blocks((self.root().unwrap_or(0), size));
        read.max(written)
    }

    /// The length of a block, given the length that the ranks have agreed on.
    pub(super) fn block_len(self, described: usize, size: usize) -> usize {
        if matches!(self, Self::Alltoall) { described / size } else { described }
    }

    /// No cut may fall inside so many bytes.
    pub(super) fn element_size(self) -> usize {
        self.reduction().map_or(1, Reduction::element_size)
    }

    /// The length that the ranks agree on.
    pub(super) fn described_len(self, input: usize, output: usize) -> usize {
        match self {
            Self::Allgather | Self::Gather(_) => input,
            _ => output,
        }
    }
}
