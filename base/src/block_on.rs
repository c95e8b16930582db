//! Running a future without an async runtime.

use std::{
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
};

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.unpark();
    }
}

/// Runs `future` to its end on the calling thread, for programs that have no async runtime.
///
/// Every Rankwire future works here, from any thread. Futures that need tokio's timers or sockets
/// do not.
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    thread_local! {
        static WAKER: Waker = Arc::new(Unparker(thread::current())).into();
    }
    // Inside a tokio task, a spent budget would otherwise never be refilled.
    let mut future = pin!(tokio::task::unconstrained(future.into_future()));
    WAKER.with(|waker| {
        loop {
            match future.as_mut().poll(&mut Context::from_waker(waker)) {
                Poll::Ready(output) => return output,
                Poll::Pending => thread::park(),
            }
        }
    })
}
