//! Running a future without an async runtime.

/// Runs `future` to its end on the calling thread, for programs that have no async runtime.
///
/// Every Rankwire future works here, from any thread. Futures that need tokio's timers or sockets
/// do not.
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    // Inside a tokio task, a spent budget would otherwise never be refilled.
    futures_lite::future::block_on(tokio::task::unconstrained(future.into_future()))
}

#[cfg(test)]
mod tests {
    use std::{sync::mpsc, thread, time::Duration};

    use futures_lite::future::{yield_now, zip};

    use super::block_on;

    #[test]
    fn a_nested_call_leaves_its_callers_wake_up_alone() {
        let (done, is_done) = mpsc::channel();
        let nested = async { block_on(yield_now()) };
        thread::spawn(move || done.send(block_on(zip(yield_now(), nested))));
        is_done.recv_timeout(Duration::from_secs(30)).expect("it hangs");
    }
}
