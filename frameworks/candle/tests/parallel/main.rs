//! Jobs against plain candle in one process, on the whole batch.

mod data;
mod mistakes;
mod model;
mod tensor;

use std::time::Duration;

use rankwire::Comm;

/// What `run` gives on each of so many ranks.
fn job<T: Send + 'static>(
    size: usize,
    run: impl Fn(&Comm) -> anyhow::Result<T> + Clone + Send + Sync + 'static,
) -> Vec<T> {
    let ranks = rankwire::local(size, move |world| {
        let run = run.clone();
        async move { run(&world).map_err(rankwire::Error::other) }
    });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime
        .block_on(async { tokio::time::timeout(Duration::from_secs(240), ranks).await })
        .unwrap()
        .unwrap()
}

/// The largest difference. A NaN is larger than all.
fn deviation(got: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(got.len(), expected.len());
    got.iter()
        .zip(expected)
        .map(|(got, expected)| (got - expected).abs())
        .max_by(f32::total_cmp)
        .unwrap()
}

/// Every rank has the same bits, and those are `expected` within rounding.
#[track_caller]
fn assert_all_match(of_each: &[Vec<f32>], expected: &[f32]) {
    assert!(of_each.iter().all(|weights| *weights == of_each[0]), "the ranks' weights differ");
    let deviation = deviation(&of_each[0], expected);
    assert!(deviation < 2e-5, "they are off by {deviation}");
}
