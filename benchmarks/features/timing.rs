//! Timing a call, by the same method as `mpi_bench.c`.

use std::time::Instant;

use rankwire::{Result, prelude::*};

const BATCHES: usize = 9;
const BATCH_SECONDS: f64 = 0.02;

/// The median over batches, each as long as its slowest rank.
pub async fn seconds(world: &Comm, mut call: impl AsyncFnMut() -> Result<()>) -> Result<f64> {
    let (mut calls, mut batches) = (3, Vec::new());
    for _ in 0..BATCHES + 2 {
        world.barrier().await?;
        let start = Instant::now();
        for _ in 0..calls {
            call().await?;
        }
        let each = world.allreduce_value(start.elapsed().as_secs_f64() / calls as f64, Max).await?;
        calls = (BATCH_SECONDS / each) as usize + 1;
        batches.push(each);
    }
    batches[2..].sort_by(f64::total_cmp);
    Ok(batches[2 + BATCHES / 2])
}
