//! Tests of the `rankwire` program, on the real binary.

mod basics;
mod bench;
mod doctor;
mod harness;
mod launchers;
mod run;
