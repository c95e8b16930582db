//! Sharing a data set among the ranks.

use rankwire::Comm;

use crate::part_of;

/// Cuts a data set into batches, and gives each rank its part of every batch.
///
/// The batches are the same on any number of ranks. Each item counts once in an epoch, and all ranks take
/// the same number of steps. It sends nothing, so all ranks must give it the same arguments.
#[derive(Clone, Debug)]
pub struct Sampler {
    rank: usize,
    size: usize,
    len: usize,
    batch_len: usize,
    seed: Option<u64>,
}

/// One rank's part of a batch.
#[derive(Clone, Debug, PartialEq)]
pub struct Batch {
    /// Places in the data set. There is at least one, and a short last batch repeats an item rather than leave it alone.
    pub indices: Vec<usize>,
    /// Multiply the mean loss over `indices` by this, and the ranks' average is the mean over the whole batch.
    ///
    /// It is 1 where the parts are equal. A rank for which no item is left repeats one, with a weight of 0.
    pub weight: f64,
}

impl Sampler {
    /// For `len` items, in batches of `batch_len` over all ranks together. The last batch may be shorter.
    ///
    /// # Panics
    /// If `batch_len` is 0.
    #[track_caller]
    pub fn new(comm: &Comm, len: usize, batch_len: usize) -> Self {
        assert!(batch_len > 0, "a batch needs at least one item");
        Self { rank: comm.rank(), size: comm.size(), len, batch_len, seed: None }
    }

    /// Takes the items in a random order, which depends only on `seed` and the epoch.
    #[must_use]
    pub fn shuffled(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// This rank's part of each batch of that epoch.
    pub fn epoch(&self, epoch: u64) -> impl ExactSizeIterator<Item = Batch> + use<> {
        let Self { rank, size, len, batch_len, seed } = *self;
        let mut order = Vec::from_iter(0..len);
        if let Some(seed) = seed {
            // Mixed first, or the next seed would give the next epoch.
            fastrand::Rng::with_seed(fastrand::Rng::with_seed(seed).u64(..) ^ epoch)
                .shuffle(&mut order);
        }
        (0..len).step_by(batch_len).map(move |start| {
            let whole = &order[start..][..batch_len.min(len - start)];
            let own = &whole[part_of(rank, size, whole.len())];
            // Batch normalisation divides by zero on one item, and repeating that leaves the mean as it is.
            let fewest = (batch_len / size).clamp(1, 2);
            Batch {
                indices: if own.len() < fewest {
                    vec![*own.first().unwrap_or(&whole[0]); fewest]
                } else {
                    own.to_vec()
                },
                weight: (own.len() * size) as f64 / whole.len() as f64,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batches(
        size: usize,
        len: usize,
        batch_len: usize,
        seed: Option<u64>,
        epoch: u64,
    ) -> Vec<Vec<usize>> {
        let of_each: Vec<Vec<_>> = (0..size)
            .map(|rank| Sampler { rank, size, len, batch_len, seed }.epoch(epoch).collect())
            .collect();
        assert!(of_each.iter().all(|it| it.len() == len.div_ceil(batch_len)));
        let join = |step: usize| {
            let parts = || of_each.iter().map(|it| &it[step]);
            let whole = Vec::from_iter(
                parts()
                    .filter(|it| it.weight > 0.0)
                    .flat_map(|it| it.indices.chunk_by(usize::eq).map(|run| run[0])),
            );
            assert!(parts().all(|it| it.indices.len() >= 2 || batch_len < 2 * size));
            let mean = |items: &[usize]| items.iter().sum::<usize>() as f64 / items.len() as f64;
            let average =
                parts().map(|it| mean(&it.indices) * it.weight).sum::<f64>() / size as f64;
            assert!((average - mean(&whole)).abs() < 1e-9);
            whole
        };
        (0..of_each[0].len()).map(join).collect()
    }

    #[test]
    fn any_number_of_ranks_share_the_same_batches() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (size, len, batch_len) =
                (random.usize(2..9), random.usize(..50), random.usize(1..20));
            let seed = random.bool().then(|| random.u64(..));
            let shared = batches(size, len, batch_len, seed, 3);
            assert_eq!(shared, batches(1, len, batch_len, seed, 3));
            let mut all = shared.concat();
            assert!(seed.is_some() || all.is_sorted());
            all.sort_unstable();
            assert_eq!(all, Vec::from_iter(0..len));
        }
    }

    #[test]
    fn each_seed_and_epoch_has_its_own_order() {
        let orders = [(0, 0), (0, 1), (1, 0), (1, 1)]
            .map(|(seed, epoch)| batches(1, 30, 30, Some(seed), epoch));
        assert_eq!(std::collections::HashSet::from(orders).len(), 4);
    }
}
