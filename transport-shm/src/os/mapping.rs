//! Nameless shared memory.

use std::{
    ffi::c_void,
    io,
    os::fd::{AsFd, OwnedFd},
    ptr,
    sync::atomic::AtomicU64,
};

use rankwire_transport_api::{copy::copy, span::Span};
use rustix::{
    fs::{self, FallocateFlags, MemfdFlags, SealFlags},
    mm::{self, MapFlags, MremapFlags, ProtFlags},
    process::{self, Resource},
};

pub const HUGE_PAGE: usize = 2 << 20;

/// An empty file that can never shrink, so that no access to a mapping of it can fault.
pub fn growing_file(name: &str) -> io::Result<OwnedFd> {
    let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}

/// `ulimit -f` holds for nameless files too.
pub fn longest_file() -> u64 {
    process::getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// Reserves the pages of a range of `file`.
pub fn reserve(file: impl AsFd, offset: u64, len: usize) -> io::Result<()> {
    // The kernel would answer with SIGXFSZ.
    if offset + len as u64 > longest_file() {
        let message = format!("it needs a nameless file of {} KiB: raise ulimit -f", len >> 10);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
    }
    let reserve = || fs::fallocate(&file, FallocateFlags::empty(), offset, len as u64);
    Ok(rustix::io::retry_on_intr(reserve)?)
}

/// A file's pages in this process. All access is checked against its length.
pub struct Mapping {
    start: *mut u8,
    len: usize,
    writable: bool,
    /// The addresses to give back.
    reserved: (*mut c_void, usize),
}

// SAFETY: the memory belongs to no thread, and is reached only through raw pointers and atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// New zeroed memory. Its pages are reserved and its size is sealed, so no access can fault.
    pub fn create(name: &str, len: usize) -> io::Result<(Self, OwnedFd)> {
        let file = growing_file(name)?;
        reserve(&file, 0, len)?;
        Ok((Self::open(&file, len, true)?, file))
    }

    /// New zeroed memory that no peer can map.
    pub fn private(len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE)? };
        Ok(Self { start: start.cast(), len, writable: true, reserved: (start, len) })
    }

    /// Maps the first `len` bytes of a file that a peer created.
    pub fn open(file: impl AsFd, len: usize, writable: bool) -> io::Result<Self> {
        Self::open_at(file, 0, len, writable)
    }

    /// Maps `len` bytes from `offset` on.
    pub fn open_at(file: impl AsFd, offset: u64, len: usize, writable: bool) -> io::Result<Self> {
        let sealed = fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        if !sealed || (fs::fstat(&file)?.st_size as u64) < offset.saturating_add(len as u64) {
            return Err(io::Error::other("a shared segment is too short, or could shrink"));
        }
        let access = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        if len < HUGE_PAGE {
            // SAFETY: the kernel picks an unused address, and the file covers the range for good.
            let start =
                unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, offset)? };
            return Ok(Self { start: start.cast(), len, writable, reserved: (start, len) });
        }
        // A huge page needs an aligned address, so the file goes inside a larger reservation.
        let (room, unused) = (len + HUGE_PAGE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel picks an unused address.
        let base =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), room, ProtFlags::empty(), unused)? };
        let start = base.map_addr(|address| address.next_multiple_of(HUGE_PAGE));
        let mapping = Self { start: start.cast(), len, writable, reserved: (base, room) };
        // SAFETY: the range lies in the reservation, which nothing else uses. The file covers it for good.
        unsafe { mm::mmap(start, len, access, MapFlags::SHARED | MapFlags::FIXED, file, offset)? };
        Ok(mapping)
    }

    /// Asks for huge pages, which make a pass over the memory faster. Linux 6.1 and later may grant them.
    pub fn prefer_huge_pages(&self) {
        const MADV_COLLAPSE: i32 = 25;
        // SAFETY: the range is mapped, and the advice changes none of its contents.
        unsafe {
            libc::madvise(self.start.cast(), self.len / HUGE_PAGE * HUGE_PAGE, MADV_COLLAPSE)
        };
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
    }

    /// The word at `offset`.
    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(self.writable && offset.is_multiple_of(8) && offset < self.len & !7);
        // SAFETY: the word is mapped, writable and aligned, since the mapping starts on a page.
        unsafe { AtomicU64::from_ptr(self.start().add(offset).cast()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and all that points into it borrows `self`.
        // It goes through the C library, whose call libfabric intercepts in order to forget what it has registered.
        unsafe { libc::munmap(self.reserved.0, self.reserved.1) };
    }
}

/// A private copy of shared memory, to take its place in a forked child.
pub struct Snapshot {
    original: *mut c_void,
    len: usize,
    /// `None` if there was no memory for it.
    copy: Option<*mut c_void>,
}

impl Snapshot {
    /// # Safety
    /// The `len` bytes at `start` are a mapping, and stay one for as long as the result lives.
    pub unsafe fn of(start: usize, len: usize) -> Self {
        let (original, access) =
            (ptr::with_exposed_provenance_mut(start), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks an unused address, and both ranges hold `len` bytes.
        let copy = unsafe {
            let copy = mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE).ok();
            copy.inspect(|copy| copy.copy_from_nonoverlapping(original, len))
        };
        Self { original, len, copy }
    }

    /// Without a copy, the memory is barred: a fault is better than a write to the parent's.
    pub fn replace_original(mut self) {
        let (original, len) = (self.original, self.len);
        // SAFETY: the child has one thread, and the range keeps its contents or cannot be reached.
        unsafe {
            let moved = |copy| mm::mremap_fixed(copy, len, len, MremapFlags::MAYMOVE, original);
            if self.copy.take().is_none_or(|copy| moved(copy).is_err()) {
                let _ = mm::mprotect(original, len, mm::MprotectFlags::empty());
            }
        }
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        if let Some(copy) = self.copy {
            // SAFETY: this is the range that was mapped, and nothing points into it.
            let _ = unsafe { mm::munmap(copy, self.len) };
        }
    }
}
