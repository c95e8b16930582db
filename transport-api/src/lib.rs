//! All that a transport sees of Rankwire.
//!
//! A transport for host memory implements the traits of [`link`], and may add those of [`remote`].
//! One for a device's memory implements those of [`device`].
//!
//! This crate is not a stable interface. Programs depend on `rankwire`.

pub mod alarm;
pub mod copy;
pub mod device;
pub mod fabrics;
pub mod finding;
pub mod frame;
mod key;
pub mod link;
pub mod noise;
pub mod os;
pub mod registry;
pub mod remote;
pub mod roster;
pub mod span;
pub mod stream;

#[doc(hidden)]
pub use rankwire_base::{Level, log::queue as queue_line};
pub use rankwire_base::{clock, fork, settings, sockets};

/// A boxed future that may move between threads.
pub type BoxFuture<'a, T> = std::pin::Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// Logs at a level of `tracing`, and never blocks: `log!(WARN, "..")`.
#[macro_export]
macro_rules! log {
    ($level:ident, $($text:tt)+) => {
        $crate::queue_line($crate::Level::$level, format!($($text)+))
    };
}
