//! Tests of `rankwire run` and `rankwire status`, on the real binary.

mod bad_input;
mod blame;
mod cargo_targets;
mod clean_up;
mod environment;
mod exit_status;
mod hostfile;
mod input;
mod mpirun;
mod nesting;
mod output;
mod ranks;
mod remote;
pub mod remote_jobs;
pub mod reports;
mod respawn;
mod root_port;
mod schedulers;
mod signals;
mod stalls;
mod status;
mod terminal;
mod trace;
