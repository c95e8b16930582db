//! Tests of `rankwire doctor`, on the real binary. `tests/slow doctor` runs those with test hosts.

mod alone;
#[allow(dead_code, reason = "shared with the tests of `rankwire run`")]
#[path = "../run/harness.rs"]
mod harness;
mod hosts;
mod jobs;
#[cfg(any(feature = "rdma", feature = "rdma-linked"))]
mod rdma;
mod reading;
#[allow(dead_code, reason = "shared with the conformance suite")]
#[path = "../../../tests/conformance/harness/seccomp.rs"]
mod seccomp;
mod terminal;
mod testbed;
