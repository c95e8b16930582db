//! Rankwire's engine: joining, matching, flow control and channels.
//!
//! This crate is not a stable interface. Programs depend on `rankwire`.

pub mod alarm;
mod block_on;
pub mod channel;

pub mod copy;
pub mod device;
pub mod engine;
pub mod error;
pub mod exposure;
pub mod finding;
pub mod fork;
pub mod frame;
pub mod group;
pub mod join;
mod keyed;
pub mod launcher;
pub mod link;
pub mod log;
mod loopback;
pub mod noise;
pub mod os;
pub mod recorder;
pub mod registry;
pub mod roster;
pub mod scheduler;
pub mod settings;
mod span;
pub mod stream;
pub mod text;
pub mod verified;

pub use block_on::block_on;
pub use rankwire_codec as codec;
pub use span::Span;
#[doc(hidden)]
pub use tracing;
