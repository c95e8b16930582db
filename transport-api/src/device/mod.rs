//! What a device transport implements: copies, reductions and events on a device's memory.
//!
//! Invariants:
//! - Work on a borrowed buffer is enqueued inside a poll of the future that borrows it, and is
//!   [submitted](Workspace::submit) before that poll ends.
//! - Peers only read this rank's bounce buffers, and their reads count only once confirmed. They never
//!   map the program's memory, which it may free at any time.

mod checked;

mod fabric;
mod packing;
mod region;
mod resident;

use std::{any::Any, io, ops::Range};

use crate::{BoxFuture, key::RemoteKey};

pub use checked::Transfers;

pub use fabric::{DeviceBlock, NicBuffer, devices_in_use, note_device_in_use};
pub use packing::{PackedLayout, Packer};
pub use region::{DeviceRange, Region, RegionMut};
pub use resident::{MOST_RANKS_SCHEDULED, Part, Resident, Schedule};

/// Who keeps a buffer's memory allocated during a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tenure {
    /// The program, which may forget the call's future and go on using the buffer's stream.
    Borrowed,
    /// The call itself.
    Owned,
    /// The order of its stream, which is made to wait for a [`Resident`] kernel before the call returns.
    Enqueued,
}

/// A program's buffer on a device, as it was when the call was made.
pub trait DeviceBuffer: Any + Send + Sync {
    /// Where it lies.
    fn range(&self) -> DeviceRange;

    /// A workspace on its device that has [adopted](Workspace::adopt) it.
    fn lease(&self) -> BoxFuture<'_, io::Result<Box<dyn Workspace>>>;

    /// A packer on its device. This may block.
    fn packer(&self, layout: &PackedLayout) -> io::Result<Box<dyn Packer>>;
}

/// A queue of device work. The streams of a workspace run side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceStream {
    /// From the program's buffer.
    Out,
    /// Reductions.
    Work,
    /// To the program's buffer.
    In,
}

/// One reduction of `count` elements, from left to right.
#[derive(Clone, Copy, Debug)]
pub struct Fold<'a> {
    /// Gets the result. It may be one of the sources.
    pub out: DeviceRange,
    /// One to [`Workspace::most_sources`].
    pub sources: &'a [DeviceRange],
    /// The number of elements.
    pub count: usize,
    /// If not 0, the first source holds the partial results of so many ranks.
    pub resumes: usize,
    /// Whether `out` gets elements, and not partial results.
    pub finishes: bool,
}

/// The streams and memory that one call works with. No method blocks its thread.
///
/// Dropping it waits for the work that was enqueued, and keeps the memory for a later call.
pub trait Workspace: Send + Sync {
    /// Waits for the work that was queued on the buffer's stream before the call, and orders that
    /// stream's later work after this workspace's.
    fn adopt<'a>(&'a mut self, buffer: &'a dyn DeviceBuffer) -> BoxFuture<'a, io::Result<()>>;

    /// Takes device memory that peers can read: `wanted` bytes, or `least` if much is in use.
    fn reserve_bounce_buffer(
        &mut self,
        wanted: usize,
        least: usize,
    ) -> BoxFuture<'_, io::Result<(DeviceRange, RemoteKey)>>;

    /// One of its bounce buffers, for a NIC. An error says why this device cannot be reached so.
    fn for_nic(&mut self, bounce: DeviceRange) -> BoxFuture<'_, io::Result<NicBuffer>>;

    /// Makes what a NIC has written visible to later work.
    fn flush(&mut self) -> BoxFuture<'_, io::Result<()>>;

    /// Takes pinned host memory.
    fn reserve_staging(&mut self, len: usize) -> BoxFuture<'_, io::Result<()>>;

    /// Part of that memory. No unfinished work may use the part.
    fn staging(&mut self, range: Range<usize>) -> &mut [u8];

    /// Maps a peer's memory for as long as this workspace lives, and names the path to it.
    fn open(&mut self, key: RemoteKey) -> BoxFuture<'_, io::Result<(DeviceRange, &'static str)>>;

    /// Chooses the kernel of later folds, by the names of a built-in operator and a number type.
    fn choose_kernel(
        &mut self,
        operator: &'static str,
        element: &'static str,
    ) -> BoxFuture<'_, io::Result<()>>;

    /// Enqueues a copy between ranges of one length.
    fn copy(&mut self, stream: DeviceStream, to: DeviceRange, from: DeviceRange) -> io::Result<()>;

    /// Enqueues a copy to the staging memory, from offset `at` on.
    fn download(&mut self, stream: DeviceStream, at: usize, from: DeviceRange) -> io::Result<()>;

    /// Enqueues a copy from the staging memory, from offset `at` on.
    fn upload(&mut self, stream: DeviceStream, to: DeviceRange, at: usize) -> io::Result<()>;

    /// The most sources of one [`Fold`].
    fn most_sources(&self) -> usize;

    /// Enqueues a reduction on [`DeviceStream::Work`].
    fn fold(&mut self, fold: Fold<'_>) -> io::Result<()>;

    /// Whether a reduction that has finished has overflowed.
    fn has_overflowed(&self) -> bool;

    /// Makes the adopted buffers' streams wait for what was enqueued.
    fn submit(&mut self) -> io::Result<()>;

    /// Submits, and waits until all that was enqueued is done.
    fn finish(&mut self) -> BoxFuture<'_, io::Result<()>>;

    /// Finishes, and then copies to the host, without touching the staging memory.
    fn read<'a>(&'a mut self, to: &'a mut [u8], from: DeviceRange)
    -> BoxFuture<'a, io::Result<()>>;

    /// Finishes, and then copies from the host likewise.
    fn write<'a>(&'a mut self, to: DeviceRange, from: &'a [u8]) -> BoxFuture<'a, io::Result<()>>;
}
