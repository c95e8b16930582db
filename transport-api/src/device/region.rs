//! Bytes on the host or on a device.

use std::ops::Range;

use super::DeviceBuffer;

/// Addresses on a device. The host never dereferences them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceRange {
    address: u64,
    len: usize,
}

impl DeviceRange {
    /// No bytes.
    pub const EMPTY: Self = Self { address: 0, len: 0 };

    /// `len` bytes at `address`.
    ///
    /// # Safety
    /// They stay allocated for as long as the buffer or workspace that hands the range out.
    pub unsafe fn new(address: u64, len: usize) -> Self {
        Self { address, len }
    }

    /// The first byte's address.
    pub fn address(self) -> u64 {
        self.address
    }

    /// The length in bytes.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The bytes at these offsets, which must be in range.
    pub fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { address: self.address + range.start as u64, len: range.len() }
    }
}

/// A buffer that a call reads.
#[derive(Clone, Copy)]
pub enum Region<'a> {
    /// In host memory.
    Host(&'a [u8]),
    /// In a device's.
    Device(&'a dyn DeviceBuffer),
}

/// A buffer that a call may write.
pub enum RegionMut<'a> {
    /// In host memory.
    Host(&'a mut [u8]),
    /// In a device's.
    Device(&'a dyn DeviceBuffer),
}

impl<'a> Region<'a> {
    /// The length in bytes.
    pub fn size(self) -> usize {
        match self {
            Self::Host(bytes) => bytes.len(),
            Self::Device(buffer) => buffer.range().len(),
        }
    }

    /// The buffer, if it is on a device.
    pub fn device(self) -> Option<&'a dyn DeviceBuffer> {
        match self {
            Self::Host(_) => None,
            Self::Device(buffer) => Some(buffer),
        }
    }
}

impl RegionMut<'_> {
    /// The same bytes, to read.
    pub fn as_region(&self) -> Region<'_> {
        match self {
            Self::Host(bytes) => Region::Host(bytes),
            Self::Device(buffer) => Region::Device(*buffer),
        }
    }
}
