//! Calls that are enqueued on the program's own stream.
//!
//! A *resident* kernel holds the stream for as long as the call lasts. It either runs a [`Schedule`] with the
//! peers' kernels, or does the copies and reductions of the call's workspaces. So no other work on the device,
//! and no call into its driver, is needed to release the stream.

use std::io;

use super::DeviceRange;
use crate::{BoxFuture, key::RemoteKey};

/// The most ranks that run a [`Schedule`].
pub const MOST_RANKS_SCHEDULED: usize = 32;

/// One rank's share of a collective. Each rank offers its input blocks, and then takes one from some ranks.
#[derive(Clone, Debug, Default)]
pub struct Schedule {
    /// This rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// How many blocks this rank offers.
    pub inputs: usize,
    /// The most that any rank does.
    pub most_inputs: usize,
    /// The ranks that it takes from. Their blocks are reduced, or else laid end to end.
    pub sources: std::ops::Range<usize>,
    /// Which of their blocks it takes.
    pub index: usize,
    /// Whether every rank gets the same reduction, so that each may do a share of it.
    pub is_shared_out: bool,
    /// The reduction of no ranks, repeated.
    pub identity: [u8; 16],
    /// For tests, the most bytes of a block that move in one step.
    pub chunk: Option<usize>,
    /// It is carried out for each of these.
    pub parts: Vec<Part>,
}

/// The buffers of a [`Schedule`].
#[derive(Clone, Copy, Debug)]
pub struct Part {
    /// Empty if the rank offers nothing.
    pub input: DeviceRange,
    /// Empty if it gets nothing.
    pub output: DeviceRange,
    /// The length of one block.
    pub len: usize,
}

/// A call's resident kernel, once every earlier call of its group has ended. Dropping it releases the stream.
pub trait Resident: Send + Sync {
    /// The memory from which this rank's kernels offer their blocks, and the key to it.
    fn ring(&self) -> (DeviceRange, RemoteKey);

    /// Whether the group's rings are mapped. Kernels then run their schedules without waiting for the host.
    fn is_mapped(&self) -> bool;

    /// Keeps every rank's ring, each of which a workspace has open. Call it once all ranks can.
    fn map(&self, rings: &[DeviceRange]);

    /// Has the schedule run, and ends once it has, with whether a result overflowed.
    ///
    /// While it waits, it is woken every millisecond at least.
    fn run(&self) -> BoxFuture<'_, io::Result<bool>>;
}
