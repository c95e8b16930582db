//! Tests of `rankwire run` and `rankwire status`, on the real binary.

mod bad_input;
mod blame;
mod cargo_targets;
mod clean_up;
mod environment;
mod exit_status;
mod harness;
mod input;
mod output;
mod ranks;
mod root_port;
mod stalls;
mod status;
mod terminal;
mod trace;
