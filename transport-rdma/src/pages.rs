//! Memory that devices reach.

use std::io;

use memmap2::MmapRaw;
use rankwire_transport_api::{copy::copy, span::Span};

use crate::os;

/// Zeroed pages that are never turned into a slice, since a device may write them.
pub struct Pages(MmapRaw);

impl Pages {
    pub fn new(len: usize) -> io::Result<Self> {
        os::map_pages(len).map(Self)
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.0.len() && len <= self.0.len() - offset);
        self.0.as_mut_ptr().wrapping_add(offset)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The address of `len` bytes at `offset`.
    #[inline]
    pub fn address(&self, offset: usize, len: usize) -> u64 {
        self.at(offset, len).expose_provenance() as u64
    }

    #[inline]
    pub fn span(&self, offset: usize, len: usize) -> Span<'_> {
        // SAFETY: the range stays mapped while `self` lives, and no reference to it is ever made.
        unsafe { Span::from_raw(self.at(offset, len), len) }
    }

    /// A copy of the value at `offset`.
    #[inline]
    pub fn read<T: bytemuck::Pod>(&self, offset: usize) -> T {
        let mut value = T::zeroed();
        self.span(offset, size_of::<T>()).copy_to(bytemuck::bytes_of_mut(&mut value));
        value
    }

    /// Copies `bytes` to `offset`. The protocol must give the caller that range to itself.
    #[inline]
    pub fn write<'a>(&self, offset: usize, bytes: impl Into<Span<'a>>) {
        let bytes = bytes.into();
        // SAFETY: the range is mapped and writable, and no reference to it exists. A span is readable.
        unsafe { copy(bytes.as_ptr(), self.at(offset, bytes.len()), bytes.len()) }
    }
}
