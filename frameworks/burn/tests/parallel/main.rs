//! Jobs against plain burn in one process, on the whole batch.

mod learner;
mod model;
mod own_loop;

use std::time::Duration;

use rankwire::Comm;

/// What `run` gives on each of so many ranks.
fn job<T: Send + 'static>(
    size: usize,
    run: impl Fn(&Comm) -> rankwire::Result<T> + Clone + Send + Sync + 'static,
) -> Vec<T> {
    let ranks = rankwire::local(size, move |world| {
        let run = run.clone();
        async move { run(&world) }
    });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime
        .block_on(async { tokio::time::timeout(Duration::from_secs(240), ranks).await })
        .unwrap()
        .unwrap()
}

/// Every rank has the same bits, and those are `expected` within rounding.
#[track_caller]
fn assert_all_match(of_each: &[Vec<f32>], expected: &[f32]) {
    assert!(of_each.iter().all(|weights| *weights == of_each[0]), "the ranks' weights differ");
    assert_eq!(of_each[0].len(), expected.len());
    for (index, (got, expected)) in of_each[0].iter().zip(expected).enumerate() {
        assert!((got - expected).abs() < 2e-5, "weight {index} is {got}, and not {expected}");
    }
}
