//! Rankwire's engine: bootstrap, matching, flow control and channels.
//!
//! Each module uses only those that are listed before it. Locks are taken in the opposite order:
//! a communicator's or the membership's, then one peer's, then one channel's.
//!
//! This crate is not a stable interface. Programs depend on `rankwire`.

// Parts that know nothing of the rest.
pub mod activity;
mod attempt;
mod keyed;
mod loopback;
pub mod protocol;
mod queue;
pub mod route;
pub mod survey;
mod sync;
pub mod threads;
mod verified;

// What a rank has one of.
mod chores;
pub mod device_paths;
pub mod lifeline;
pub mod recorder;
mod resumable;
pub mod started;

// The state of channels, without I/O.
mod matching;

// The state of each peer, with its link.
mod peer;

// The state of each group.
mod communicator;

// Progress: frames reach that state, and failures spread.
pub mod engine;

// The calls.
pub mod channel;
pub mod group;

// Forming a job.
pub mod bootstrap;
pub mod launchers;

#[cfg(test)]
mod wake_ups;
