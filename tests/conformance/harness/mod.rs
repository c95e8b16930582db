//! Runs a test's ranks as processes: the test binary starts itself again, for that one test.

mod checks;
mod job;
mod marks;
mod processes;
mod rank;
mod seccomp;
mod transport;

pub use rankwire::{Result, prelude::*};

pub use self::{
    checks::{KIB, MIB, assert_fails, assert_pattern, assert_says, assert_waits, fill, pattern},
    job::Job,
    marks::{await_mark, mark},
    processes::{Ending, Processes},
    rank::{Executor, as_rank, assert_carried, die, join_and_sum},
    seccomp::{refuse_process_vm_readv, refuse_system_call},
    transport::Transport,
};
