//! Which pairs are timed when. A machine has one pair at a time, and all machines work at once.

/// Pairs of ranks that are timed side by side.
pub type Round = Vec<[usize; 2]>;

/// This bounds the time for any size of job. Pairs beyond it are checked, but not timed.
const MOST_ROUNDS: usize = 400;

/// Each pass has a round within the machines, and then a tournament between them. So every two
/// machines have had a pair timed before any two get a second.
pub fn rounds(machines: &[Vec<usize>]) -> Vec<Round> {
    let most = machines.iter().map(Vec::len).max().unwrap_or(0);
    let passes = (0..most * most).flat_map(|pass| {
        let within = machines.iter().filter_map(move |ranks| pair_within(ranks, pass)).collect();
        let between = tournament(machines.len()).map(move |matches| {
            let pair =
                |(one, other): (usize, usize)| pair_between(&machines[one], &machines[other], pass);
            matches.into_iter().filter_map(pair).collect()
        });
        std::iter::once(within).chain(between)
    });
    passes.filter(|round: &Round| !round.is_empty()).take(MOST_ROUNDS).collect()
}

pub fn partner(round: &Round, rank: usize) -> Option<usize> {
    let [one, other] = round.iter().find(|pair| pair.contains(&rank))?;
    Some(one + other - rank)
}

/// In each round, those two meet whose numbers add up to the round's.
fn tournament(players: usize) -> impl Iterator<Item = Vec<(usize, usize)>> {
    (0..players).map(move |sum| {
        let matches = (0..players).map(|one| (one, (sum + players - one) % players));
        matches.filter(|(one, other)| one < other).collect()
    })
}

/// Neighbours come first, so that every rank is timed early.
fn pair_within(ranks: &[usize], mut index: usize) -> Option<[usize; 2]> {
    for distance in 1..ranks.len() {
        match index.checked_sub(ranks.len() - distance) {
            Some(rest) => index = rest,
            None => return Some([ranks[index], ranks[index + distance]]),
        }
    }
    None
}

fn pair_between(ones: &[usize], others: &[usize], index: usize) -> Option<[usize; 2]> {
    let (shift, one) = (index / ones.len(), index % ones.len());
    (shift < others.len()).then(|| [ones[one], others[(one + shift) % others.len()]])
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// The timed pairs. No pair may come twice, and no machine twice in a round.
    fn timed(counts: &[usize]) -> BTreeSet<[usize; 2]> {
        let machine_of: Vec<_> =
            counts.iter().enumerate().flat_map(|(machine, &count)| vec![machine; count]).collect();
        let mut machines = vec![Vec::new(); counts.len()];
        machine_of.iter().enumerate().for_each(|(rank, &machine)| machines[machine].push(rank));
        let (rounds, mut pairs) = (rounds(&machines), BTreeSet::new());
        assert!(rounds.len() <= MOST_ROUNDS);
        for round in rounds {
            let mut busy = BTreeSet::new();
            for &[one, other] in &round {
                assert!(one != other && pairs.insert([one.min(other), one.max(other)]));
                for machine in BTreeSet::from([machine_of[one], machine_of[other]]) {
                    assert!(busy.insert(machine), "{round:?}");
                }
            }
        }
        pairs
    }

    #[test]
    fn a_small_job_has_every_pair_timed() {
        for counts in [&[2][..], &[28], &[1, 1], &[16, 16], &[3, 1, 2], &[1, 6, 4, 2], &[1; 300]] {
            let size: usize = counts.iter().sum();
            assert_eq!(timed(counts).len(), size * (size - 1) / 2, "{counts:?}");
        }
    }

    #[test]
    fn a_large_job_has_every_two_machines_timed() {
        let machines: BTreeSet<_> =
            timed(&[32; 128]).into_iter().map(|pair| pair.map(|rank| rank / 32)).collect();
        assert_eq!(machines.len(), 128 * 127 / 2 + 128);
    }
}
