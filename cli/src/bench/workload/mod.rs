//! One operation at one size: making the call, and checking what it gives.

mod moving;
mod reducing;

use std::time::Duration;

use anyhow::Result;
use futures_util::future::LocalBoxFuture;
use rankwire::Comm;

pub use self::{moving::Moving, reducing::Reducing};
use super::{
    element::{Datatype, Redop},
    operation::Operation,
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

/// A case at one size, on one rank. The lengths are in elements.
#[derive(Clone, Copy)]
pub struct Plan {
    pub case: Case,
    rank: usize,
    size: usize,
    /// Of a rank's largest buffer.
    pub count: usize,
    block: usize,
    input: usize,
    /// 0 if the call works in place.
    output: usize,
}

impl Plan {
    pub fn new(case: Case, bytes: usize, world: &Comm) -> Self {
        use Operation::*;
        let (operation, elements) = (case.operation, bytes / case.datatype.layout().1);
        let blocks = if operation.has_blocks() { world.size() } else { 1 };
        let (block, count) = (elements / blocks, elements / blocks * blocks);
        let (input, output) = match (operation.plain(), operation) {
            (Allgather | Gather, _) => (block, count),
            (ReduceScatter | Scatter, _) => (count, block),
            (Alltoall, _) | (_, AllreduceInto) => (count, count),
            _ => (count, 0),
        };
        Self { case, rank: world.rank(), size: world.size(), count, block, input, output }
    }

    fn root(&self) -> usize {
        self.case.root.unwrap_or(0)
    }
}

pub trait Workload {
    /// Makes that many calls, and returns how long they took.
    fn repeat(&mut self, calls: usize) -> LocalBoxFuture<'_, Result<Duration>>;

    /// Makes one call on known input, and returns how many elements of this rank's result are wrong.
    fn check(&mut self) -> LocalBoxFuture<'_, Result<u64>>;
}
