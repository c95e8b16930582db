//! Timing a workload, by the same method as the other libraries in `benchmarks/`.

use anyhow::Result;
use hdrhistogram::Histogram;
use rankwire::prelude::*;

use super::Args;
use super::row::Row;
use super::workload::{Plan, Workload};

const BATCHES: usize = 9;
const BATCH_SECONDS: f64 = 0.02;
/// Enough for a 99th percentile to be more than the slowest call, where they fit in the time.
const SAMPLES: usize = 200;

/// A batch takes as long as its slowest rank.
async fn seconds_per_call(world: &Comm, workload: &mut dyn Workload, calls: usize) -> Result<f64> {
    world.barrier().await?;
    let elapsed = workload.repeat(calls).await?;
    Ok(world.allreduce_value(elapsed.as_secs_f64() / calls.max(1) as f64, Max).await?)
}

/// Times single calls apart from the batches, since reading the clock costs as much as a small one.
async fn percentiles(world: &Comm, workload: &mut dyn Workload, calls: usize) -> Result<[f64; 2]> {
    let mut nanos = Histogram::<u64>::new(3)?;
    world.barrier().await?;
    for _ in 0..calls {
        nanos.record(workload.repeat(1).await?.as_nanos() as u64)?;
    }
    let mut seconds = [0.5, 0.99].map(|quantile| nanos.value_at_quantile(quantile) as f64 * 1e-9);
    world.allreduce(&mut seconds, Max).await?;
    Ok(seconds)
}

pub async fn measure(
    world: &Comm,
    args: &Args,
    Plan { case, count, .. }: Plan,
    workload: &mut dyn Workload,
) -> Result<Row> {
    let mut wrong = workload.check().await?;
    workload.repeat(1).await?;
    let choice =
        rankwire::internals::last_algorithm(world).filter(|_| case.operation.has_algorithms());
    seconds_per_call(world, workload, args.warmup_iters as usize).await?;
    let (calls, mut batches) = match args.iters {
        Some(calls) => (calls as usize, vec![0.0]),
        None => {
            let estimate = seconds_per_call(world, workload, 3).await?.max(1e-8);
            ((BATCH_SECONDS / estimate) as usize + 1, vec![0.0; BATCHES])
        }
    };
    for batch in &mut batches {
        *batch = seconds_per_call(world, workload, calls).await?;
    }
    batches.sort_by(f64::total_cmp);
    let [p50, p99] =
        percentiles(world, workload, calls.max(SAMPLES.min(calls * batches.len()))).await?;
    wrong += workload.check().await?;

    let (name, width) = case.datatype.layout();
    let (operation, size) = (case.operation, count * width);
    let micros = |seconds: f64| seconds * 1e6 / operation.messages() as f64;
    let time_us = micros(batches[batches.len() / 2]);
    let algbw_gbs = size as f64 / time_us / 1e3;
    Ok(Row {
        size,
        count,
        r#type: name,
        redop: case.redop,
        root: case.root,
        iters: calls * batches.len(),
        time_us,
        algbw_gbs,
        busbw_gbs: algbw_gbs * operation.bus_factor(world.size()),
        p50_us: micros(p50),
        p99_us: micros(p99),
        wrong: world.allreduce_value(wrong, Sum).await?,
        algorithm: choice.map(|it| it.0),
        reason: choice.map(|it| it.1),
    })
}
