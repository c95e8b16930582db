//! The stand-in behaves as a driver may, and catches mistakes. Each case runs in a child process.

#![cfg(target_os = "linux")]
#![allow(clippy::undocumented_unsafe_blocks, reason = "many cases break the rules on purpose")]

mod behaviour;
mod calls;
mod child;
mod faults;
mod mistakes;
mod sharing;
