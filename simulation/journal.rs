//! What happened in a run, in order.

use std::time::Duration;

use rankwire::{Error, ErrorKind};

use crate::scenario::Cut;

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub at: Duration,
    pub rank: usize,
    pub event: Event,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Crashed,
    Cut(Cut),
    Reset,
    Stopped {
        is_whole_job: bool,
        lasts: Duration,
    },
    /// It computes for longer than the deadline.
    Hangs,
    /// It has been let in as a newcomer.
    Joined,
    /// It closes its group before the program's end.
    Leaves,
    /// An attempt at a step gave an error.
    Failed(Failure),
    /// An attempt gave `Ok` and the wrong values.
    WrongResult,
    /// It votes against the attempt of this number, in `agree` or by calling `shrink`.
    Objects(usize),
    /// It calls `revoke` or `shrink`.
    Revokes,
    Decided(Decision),
    /// `agree` or `shrink` gave an error.
    Excluded(Failure),
    /// It has done every step, last with these world ranks.
    Finished(Vec<usize>),
}

/// What the members of a group must all learn alike.
#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Agreed { attempt: usize, ok: bool },
    Shrunk { attempt: usize, members: Vec<usize> },
    Grown { attempt: usize, members: Vec<usize> },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub kind: ErrorKind,
    pub culprit: Option<usize>,
    pub message: String,
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        Self { kind: error.kind(), culprit: error.world_rank(), message: error.to_string() }
    }
}
