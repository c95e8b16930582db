//! Which rank writes which elements of the file. No I/O here.
//!
//! A block lies in the file in as many runs as it has rows. So each rank takes one run of the file instead, as long
//! as its block, and works through that *stripe* in rounds. Where only the first axis is divided, it is the block.

use std::ops::Range;

pub(super) struct Stripes<const D: usize> {
    shape: [usize; D],
    blocks: Vec<[Range<usize>; D]>,
    /// Where each rank's stripe starts, and the last ends.
    starts: Vec<usize>,
    /// The elements of a stripe in one round.
    step: usize,
}

/// A rank, and a run of elements that passes between it and this one.
pub(super) type Piece = (usize, Range<usize>);

impl<const D: usize> Stripes<D> {
    pub fn new(shape: [usize; D], blocks: Vec<[Range<usize>; D]>, step: usize) -> Self {
        let mut starts = vec![0];
        for block in &blocks {
            starts.push(starts[starts.len() - 1] + block.iter().map(Range::len).product::<usize>());
        }
        Self { shape, blocks, starts, step }
    }

    pub fn rounds(&self) -> usize {
        self.starts
            .windows(2)
            .map(|ends| (ends[1] - ends[0]).div_ceil(self.step))
            .max()
            .unwrap_or(0)
    }

    /// The elements of the file that `rank` has in that round.
    pub fn run(&self, rank: usize, round: usize) -> Range<usize> {
        let at = |round: usize| self.starts[rank + 1].min(self.starts[rank] + round * self.step);
        at(round)..at(round + 1)
    }

    /// How many elements of the block of `rank` come before that one of the file.
    fn before(&self, rank: usize, mut index: usize) -> usize {
        let (mut count, mut inner) = (0, 1);
        for (axis, range) in self.blocks[rank].iter().enumerate().rev() {
            let place = if axis == 0 { index } else { index % self.shape[axis] };
            let whole = place.clamp(range.start, range.end) - range.start;
            count = whole * inner + if range.contains(&place) { count } else { 0 };
            (inner, index) = (inner * range.len(), index / self.shape[axis]);
        }
        count
    }

    /// The elements of the block of `owner` that lie in a run of the file. They follow one another in the block.
    fn within(&self, owner: usize, run: &Range<usize>) -> Range<usize> {
        self.before(owner, run.start)..self.before(owner, run.end)
    }

    /// The pieces of the block of `rank` that lie in each rank's run.
    pub fn of_block(&self, rank: usize, round: usize) -> Vec<Piece> {
        let pieces =
            (0..self.blocks.len()).map(|other| (other, self.within(rank, &self.run(other, round))));
        pieces.filter(|(_, piece)| !piece.is_empty()).collect()
    }

    /// The pieces of each rank's block that lie in `run`.
    pub fn of_run(&self, run: &Range<usize>) -> Vec<Piece> {
        let pieces = (0..self.blocks.len()).map(|owner| (owner, self.within(owner, run)));
        pieces.filter(|(_, piece)| !piece.is_empty()).collect()
    }

    /// Where the rows of a piece lie in the file.
    pub fn rows(&self, (owner, piece): &Piece) -> impl Iterator<Item = Range<usize>> {
        let (block, Range { start: mut next, end }) = (&self.blocks[*owner], piece.clone());
        let last_divided = (0..D).rfind(|&axis| block[axis].len() != self.shape[axis]).unwrap_or(0);
        let row: usize = block[last_divided..].iter().map(Range::len).product();
        std::iter::from_fn(move || {
            let len = (next < end).then(|| (row - next % row).min(end - next))?;
            let (mut rest, mut start, mut stride) = (next, 0, 1);
            for (range, extent) in block.iter().zip(self.shape).rev() {
                start += (range.start + rest % range.len()) * stride;
                (rest, stride) = (rest / range.len(), stride * extent);
            }
            next += len;
            Some(start..start + len)
        })
    }
}
