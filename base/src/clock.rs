//! Timeouts that survive a stop and continue.
//!
//! They count steps, and the time for which the process was stopped uses up only one.

use std::{future::poll_fn, io, pin::pin, task::Poll, time::Duration};

use tokio::time::{self, Instant, MissedTickBehavior};

const LONGEST_STEP: Duration = Duration::from_millis(100);
const FEWEST_STEPS: f64 = 8.0;

/// Ends once the process has run for `span`.
pub async fn sleep(span: Duration) {
    let count = span.div_duration_f64(LONGEST_STEP).ceil().max(FEWEST_STEPS);
    let step = span.div_f64(count).max(Duration::from_nanos(1));
    let mut steps = time::interval_at(Instant::now() + step, step);
    steps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for _ in 0..count as u64 {
        steps.tick().await;
    }
}

/// Fails with `TimedOut` unless `future` ends before the process has run for `span`.
pub async fn timeout<F: Future>(span: Duration, future: F) -> io::Result<F::Output> {
    let (mut future, mut expiry) = (pin!(future), pin!(sleep(span)));
    poll_fn(|context| match future.as_mut().poll(context) {
        Poll::Ready(output) => Poll::Ready(Ok(output)),
        Poll::Pending => {
            expiry.as_mut().poll(context).map(|()| Err(io::ErrorKind::TimedOut.into()))
        }
    })
    .await
}
