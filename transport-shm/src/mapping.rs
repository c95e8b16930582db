//! Nameless shared memory.

use std::{io, sync::atomic::AtomicU64};

use rankwire_transport_api::{copy::copy, span::Span};

use crate::os::{self, File, Region};

/// A file's pages in this process. All access is checked against its length.
pub struct Mapping {
    start: *mut u8,
    len: usize,
    writable: bool,
    _region: Region,
}

// SAFETY: the memory belongs to no thread, and is reached only through raw pointers and atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// New zeroed memory, whose size is fixed.
    pub fn create(name: &str, len: usize) -> io::Result<(Self, File)> {
        let file = os::new_file(name, len)?;
        os::reserve(&file, 0, len)?;
        Ok((Self::open_at(&file, 0, len, true)?, file))
    }

    /// New zeroed memory that no peer can map.
    pub fn private(len: usize) -> io::Result<Self> {
        Region::private(len).map(|(start, _region)| Self { start, len, writable: true, _region })
    }

    /// Maps `len` bytes from `offset` on.
    pub fn open_at(file: &File, offset: u64, len: usize, writable: bool) -> io::Result<Self> {
        let (start, _region) = Region::map(file, offset, len, writable)?;
        Ok(Self { start, len, writable, _region })
    }

    /// Huge pages make a pass over the memory faster.
    pub fn prefer_huge_pages(&self) {
        os::ask_for_huge_pages(self.start, self.len);
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// All of the memory.
    #[inline]
    pub fn span(&self) -> Span<'_> {
        // SAFETY: the range stays mapped while `self` lives.
        unsafe { Span::from_raw(self.start(), self.len) }
    }

    /// Copies `bytes` to `offset`. The protocol must give the caller that range to itself.
    #[inline(always)]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(self.writable && offset <= self.len && bytes.len() <= self.len - offset);
        // SAFETY: the range is mapped and writable, and no reference to bytes in it exists.
        unsafe { copy(bytes.as_ptr(), self.start().add(offset), bytes.len()) }
    }

    /// Hints that the line at `offset` is about to be written.
    #[inline]
    pub fn prepare_write(&self, offset: usize) {
        let _line = self.start().wrapping_add(offset);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and changes nothing that the program can see.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, preserves_flags, readonly));
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: likewise.
        unsafe {
            std::arch::asm!("prfm pstl1keep, [{}]", in(reg) _line, options(nostack, preserves_flags, readonly));
        }
    }

    /// Hints that it is about to be read.
    #[inline]
    pub fn prepare_read(&self, offset: usize) {
        let _line = self.start().wrapping_add(offset);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: as in `prepare_write`.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line.cast());
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: likewise.
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) _line, options(nostack, preserves_flags, readonly));
        }
    }

    /// The word at `offset`.
    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(self.writable && offset.is_multiple_of(8) && offset < self.len & !7);
        // SAFETY: the word is mapped, writable and aligned, since the mapping starts on a page.
        unsafe { AtomicU64::from_ptr(self.start().add(offset).cast()) }
    }
}
