//! Waking on a socket without being registered with it all the time.

use std::{
    sync::Arc,
    task::{Context, Waker},
};

use tokio::{io::Interest, runtime::Handle};

pub use crate::os::{Registration, Watchable, register};

/// Watches a socket from the progress thread, but only while it is set.
///
/// A standing registration would wake the progress thread for every packet, also while the
/// caller's task is polling the socket itself.
pub struct Alarm<S: Watchable> {
    runtime: Handle,
    socket: Arc<S>,
    registration: Option<(Registration<S>, bool)>,
}

impl<S: Watchable> Alarm<S> {
    /// An alarm that is not set. Call this on the progress thread.
    pub fn new(socket: Arc<S>) -> Self {
        Self { runtime: Handle::current(), socket, registration: None }
    }

    /// Wakes `waker` once the socket is readable or, with `writable`, writable.
    pub fn set(&mut self, waker: &Waker, writable: bool) {
        if matches!(self.registration, Some((_, covers_writes)) if covers_writes || !writable) {
            return;
        }
        self.clear();
        let _inside = self.runtime.enter();
        let interest =
            if writable { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
        // If the kernel has no room for the registration, the caller's retries stand in for it.
        let Ok(socket) = register(self.socket.clone(), interest) else {
            return waker.wake_by_ref();
        };
        let context = &mut Context::from_waker(waker);
        if socket.poll_read_ready(context).is_ready()
            || writable && socket.poll_write_ready(context).is_ready()
        {
            waker.wake_by_ref();
        }
        self.registration = Some((socket, writable));
    }

    /// Stops watching. After a wake-up, the alarm must be cleared before it is set again.
    pub fn clear(&mut self) {
        self.registration = None;
    }
}
