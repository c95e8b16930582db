//! Tests of `rankwire doctor`, on the real binary. `tests/slow doctor` runs those with test hosts.

mod alone;
mod hosts;
mod jobs;
mod rdma;
mod reading;
pub mod terminal;
mod testbed;
