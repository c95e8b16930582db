//! Tests of `rankwire run`, on the real binary.

mod bad_input;
mod blame;
mod cargo_targets;
mod clean_up;
mod environment;
mod exit_status;
mod harness;
mod input;
mod output;
mod root_port;
mod terminal;
