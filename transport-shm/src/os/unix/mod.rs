//! What Linux and macOS have in common.

mod socket;

use std::{ffi::c_void, io, ptr};

use rustix::{
    fs,
    mm::{self, MapFlags, ProtFlags},
    process::{self, Resource},
};

pub use self::socket::Socket;
use super::HUGE_PAGE;

/// For messages.
pub const SOCKET: &str = "Unix socket";

/// Memory that has no name.
pub type File = std::os::fd::OwnedFd;

/// `ulimit -f` holds for nameless files too.
pub fn longest_file() -> u64 {
    process::getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// Fails if `len` bytes at `offset` lie beyond that. The kernel would answer with SIGXFSZ.
pub(super) fn check_room(offset: u64, len: usize) -> io::Result<()> {
    if offset + len as u64 > longest_file() {
        let message = format!("it needs a nameless file of {} KiB: raise ulimit -f", len >> 10);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
    }
    Ok(())
}

pub fn len_of(file: &File) -> io::Result<usize> {
    Ok(fs::fstat(file)?.st_size as usize)
}

/// Whether `error` says that too many descriptors are on their way between processes.
pub fn has_too_many_in_flight(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ETOOMANYREFS)
}

/// Addresses that are mapped until this is dropped.
pub struct Region(*mut c_void, usize);

impl Region {
    pub fn private(len: usize) -> io::Result<(*mut u8, Self)> {
        Self::anonymous(len, ProtFlags::READ | ProtFlags::WRITE)
    }

    fn anonymous(len: usize, access: ProtFlags) -> io::Result<(*mut u8, Self)> {
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE)? };
        Ok((start.cast(), Self(start, len)))
    }

    pub fn map(
        file: &File,
        offset: u64,
        len: usize,
        writable: bool,
    ) -> io::Result<(*mut u8, Self)> {
        if !super::cannot_shrink(file)?
            || (len_of(file)? as u64) < offset.saturating_add(len as u64)
        {
            return Err(io::Error::other("a shared segment is too short, or could shrink"));
        }
        let access = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        if len < HUGE_PAGE {
            // SAFETY: the kernel picks an unused address, and the file covers the range for good.
            let start =
                unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, offset)? };
            return Ok((start.cast(), Self(start, len)));
        }
        // A huge page needs an aligned address, so the file goes inside a larger reservation.
        let (base, region) = Self::anonymous(len + HUGE_PAGE, ProtFlags::empty())?;
        let start = base.map_addr(|address| address.next_multiple_of(HUGE_PAGE));
        // SAFETY: the range lies in the reservation, which nothing else uses. The file covers it for good.
        unsafe {
            mm::mmap(start.cast(), len, access, MapFlags::SHARED | MapFlags::FIXED, file, offset)?
        };
        Ok((start, region))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and all that points into it borrows its owner.
        // It goes through the C library, whose call libfabric intercepts in order to forget what it has registered.
        unsafe { libc::munmap(self.0, self.1) };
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
            let moved = |copy| super::move_pages(copy, original, len);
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
