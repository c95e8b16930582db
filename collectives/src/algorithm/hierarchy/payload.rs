//! A collective's buffers as one run of bytes, in which each team's blocks lie together.

use std::ops::Range;

use smallvec::SmallVec;

use super::{overlap, teams::Teams};
use crate::Buffers;

struct Block<'a> {
    owner: usize,
    place: Range<usize>,
    /// The output is empty on a rank that does not get this block.
    buffers: Buffers<'a>,
}

pub(super) struct Payload<'a>(Vec<Block<'a>>);

/// Bytes of the payload that lie in one block.
pub(super) struct Run {
    /// The rank that the block comes from or is for.
    pub owner: usize,
    pub place: Range<usize>,
    block: usize,
    in_block: Range<usize>,
}

impl<'a> Payload<'a> {
    pub fn whole(owner: usize, buffers: Buffers<'a>) -> Self {
        Self(vec![Block { owner, place: 0..buffers.input().len(), buffers }])
    }

    /// Takes a block per rank. Also returns where each team's are.
    pub fn by_team(teams: &Teams<'_>, blocks: Vec<Buffers<'a>>) -> (Self, Vec<Range<usize>>) {
        let mut by_rank: Vec<_> = blocks.into_iter().map(Some).collect();
        let (mut payload, mut owned) = (Self(Vec::new()), Vec::new());
        for team in 0..teams.count() {
            let start = payload.len();
            for &owner in teams.members(team) {
                let buffers = by_rank[owner].take().expect("a rank is in one team");
                let place = payload.len()..payload.len() + buffers.input().len();
                payload.0.push(Block { owner, place, buffers });
            }
            owned.push(start..payload.len());
        }
        (payload, owned)
    }

    pub fn len(&self) -> usize {
        self.0.last().map_or(0, |block| block.place.end)
    }

    /// `range`, cut where blocks end.
    pub fn runs(&self, range: &Range<usize>) -> SmallVec<[Run; 2]> {
        let first = self.0.partition_point(|block| block.place.end <= range.start);
        let run = |block: usize| {
            let Block { owner, place: whole, .. } = &self.0[block];
            let place = overlap(whole, range)?;
            let in_block = place.start - whole.start..place.end - whole.start;
            Some(Run { owner: *owner, place, block, in_block })
        };
        let blocks = (first..self.0.len()).take_while(|&next| self.0[next].place.start < range.end);
        blocks.filter_map(run).collect()
    }

    pub fn input(&self, run: &Run) -> &[u8] {
        &self.0[run.block].buffers.input()[run.in_block.clone()]
    }

    pub fn output(&mut self, run: &Run) -> &mut [u8] {
        &mut self.0[run.block].buffers.output[run.in_block.clone()]
    }
}
