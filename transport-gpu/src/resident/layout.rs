//! What the host and the resident kernel share. `kernels/resident.cu` has the same numbers and structures.
//!
//! Each call has a *ticket*, counted from 1. A *stamp* is a ticket and a step: the number of a command, [`RUN`]
//! or [`END`]. Stamps only grow.

use std::sync::atomic::AtomicU64;

use rankwire_transport_api::device::MOST_RANKS_SCHEDULED as MOST_RANKS;

/// Blocks of a kernel. Their number follows from the call alone, since peers' devices may differ.
pub const MOST_BLOCKS: usize = 32;
/// So many of them follow commands. They wait for each other, so even a small device must hold them all at once.
pub const MOST_SERVERS: usize = 8;
pub const MOST_PARTS: usize = 32;
pub const COMMANDS: usize = 64;
/// What one block offers its peers in one step.
pub const SLOT: usize = 248 << 10;
/// A ring starts with the peers' addresses, and each block's count of steps and its sources.
pub const RING_HEADER: usize = 8 * (MOST_RANKS + MOST_BLOCKS * (16 + MOST_RANKS));
pub const RING: usize = RING_HEADER + MOST_BLOCKS * 2 * SLOT;

const TICKET_SHIFT: u32 = 24;
/// From the host: the kernel is to end, whatever it waits for. From a block: it has.
pub const END: u64 = (1 << TICKET_SHIFT) - 1;
/// The kernel is to run its schedule.
pub const RUN: u64 = END - 1;

pub fn stamp(ticket: u64, step: u64) -> u64 {
    ticket << TICKET_SHIFT | step
}

/// By their codes. The first is a copy.
pub const OPERATORS: [&str; 11] = [
    "",
    "Sum",
    "Prod",
    "Min",
    "Max",
    "Avg",
    "BitAnd",
    "BitOr",
    "BitXor",
    "WrappingSum",
    "WrappingProd",
];

/// A copy from its one source, or a reduction with the kernel's operator.
#[repr(C)]
pub struct Command {
    pub out: AtomicU64,
    pub len: AtomicU64,
    pub folds: AtomicU64,
    pub count: AtomicU64,
    pub sources: [AtomicU64; MOST_RANKS],
}

/// In pinned memory.
#[repr(C)]
pub struct Control {
    /// The host's latest stamp.
    pub posted: AtomicU64,
    gap: [u64; 15],
    /// Each block's. Step 0 says that it has begun.
    pub progress: [AtomicU64; MOST_BLOCKS],
    /// Each rank's ring, which a kernel reads at [`RUN`].
    pub rings: [AtomicU64; MOST_RANKS],
    pub commands: [Command; COMMANDS],
    /// The latest ticket with each remainder whose reduction has overflowed.
    pub overflows: [AtomicU64; 4096],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Part {
    pub input: u64,
    pub output: u64,
    pub len: u64,
    /// The block that takes its first chunk. The others follow in turn.
    pub first_block: u64,
}

/// The kernel's parameter.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Launch {
    pub control: u64,
    pub ring: u64,
    pub ticket: u64,
    pub chunk: u64,
    /// What each rank reduces of a chunk for all the others. With 0, each reduces the whole chunk.
    pub share: u64,
    pub identity: [u8; 16],
    /// Whether it runs its schedule at once.
    pub is_mapped: u32,
    /// A call with many parts takes several launches.
    pub is_last: u32,
    pub operator: u32,
    pub rank: u32,
    pub size: u32,
    pub inputs: u32,
    pub first: u32,
    pub count: u32,
    pub index: u32,
    pub part_count: u32,
    pub parts: [Part; MOST_PARTS],
}
