//! One operation at one size: making the call, and checking what it gives.

mod moving;
mod reducing;

use std::time::Duration;

use anyhow::Result;
use futures_util::future::LocalBoxFuture;

pub use self::{moving::Moving, reducing::Reducing};
use super::{
    element::{Datatype, Redop},
    operation::{Operation, Pattern},
};

/// What is timed, apart from its size.
#[derive(Clone, Copy, PartialEq)]
pub struct Case {
    pub operation: Operation,
    pub datatype: Datatype,
    /// If the operation reduces.
    pub redop: Option<Redop>,
    /// If the operation has one.
    pub root: Option<usize>,
}

/// How many elements the buffers have.
#[derive(Clone, Copy)]
pub struct Shape {
    /// In a rank's largest buffer.
    pub count: usize,
    block: usize,
    input: usize,
    /// 0 if the call works in place.
    output: usize,
}

impl Shape {
    pub fn of(case: Case, bytes: usize, ranks: usize) -> Self {
        use Pattern::*;
        let (pattern, elements) = (case.operation.pattern(), bytes / case.datatype.layout().1);
        let blocks = if pattern.has_blocks() { ranks } else { 1 };
        let (block, count) = (elements / blocks, elements / blocks * blocks);
        let (input, output) = match pattern {
            Allgather | Gather => (block, count),
            ReduceScatter | Scatter => (count, block),
            _ if pattern == Alltoall || case.operation == Operation::AllreduceInto => {
                (count, count)
            }
            _ => (count, 0),
        };
        Self { count, block, input, output }
    }
}

pub trait Workload {
    /// Makes that many calls, and returns how long they took.
    fn repeat(&mut self, calls: usize) -> LocalBoxFuture<'_, Result<Duration>>;

    /// Makes one call on known input, and returns how many elements of this rank's result are wrong.
    fn check(&mut self) -> LocalBoxFuture<'_, Result<u64>>;
}
