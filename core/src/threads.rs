//! A rank's own threads. The program's code never runs on the progress thread.

use std::{any::Any, cell::Cell, io, mem};

use rankwire_base::{
    error::{ErrorKind, Result, error},
    fork::Owner,
    log, os,
};
use tokio::{
    runtime::{self, Handle},
    sync::oneshot,
};

thread_local! {
    static IS_PROGRESS_THREAD: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn is_progress_thread() -> bool {
    IS_PROGRESS_THREAD.get()
}

/// Runs `work` on a new thread with a runtime of its own, which ends with it.
pub fn spawn_runtime(
    name: &str,
    work: impl Future<Output = ()> + Send + 'static,
) -> io::Result<Handle> {
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    os::spawn_thread(name, move || {
        runtime.block_on(work);
        runtime.shutdown_background();
    })?;
    Ok(handle)
}

/// Runs one rank's `work` on its progress thread.
pub fn spawn_progress_thread(work: impl Future<Output = ()> + Send + 'static) -> Result<()> {
    let work = async {
        IS_PROGRESS_THREAD.set(true);
        log::never_block_this_thread();
        os::sharpen_timers();
        work.await;
    };
    let failure =
        |cause| error(ErrorKind::Join, format!("cannot start the progress thread: {cause}"));
    spawn_runtime("rankwire", work).map(drop).map_err(failure)
}

/// A thread for the program's code that runs unpolled. It starts on first use, and ends with this.
pub struct Worker {
    name: &'static str,
    owner: Owner,
    running: parking_lot::Mutex<Option<(Handle, oneshot::Sender<()>)>>,
}

impl Worker {
    pub(crate) fn new(name: &'static str) -> Self {
        Self { name, owner: Owner::current(), running: Default::default() }
    }

    /// Where to spawn tasks.
    pub fn runtime(&self) -> io::Result<Handle> {
        let mut running = self.running.lock();
        if let Some((runtime, _)) = &*running {
            return Ok(runtime.clone());
        }
        let (alive, ended) = oneshot::channel();
        let runtime = spawn_runtime(self.name, async { _ = ended.await })?;
        Ok(running.insert((runtime, alive)).0.clone())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // That would wake the parent's runtime.
        if self.owner.in_forked_child() {
            mem::forget(self.running.get_mut().take());
        }
    }
}

/// What a panic has said.
pub fn panic_text(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("a value that is not text")
}
