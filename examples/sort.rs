//! Sample sort: `rankwire run -n 4 --example sort`.
//!
//! The ranks agree on splitters that cut the keys into one range per rank, and one `alltoallv` takes
//! every key to the rank that owns its range.

use clap::Parser;
use rankwire::{Result, prelude::*};

/// More samples give more even shares.
const SAMPLES_PER_RANK: usize = 256;

/// Sorts random keys that are spread over the ranks.
#[derive(Parser)]
struct Args {
    /// The number of keys, over all ranks together
    #[arg(long, default_value_t = 4_000_000)]
    keys: u32,
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let world = rankwire::init().await?;

    // A key follows from its index alone, so any number of ranks sorts the same keys.
    let indices = (0..args.keys).skip(world.rank()).step_by(world.size());
    let keys = indices.map(|index| fastrand::Rng::with_seed(index.into()).u64(..)).collect();
    let sorted = sample_sort(&world, keys).await?;

    // The checksum weights each key by its place in the whole order, counted from 1.
    let mut keys_before = [sorted.len() as u64];
    world.exclusive_scan(&mut keys_before, Sum).await?;
    let weighted = sorted.iter().zip(keys_before[0] + 1..).map(|(key, at)| key.wrapping_mul(at));
    let checksum = world.allreduce_value(weighted.fold(0, u64::wrapping_add), WrappingSum).await?;

    if let Some(shares) = world.gather_values(&sorted.len(), 0).await? {
        println!("keys per rank: {shares:?}");
        println!("checksum: {checksum:016x}");
    }
    world.close().await
}

/// Returns this rank's part of the order: rank 0 gets the smallest keys, and so on.
async fn sample_sort(world: &Comm, mut keys: Vec<u64>) -> Result<Vec<u64>> {
    keys.sort_unstable();

    let stride = keys.len().div_ceil(SAMPLES_PER_RANK).max(1);
    let own_samples: Vec<u64> = keys.iter().copied().step_by(stride).collect();
    let mut samples = world.allgatherv(&own_samples).await?.concat();
    samples.sort_unstable();

    let mut parts = Vec::new();
    let mut rest = &keys[..];
    for next_rank in 1..world.size() {
        // There is no splitter only if no rank has a key.
        let splitter = samples.get(next_rank * samples.len() / world.size());
        let (part, above) = rest.split_at(rest.partition_point(|key| Some(key) < splitter));
        parts.push(part);
        rest = above;
    }
    parts.push(rest);

    let mut received = world.alltoallv(&parts).await?.concat();
    // The stable sort finds the sorted runs and merges them.
    received.sort();
    Ok(received)
}
