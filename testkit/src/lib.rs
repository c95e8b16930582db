//! What several of Rankwire's test suites share.
//!
//! A [`Job`] runs a test's ranks as processes: the test binary starts itself again, for that one test.
#![allow(missing_docs, reason = "it is for Rankwire's own tests")]

mod abandon;
mod caller;
mod checks;
mod collective;
pub mod guest;
mod job;
mod links;
mod marks;
mod memory;
mod mounts;
mod network;
mod os;
mod processes;
mod rank;
mod transport;

pub use rankwire::{Result, prelude::*};

pub use self::{
    abandon::{Fate, SCRIBBLE, abandon, with_ever_more_polls},
    caller::{Member, call, greeting},
    checks::{
        KIB, MIB, assert_fails, assert_pattern, assert_pattern_plus, assert_says, assert_waits,
        fill, is_all, pattern,
    },
    collective::{Collective, forced},
    job::{Job, round},
    links::wrapped,
    marks::{await_mark, mark, mark_with, meet, read_mark},
    memory::Resident,
    mounts::with_mounted,
    network::{Network, bytes_on_the_wire},
    os::*,
    processes::{Ending, Processes, reserve_port, slowdown},
    rank::{Executor, as_rank, assert_carried, join_and_sum, link_ring, transport_under_test},
    transport::{Transport, strict_layer},
};

/// What [`wrapped`] starts from.
pub fn over(transport: &str) -> rankwire::Builder {
    rankwire::builder().transports(transport)
}
