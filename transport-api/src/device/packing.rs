//! Copying scattered elements of an array on a device to one packed buffer, and back.

use std::{io, ops::Range};

use super::DeviceBuffer;

/// Which elements of an array lie where in a packed buffer.
pub struct PackedLayout {
    /// In bytes.
    pub element_size: usize,
    /// The array's length in elements. Every index is below it.
    pub array_len: usize,
    /// The indices that elements are packed from.
    pub packed: Vec<u64>,
    /// Those that they are unpacked to.
    pub unpacked: Vec<u64>,
    /// The buffer's length in elements.
    pub len: usize,
}

/// A packed buffer on a device. Its copies are enqueued on the array's own stream, and run in the
/// order of their calls. Dropping it waits for them.
pub trait Packer: Send + Sync {
    /// Whether `array` is on its device.
    fn suits(&self, array: &dyn DeviceBuffer) -> bool;

    /// Enqueues the copy from `array` of that run of the packed indices, to the buffer from `at` on.
    fn pack(&mut self, array: &dyn DeviceBuffer, run: Range<usize>, at: usize) -> io::Result<()>;

    /// Likewise for the unpacked indices, to `array`, which the caller borrows to write.
    fn unpack(&mut self, array: &dyn DeviceBuffer, run: Range<usize>, at: usize) -> io::Result<()>;

    /// These elements of the buffer, once the copies so far are done. The result keeps the memory.
    fn part(&self, elements: Range<usize>) -> Box<dyn DeviceBuffer>;
}
