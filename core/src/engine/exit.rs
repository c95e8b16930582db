//! Holds the process's exit back until completed sends have arrived.
//!
//! Dropping a `Comm` must not block an async task, and `main` may return right after it.

use std::{
    process,
    sync::{
        Arc, Mutex, MutexGuard, Once, PoisonError,
        atomic::{AtomicU32, Ordering},
        mpsc,
    },
};

use super::signal::{Chore, Signal};
use crate::os;

// The standard mutex, since thread-local storage may be gone in an exit handler.
static RUNNING: Mutex<Vec<Arc<Signal>>> = Mutex::new(Vec::new());
static PROCESS: AtomicU32 = AtomicU32::new(0);

fn running() -> MutexGuard<'static, Vec<Arc<Signal>>> {
    RUNNING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Marks one rank's library thread as running.
pub(super) struct Registration {
    signal: Arc<Signal>,
    latch: Option<mpsc::Sender<()>>,
}

impl Registration {
    pub fn new(signal: Arc<Signal>) -> Self {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| os::at_exit(wait_for_delivery));
        PROCESS.store(process::id(), Ordering::Relaxed);
        running().push(signal.clone());
        Self { signal, latch: None }
    }

    /// Keeps the process alive until the rank has left.
    pub fn hold(&mut self, latch: mpsc::Sender<()>) {
        self.latch = Some(latch);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        running().retain(|signal| !Arc::ptr_eq(signal, &self.signal));
        // A latch may have been queued just before.
        drop(self.signal.take());
    }
}

extern "C" fn wait_for_delivery() {
    // A forked child has no library thread, and one that exits the process cannot serve itself.
    if PROCESS.load(Ordering::Relaxed) != process::id() || super::background::is_library_thread() {
        return;
    }
    let (latch, released) = mpsc::channel();
    for signal in running().iter() {
        signal.push(Chore::Exit(latch.clone()));
    }
    drop(latch);
    let _ = released.recv();
}
