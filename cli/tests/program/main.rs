//! Tests of the `rankwire` program, on the real binary.
//!
//! Those in `anywhere` run on every system. The others need a shell and `/proc`.

mod anywhere;
#[cfg(target_os = "linux")]
mod basics;
#[cfg(target_os = "linux")]
mod bench;
#[cfg(target_os = "linux")]
mod doctor;
#[cfg(target_os = "linux")]
mod harness;
#[cfg(target_os = "linux")]
mod launchers;
#[cfg(target_os = "linux")]
mod run;
