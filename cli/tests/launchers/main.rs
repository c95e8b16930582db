//! Jobs under the real launchers, on two test hosts. `tests/slow launchers` installs and runs them.

mod debugging;
#[allow(dead_code, reason = "shared with the tests of `rankwire run`")]
#[path = "../run/harness.rs"]
mod harness;
mod kubernetes;
mod mpi;
#[path = "../run/remote_jobs.rs"]
mod remote_jobs;
#[path = "../run/reports.rs"]
mod reports;
mod slurm;
mod ssh;
mod testbed;
mod torchrun;
mod users;
