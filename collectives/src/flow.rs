//! What each collective on buffers reads and writes.

use rankwire_core::group::Overflow;

use crate::{Reduction, select::Task};

/// What a collective on buffers moves, with its operator and its root. Several of the `Operation`s that
/// ranks compare share one, and a `Task` is one without arguments, as the key of the table of algorithms.
#[derive(Clone, Copy)]
pub enum Pattern<O> {
    /// `allreduce` in all its forms.
    Allreduce(O),
    /// `reduce`
    Reduce(O, usize),
    /// `reduce_scatter`
    ReduceScatter(O),
    /// `scan` and `exclusive_scan`
    Scan {
        /// The operator.
        reduction: O,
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

/// A [`Pattern`] whose operator has been lowered to work on bytes.
pub type Flow<'a> = Pattern<Reduction<'a>>;

impl<O> Pattern<O> {
    /// Its operator, if it reduces.
    #[inline]
    pub fn operator(&self) -> Option<&O> {
        match self {
            Self::Allreduce(op) | Self::Reduce(op, _) => Some(op),
            Self::ReduceScatter(op) | Self::Scan { reduction: op, .. } => Some(op),
            _ => None,
        }
    }

    /// The same, with its operator changed.
    #[inline]
    pub fn map<'a, P>(&'a self, change: impl FnOnce(&'a O) -> P) -> Pattern<P> {
        match *self {
            Self::Allreduce(ref op) => Pattern::Allreduce(change(op)),
            Self::Reduce(ref op, root) => Pattern::Reduce(change(op), root),
            Self::ReduceScatter(ref op) => Pattern::ReduceScatter(change(op)),
            Self::Scan { ref reduction, inclusive } => {
                Pattern::Scan { reduction: change(reduction), inclusive }
            }
            Self::Broadcast(root) => Pattern::Broadcast(root),
            Self::Allgather => Pattern::Allgather,
            Self::Gather(root) => Pattern::Gather(root),
            Self::Scatter(root) => Pattern::Scatter(root),
            Self::Alltoall => Pattern::Alltoall,
        }
    }

    /// Whether `rank` looks at its input, and at its output.
    #[inline]
    pub fn uses(&self, rank: usize) -> [bool; 2] {
        match *self {
            Self::Gather(root) => [true, rank == root],
            Self::Scatter(root) => [rank == root, true],
            _ => [true; 2],
        }
    }
}

impl<'a> Flow<'a> {
    pub(crate) fn reduction(self) -> Option<Reduction<'a>> {
        self.operator().copied()
    }

    /// The same, whose reduction notes an overflow there.
    pub(crate) fn noting(self, overflow: Option<&'a Overflow>) -> Self {
        self.map(|reduction| reduction.noting(overflow))
    }

    pub(crate) fn task(self) -> Task {
        match self {
            Self::Allreduce(_) => Task::Allreduce,
            Self::Reduce(..) => Task::Reduce,
            Self::ReduceScatter(_) => Task::ReduceScatter,
            Self::Scan { .. } => Task::Scan,
            Self::Broadcast(_) => Task::Broadcast,
            Self::Allgather => Task::Allgather,
            Self::Gather(_) => Task::Gather,
            Self::Scatter(_) => Task::Scatter,
            Self::Alltoall => Task::Alltoall,
        }
    }

    pub(crate) fn root(self) -> Option<usize> {
        match self {
            Self::Reduce(_, root) | Self::Broadcast(root) => Some(root),
            Self::Gather(root) | Self::Scatter(root) => Some(root),
            _ => None,
        }
    }

    /// How many blocks `rank` reads and writes in a group of `size`.
    pub(crate) fn blocks(self, (rank, size): (usize, usize)) -> [usize; 2] {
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
    pub(crate) fn most_blocks(self, size: usize) -> usize {
        let [read, written] = self.blocks((self.root().unwrap_or(0), size));
        read.max(written)
    }

    /// The length of a block, given the length that the ranks have agreed on.
    pub(crate) fn block_len(self, described: usize, size: usize) -> usize {
        if matches!(self, Self::Alltoall) { described / size } else { described }
    }

    /// No cut may fall inside so many bytes.
    pub(crate) fn element_size(self) -> usize {
        self.reduction().map_or(1, Reduction::element_size)
    }

    /// The length that the ranks agree on.
    pub(crate) fn described_len(self, input: usize, output: usize) -> usize {
        match self {
            Self::Allgather | Self::Gather(_) => input,
            _ => output,
        }
    }
}
