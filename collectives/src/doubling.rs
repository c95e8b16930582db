//! Who talks to whom in the preflight.
//!
//! The ranks are cut into a power of two of contiguous runs. The first of each run is its leader, and
//! the others are followers, which hand their parts to it and later get the result. The leaders go through
//! recursive doubling. After each round a rank has heard, at first or second hand, from a contiguous
//! run of ranks, which keeps operands in rank order.

use std::ops::Range;

/// One rank's part in one round.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Round {
    pub partner: usize,
    /// The ranks whose parts this rank sends, if it sends.
    pub sends: Option<Range<usize>>,
    /// The ranks whose parts it gets, if it does. A follower gets those of all.
    pub receives: Option<Range<usize>>,
}

/// A group of `size`, with `levels` rounds of doubling.
#[derive(Clone, Copy)]
pub(crate) struct Doubling {
    pub size: usize,
    pub levels: u32,
}

impl Doubling {
    /// With as many leaders as can be, so that none has more than one follower.
    pub fn plain(size: usize) -> Self {
        Self { size, levels: size.ilog2() }
    }

    /// The most followers that a leader has.
    #[inline]
    pub fn most_followers(self) -> usize {
        (self.size - 1) >> self.levels
    }

    /// The first rank of a run. The runs that have one rank more come first.
    #[inline(always)]
    fn leader_of(self, run_index: usize) -> usize {
        run_index * (self.size >> self.levels) + run_index.min(self.size & ((1 << self.levels) - 1))
    }

    /// The rounds of `rank`, with their indices.
    #[inline(always)]
    pub fn rounds(self, rank: usize) -> Rounds {
        let (len, longer) = (self.size >> self.levels, self.size & ((1 << self.levels) - 1));
        let run_index = match rank.checked_sub(self.leader_of(longer)) {
            None => rank / (len + 1),
            Some(rest) if len == 1 => longer + rest,
            Some(rest) => longer + rest / len,
        };
        let (each_way, doubling) = match self.leader_of(run_index) {
            leader if leader == rank => {
                (self.leader_of(run_index + 1) - leader - 1, self.levels as usize)
            }
            _ => (1, 0),
        };
        Rounds { pattern: self, rank, run_index, doubling: each_way..each_way + doubling, next: 0 }
    }
}

pub(crate) struct Rounds {
    pattern: Doubling,
    rank: usize,
    run_index: usize,
    /// As many rounds between leader and followers follow these as precede them.
    doubling: Range<usize>,
    next: usize,
}

impl Iterator for Rounds {
    type Item = (usize, Round);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let Self { pattern, rank, run_index, ref doubling, next: index } = *self;
        if index == doubling.end + doubling.start {
            return None;
        }
        self.next += 1;
        if doubling.contains(&index) {
            let width = 1 << (index - doubling.start);
            let (ours, theirs) = (run_index & !(width - 1), (run_index ^ width) & !(width - 1));
            let run = |first| Some(pattern.leader_of(first)..pattern.leader_of(first + width));
            let partner = pattern.leader_of(run_index ^ width);
            return Some((index, Round { partner, sends: run(ours), receives: run(theirs) }));
        }
        let (leader, is_inward) = (pattern.leader_of(run_index), index < doubling.start);
        let nth_follower = leader + 1 + if is_inward { index } else { index - doubling.end };
        let (follower, partner) =
            if rank == leader { (nth_follower, nth_follower) } else { (rank, leader) };
        let ranks = Some(if is_inward { follower..follower + 1 } else { 0..pattern.size });
        let (sends, receives) =
            if (rank != leader) == is_inward { (ranks, None) } else { (None, ranks) };
        Some((index, Round { partner, sends, receives }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_hears_of_all_in_order() {
        let sizes = (1..=70usize).chain([1000, 1024]);
        for (size, levels) in sizes.flat_map(|size| {
            (size.ilog2().saturating_sub(4)..=size.ilog2()).map(move |levels| (size, levels))
        }) {
            let doubling = Doubling { size, levels };
            let all: Vec<Vec<_>> = (0..size)
                .map(|rank| doubling.rounds(rank).map(|(_, round)| round).collect())
                .collect();
            for (rank, own) in all.iter().enumerate() {
                assert!(own.len() <= levels as usize + 2 * (size.div_ceil(1 << levels) - 1));
                let mut known = rank..rank + 1;
                for round in own {
                    let mirrored = Round {
                        partner: rank,
                        sends: round.receives.clone(),
                        receives: round.sends.clone(),
                    };
                    assert!(all[round.partner].contains(&mirrored), "{rank} of {size}: {round:?}");
                    assert!(round.sends.as_ref().is_none_or(|sent| *sent == known));
                    if let Some(heard) = round.receives.clone() {
                        assert!(
                            heard == (0..size)
                                || heard.end == known.start
                                || known.end == heard.start
                        );
                        known = known.start.min(heard.start)..known.end.max(heard.end);
                    }
                }
                assert_eq!(known, 0..size);
            }
        }
    }
}
