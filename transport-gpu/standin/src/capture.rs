//! Stream capture, as far as it forbids other calls. No graph is ever made.

use std::{
    cell::Cell,
    sync::{Mutex, MutexGuard},
    thread::{self, ThreadId},
};

use crate::{
    driver::Handle,
    status::{Error, Result},
};

pub(crate) const GLOBAL: u32 = 0;
pub(crate) const RELAXED: u32 = 2;

/// The calls that CUDA takes to be "potentially unsafe": they wait, query, allocate or free. The
/// documentation gives no list, so this one errs towards too many.
const UNSAFE_CALLS: [&str; 8] = [
    "Query",
    "Synchronize",
    "MemAlloc",
    "MemFree",
    "MemHostAlloc",
    "IpcOpen",
    "IpcClose",
    "ModuleLoad",
];

pub(crate) struct Capture {
    pub stream: Handle,
    pub mode: u32,
    pub thread: ThreadId,
    pub is_spoilt: bool,
}

thread_local! {
    pub(crate) static MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

pub(crate) fn captures() -> MutexGuard<'static, Vec<Capture>> {
    static CAPTURES: Mutex<Vec<Capture>> = Mutex::new(Vec::new());
    CAPTURES.lock().expect("a panic aborts")
}

/// Refuses a call that a capture forbids to this thread, and spoils that capture.
pub(crate) fn admit(call: &str) -> Result {
    let mut outcome = Ok(());
    for capture in captures().iter_mut().filter(|it| it.mode != RELAXED && MODE.get() != RELAXED) {
        let is_bound = capture.thread == thread::current().id()
            || capture.mode == GLOBAL && MODE.get() == GLOBAL;
        if is_bound && UNSAFE_CALLS.iter().any(|name| call.contains(name)) {
            (capture.is_spoilt, outcome) = (true, Err(Error::STREAM_CAPTURE_UNSUPPORTED));
        }
    }
    outcome
}
