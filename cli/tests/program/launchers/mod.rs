//! Jobs under the real launchers, on two test hosts. `tests/slow launchers` installs and runs them.

mod debugging;
mod kubernetes;
mod mpi;
mod slurm;
mod ssh;
mod testbed;
mod torchrun;
mod users;
