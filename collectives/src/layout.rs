//! Where the blocks of a collective lie in one rank's buffers, when the caller gives their counts.

use std::ops::Range;

use smallvec::SmallVec;

use crate::Flow;

type Blocks = SmallVec<[Range<usize>; 2]>;

/// A rank's blocks, in bytes. Each side has as many as its [`Flow`] says.
pub struct Layout {
    pub(crate) read: Blocks,
    pub(crate) written: Blocks,
    pub(crate) element: usize,
    /// Of the counts that all ranks are to have. 0 if this one has none.
    pub(crate) fingerprint: u64,
    /// The longest block of any rank, once they have agreed.
    pub(crate) longest: usize,
}

impl Layout {
    /// Blocks of so many elements, end to end.
    #[inline(always)]
    pub fn new(read: &[usize], written: &[usize], element: usize) -> Self {
        let (read, written) = (end_to_end(read, element), end_to_end(written, element));
        Self { read, written, element, fingerprint: 0, longest: 0 }
    }

    /// The same, where the ranks that have `counts` must have the same.
    #[inline]
    pub fn agreeing_on(mut self, counts: &[usize]) -> Self {
        if !counts.is_empty() {
            let sum = counts
                .iter()
                .enumerate()
                .map(|(rank, &count)| hash(0, rank, count))
                .fold(0, u64::wrapping_add);
            self.fingerprint = sum >> 1 | 1;
        }
        self
    }

    /// For a buffer with a block of `len` bytes for each rank, of which `rank` reads its own.
    pub fn in_place((rank, size): (usize, usize), len: usize) -> Self {
        let written: Blocks = (0..size).map(|index| index * len..(index + 1) * len).collect();
        let read = written[rank..=rank].into();
        Self { read, written, element: 1, fingerprint: len as u64, longest: 0 }
    }

    /// The bytes that go to `peer`, in a flow whose counts only their two ends know.
    pub(crate) fn sent(&self, flow: Flow<'_>, peer: usize) -> usize {
        match flow {
            Flow::Gather(root) => self.read[0].len() * usize::from(peer == root),
            _ => self.read.get(peer).map_or(0, Range::len),
        }
    }

    /// Likewise, those that come from it.
    pub(crate) fn received(&self, flow: Flow<'_>, peer: usize) -> usize {
        match flow {
            Flow::Scatter(root) => self.written[0].len() * usize::from(peer == root),
            _ => self.written.get(peer).map_or(0, Range::len),
        }
    }

    /// The counts of the side that has one for each rank, as a message shows them.
    pub(crate) fn describe(&self) -> String {
        const SHOWN: usize = 32;
        let blocks = if self.read.len() > self.written.len() { &self.read } else { &self.written };
        let counts = Vec::from_iter(blocks.iter().take(SHOWN).map(|it| it.len() / self.element));
        format!("{counts:?}{}", if blocks.len() > SHOWN { " and more" } else { "" })
    }
}

/// It saturates, since a call whose counts are refused has a layout too.
#[inline(always)]
fn end_to_end(counts: &[usize], element: usize) -> Blocks {
    // Only between two ranks is a call short enough for this to show.
    if let [first, second] = *counts {
        let middle = first.saturating_mul(element);
        return [0..middle, middle..middle.saturating_add(second.saturating_mul(element))].into();
    }
    let (mut blocks, mut end) = (Blocks::with_capacity(counts.len()), 0usize);
    for count in counts {
        let start = end;
        end = start.saturating_add(count.saturating_mul(element));
        blocks.push(start..end);
    }
    blocks
}

/// Stands for so much going from one rank to another, in a sum that two sets of counts should not share.
#[inline]
pub(crate) fn hash(from: usize, to: usize, len: usize) -> u64 {
    let mix = |word: u64| {
        let product = u128::from(word) * 0x9e37_79b9_7f4a_7c15;
        (product >> 64) as u64 ^ product as u64
    };
    match len {
        0 => 0,
        _ => mix(mix(mix(!((from as u64) << 32 | to as u64)) ^ len as u64)),
    }
}
