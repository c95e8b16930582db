//! Running a future without an async runtime.

/// Runs `future` to its end on the calling thread, for programs that have no async runtime.
///
/// Every Rankwire future works here, from any thread. Futures that need tokio's timers or sockets
/// do not.
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    // Inside a tokio task, a spent budget would otherwise never be refilled.
    futures_lite::future::block_on(tokio::task::unconstrained(future.into_future()))
}
