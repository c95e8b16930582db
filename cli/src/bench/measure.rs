//! Timing a workload, by the same method as the other libraries in `benchmarks/`.

use std::time::Instant;

use anyhow::Result;
use hdrhistogram::Histogram;
use rankwire::prelude::*;

use super::{Memory, report::Row, workload::Workload};

const BATCHES: usize = 9;
const BATCH_SECONDS: f64 = 0.02;
/// Enough for a 99th percentile to be more than the slowest call, where they fit in the time.
const SAMPLES: usize = 200;

/// A batch takes as long as its slowest rank.
async fn seconds_per_call(
    world: &Comm,
    workload: &mut Workload<impl Memory>,
    calls: usize,
) -> Result<f64> {
    world.barrier().await?;
    let start = Instant::now();
    for _ in 0..calls {
        workload.call().await?;
    }
    Ok(world.allreduce_value(start.elapsed().as_secs_f64() / calls as f64, Max).await?)
}

/// Times single calls apart from the batches, since reading the clock costs as much as a small one.
async fn percentiles(
    world: &Comm,
    workload: &mut Workload<impl Memory>,
    calls: usize,
) -> Result<[f64; 2]> {
    let mut nanos = Histogram::<u64>::new(3)?;
    world.barrier().await?;
    for _ in 0..calls {
        let start = Instant::now();
        workload.call().await?;
        nanos.record(start.elapsed().as_nanos() as u64)?;
    }
    let mut seconds = [0.5, 0.99].map(|quantile| nanos.value_at_quantile(quantile) as f64 * 1e-9);
    world.allreduce(&mut seconds, Max).await?;
    Ok(seconds)
}

pub async fn measure(world: &Comm, workload: &mut Workload<impl Memory>) -> Result<Row> {
    let mut wrong = workload.check().await?;
    seconds_per_call(world, workload, 6).await?;
    let calls =
        (BATCH_SECONDS / seconds_per_call(world, workload, 3).await?.max(1e-8)) as usize + 1;
    let mut batches = [0.0; BATCHES];
    for batch in &mut batches {
        *batch = seconds_per_call(world, workload, calls).await?;
    }
    batches.sort_by(f64::total_cmp);
    let [p50, p99] = percentiles(world, workload, calls.max(SAMPLES.min(calls * BATCHES))).await?;
    wrong += workload.check().await?;

    let (operation, size) = (workload.operation, workload.count * size_of::<f32>());
    let micros = |seconds: f64| seconds * 1e6 / operation.messages() as f64;
    let time_us = micros(batches[BATCHES / 2]);
    let algbw_gbs = size as f64 / time_us / 1e3;
    Ok(Row {
        size,
        count: workload.count,
        r#type: "f32",
        time_us,
        algbw_gbs,
        busbw_gbs: algbw_gbs * operation.pattern().bus_factor(world.size()),
        p50_us: micros(p50),
        p99_us: micros(p99),
        wrong: world.allreduce_value(wrong, Sum).await?,
    })
}
