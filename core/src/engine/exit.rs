//! Holds the process's exit back until completed sends have arrived.
//!
//! Dropping a `Comm` must not block an async task, and `main` may return right after it.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};

use rankwire_base::{fork::Owner, os};

use crate::chores::{Chore, Chores};

// The standard mutex, since thread-local storage may be gone in an exit handler.
static RUNNING: Mutex<Running> = Mutex::new(Vec::new());
/// A forked child must not wait for a lock that no thread of its own holds.
static FIRST_OWNER: OnceLock<Owner> = OnceLock::new();

fn running() -> MutexGuard<'static, Running> {
    RUNNING.lock().unwrap_or_else(PoisonError::into_inner)
}

type Running = Vec<(Owner, Arc<Chores>)>;

/// The list, unless a fork has left it locked.
fn running_if_sound() -> Option<MutexGuard<'static, Running>> {
    if FIRST_OWNER.get()?.in_forked_child() { RUNNING.try_lock().ok() } else { Some(running()) }
}

/// Whether this process was forked from one that was a rank at the time.
pub fn is_child_of_rank() -> bool {
    FIRST_OWNER.get().is_some_and(|owner| owner.in_forked_child())
        && running_if_sound()
            .is_none_or(|ranks| ranks.iter().any(|(owner, _)| owner.in_forked_child()))
}

/// Marks one rank's progress thread as running.
pub(super) struct Registration {
    chores: Arc<Chores>,
    latch: Option<mpsc::Sender<()>>,
}

impl Registration {
    pub fn new(chores: Arc<Chores>) -> Self {
        FIRST_OWNER.get_or_init(|| {
            os::at_exit(wait_for_delivery);
            Owner::current()
        });
        running().push((Owner::current(), chores.clone()));
        Self { chores, latch: None }
    }

    /// Keeps the process alive until the rank has left.
    pub fn hold(&mut self, latch: mpsc::Sender<()>) {
        self.latch = Some(latch);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        running().retain(|(_, chores)| !Arc::ptr_eq(chores, &self.chores));
        // A latch may have been queued just before.
        self.chores.close();
    }
}

extern "C" fn wait_for_delivery() {
    // A progress thread that exits the process cannot serve itself.
    if !os::threads_still_run() || crate::threads::is_progress_thread() {
        return;
    }
    let (latch, released) = mpsc::channel();
    for (_, chores) in running_if_sound()
        .iter()
        .flat_map(|ranks| ranks.iter())
        .filter(|(owner, _)| !owner.in_forked_child())
    {
        chores.push(Chore::Exit(latch.clone()));
    }
    drop(latch);
    let _ = released.recv();
    rankwire_base::log::flush();
}
