//! Diagnostics go to the program's `tracing` subscriber, or to stderr if it has none.
//!
//! A subscriber is the program's code, and stderr may be a pipe that nobody reads. So the progress
//! thread and the transports only queue their lines, and a thread of its own writes them.

use std::{
    cell::Cell,
    io,
    panic::{self, AssertUnwindSafe},
    sync::{OnceLock, mpsc},
    time::Duration,
};

use parking_lot::RwLock;
use tracing::{Dispatch, Level, dispatcher, subscriber::NoSubscriber};
use tracing_subscriber::{filter::Targets, layer::SubscriberExt};

use crate::{fork::Owner, os, text::printable};

/// Further lines are dropped while the writer is stuck.
const MOST_QUEUED: usize = 4096;
/// How long a process that ends waits for its queued lines.
const TIME_TO_FLUSH: Duration = Duration::from_secs(2);

type Job = Box<dyn FnOnce() + Send>;

// Never the global default: the program may want to install its own subscriber later.
static TO_STDERR: RwLock<Option<Dispatch>> = RwLock::new(None);
static WRITER: OnceLock<(Owner, mpsc::SyncSender<Job>)> = OnceLock::new();

thread_local! {
    static MUST_NOT_BLOCK: Cell<bool> = const { Cell::new(false) };
}

/// Chooses what goes to stderr. The default is warnings and errors.
pub fn set_filter(filter: Option<Targets>) {
    let filter = filter.unwrap_or_else(|| Targets::new().with_default(Level::WARN));
    let lines = tracing_subscriber::fmt::layer()
        .without_time()
        .with_ansi(false)
        .log_internal_errors(false)
        .with_writer(io::stderr);
    *TO_STDERR.write() = Some(tracing_subscriber::registry().with(filter).with(lines).into());
}

/// Has every later line of this thread queued.
pub fn never_block_this_thread() {
    MUST_NOT_BLOCK.set(true);
}

/// Whether anything may listen for debug lines. It takes one load.
#[inline]
pub fn may_want_debug() -> bool {
    Level::DEBUG <= tracing::level_filters::LevelFilter::current()
}

/// Writes a line now, unless this thread must not block. [`log!`](crate::log!) calls it.
pub fn emit(level: Level, text: String) {
    if MUST_NOT_BLOCK.get() { queue(level, text) } else { write(&subscriber(), level, &text) }
}

/// Has a line written by another thread.
pub fn queue(level: Level, text: String) {
    if level > tracing::level_filters::LevelFilter::current() {
        return;
    }
    let (_, writer) = WRITER.get_or_init(|| {
        let (writer, jobs) = mpsc::sync_channel::<Job>(MOST_QUEUED);
        // Without a thread, the queue is closed and the lines are dropped.
        let _ = os::spawn_thread("rankwire log", move || jobs.into_iter().for_each(|job| job()));
        (Owner::current(), writer)
    });
    let subscriber = subscriber();
    let _ = writer.try_send(Box::new(move || write(&subscriber, level, &text)));
}

/// Calls `then` once the lines that are queued now have been written, or cannot be.
pub fn after_queued(then: impl FnOnce() + Send + 'static) {
    match WRITER.get().filter(|(owner, _)| !owner.in_forked_child()) {
        Some((_, writer)) => drop(writer.try_send(Box::new(then))),
        None => then(),
    }
}

/// Gives the queued lines a moment to be written.
pub fn flush() {
    let (written, is_written) = mpsc::channel::<()>();
    after_queued(move || drop(written));
    let _ = is_written.recv_timeout(TIME_TO_FLUSH);
}

fn subscriber() -> Dispatch {
    let own = dispatcher::get_default(Dispatch::clone);
    TO_STDERR.read().clone().filter(|_| own.is::<NoSubscriber>()).unwrap_or(own)
}

fn write(subscriber: &Dispatch, level: Level, text: &str) {
    let text = printable(text);
    let event = || match level {
        Level::ERROR => tracing::error!(target: "rankwire", "{text}"),
        Level::WARN => tracing::warn!(target: "rankwire", "{text}"),
        Level::INFO => tracing::info!(target: "rankwire", "{text}"),
        _ => tracing::debug!(target: "rankwire", "{text}"),
    };
    // The panic hook has shown a subscriber's panic, and the call that logs goes on.
    let _ = panic::catch_unwind(AssertUnwindSafe(|| dispatcher::with_default(subscriber, event)));
}

/// Logs at a level of `tracing`: `log!(WARN, "..")`.
#[macro_export]
macro_rules! log {
    ($level:ident, $($text:tt)+) => {
        $crate::log::emit($crate::Level::$level, format!($($text)+))
    };
}
