//! Waiting for the device without blocking a runtime's thread, on any executor.

use std::{
    future::poll_fn,
    io,
    pin::pin,
    sync::{LazyLock, mpsc},
    task::{Poll, Waker},
    thread,
    time::{Duration, Instant},
};

use crate::capture::relaxed;

/// Covers a turn of a collective, also on a device that several processes share.
const SPIN: Duration = Duration::from_millis(1);
/// After that, a wait grows by an eighth at most, and is looked at this often at least.
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// Polls `is_done`. Host callbacks would never fire after an error.
pub(crate) async fn until(mut is_done: impl FnMut() -> io::Result<bool>) -> io::Result<()> {
    until_in_memory(|| relaxed(&mut is_done)).await
}

/// Likewise, where that makes no call into the driver.
pub(crate) async fn until_in_memory(
    mut is_done: impl FnMut() -> io::Result<bool>,
) -> io::Result<()> {
    let mut since = None;
    poll_fn(|context| {
        if is_done()? {
            return Poll::Ready(Ok(()));
        }
        let waited = since.get_or_insert_with(Instant::now).elapsed();
        if waited < SPIN || !wake_later(context.waker(), LONGEST_NAP.min(waited / 8)) {
            thread::yield_now();
            context.waker().wake_by_ref();
        }
        Poll::Pending
    })
    .await
}

/// Gives `work` up once it has taken longer than `patience`. What it has offloaded goes on.
pub(crate) async fn within<T>(
    patience: Option<Duration>,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let (mut work, mut since) = (pin!(work), None);
    poll_fn(|context| {
        let poll = work.as_mut().poll(context);
        if let (Poll::Pending, Some(patience)) = (&poll, patience) {
            if since.get_or_insert_with(Instant::now).elapsed() > patience {
                return Poll::Ready(Err(io::Error::other(
                    "the CUDA driver does not answer while the stream is held",
                )));
            }
            if !wake_later(context.waker(), LONGEST_NAP) {
                context.waker().wake_by_ref();
            }
        }
        poll
    })
    .await
}

fn wake_later(waker: &Waker, delay: Duration) -> bool {
    static TIMER: LazyLock<mpsc::Sender<(Instant, Waker)>> = LazyLock::new(|| {
        let (timer, requests) = mpsc::channel::<(Instant, Waker)>();
        // Without the thread, requests fail, and the waiters spin.
        let _ = rankwire_transport_api::os::spawn_thread("rankwire-gpu", move || {
            for (due, waker) in requests {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                waker.wake();
            }
        });
        timer
    });
    TIMER.send((Instant::now() + delay, waker.clone())).is_ok()
}

/// Runs rare work that may block, such as allocating or compiling, on a thread of its own.
pub(crate) async fn offload<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (done, outcome) = tokio::sync::oneshot::channel();
    rankwire_transport_api::os::spawn_thread("rankwire-gpu", move || {
        drop(done.send(relaxed(work)))
    })?;
    outcome.await.map_err(|_| io::Error::other("a call into the CUDA driver panicked"))?
}

/// Likewise, where nobody waits for it. Without a thread, it is not done.
pub(crate) fn detach(work: impl FnOnce() + Send + 'static) {
    let _ = rankwire_transport_api::os::spawn_thread("rankwire-gpu", move || relaxed(work));
}
