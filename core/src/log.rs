//! Diagnostics go to the program's `tracing` subscriber, or to stderr if it has none.

use std::io;

use parking_lot::RwLock;
use tracing::{Dispatch, Level, dispatcher, subscriber::NoSubscriber};
use tracing_subscriber::{filter::Targets, layer::SubscriberExt};

// Never the global default: the program may want to install its own subscriber later.
static TO_STDERR: RwLock<Option<Dispatch>> = RwLock::new(None);

pub(crate) fn set_filter(filter: Option<Targets>) {
    let filter = filter.unwrap_or_else(|| Targets::new().with_default(Level::WARN));
    let lines = tracing_subscriber::fmt::layer()
        .without_time()
        .with_ansi(false)
        .log_internal_errors(false)
        .with_writer(io::stderr);
    *TO_STDERR.write() = Some(tracing_subscriber::registry().with(filter).with(lines).into());
}

#[doc(hidden)]
pub fn emit(event: impl FnOnce()) {
    let unheard = dispatcher::get_default(|current| current.is::<NoSubscriber>());
    match TO_STDERR.read().clone() {
        Some(to_stderr) if unheard => dispatcher::with_default(&to_stderr, event),
        _ => event(),
    }
}

/// Logs like the `tracing` macro of that level: `log!(warn, "..")`.
#[macro_export]
macro_rules! log {
    ($level:ident, $($event:tt)+) => {
        $crate::log::emit(|| $crate::tracing::$level!(target: "rankwire", "{}", $crate::text::printable(&format!($($event)+))))
    };
}
