//! The host memory behind the devices.

use std::{
    fs::File,
    os::fd::{AsRawFd, FromRawFd},
};

use crate::status::{Error, Result, require};

/// Mapped pages. Other processes may write to them, so no reference to their bytes is ever made.
pub(crate) struct Mapping {
    pub start: usize,
    pub length: usize,
}

impl Mapping {
    pub fn private(length: usize) -> Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_POPULATE;
        Self::new(0, length, libc::PROT_READ | libc::PROT_WRITE, flags, -1)
    }

    pub fn shared(file: &File, length: usize) -> Result<Self> {
        let flags = libc::MAP_SHARED | libc::MAP_POPULATE;
        Self::new(0, length, libc::PROT_READ | libc::PROT_WRITE, flags, file.as_raw_fd())
    }

    /// Addresses that fault, at `hint` if there is room.
    pub fn inaccessible(hint: usize, length: usize) -> Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        Self::new(hint, length, libc::PROT_NONE, flags, -1)
    }

    /// Makes `length` of its addresses show `file`.
    pub fn overlay(&self, start: usize, length: usize, file: &File) -> Result {
        assert!(start >= self.start && start + length <= self.start + self.length);
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        // SAFETY: the pages that are replaced are this value's own, and nothing refers to them.
        let mapped =
            unsafe { libc::mmap(start as *mut _, length, protection, flags, file.as_raw_fd(), 0) };
        require(mapped != libc::MAP_FAILED, Error::OUT_OF_MEMORY)
    }

    fn new(hint: usize, length: usize, protection: i32, flags: i32, file: i32) -> Result<Self> {
        // SAFETY: without MAP_FIXED, a new mapping replaces nothing.
        let start = unsafe { libc::mmap(hint as *mut _, length, protection, flags, file, 0) };
        require(start != libc::MAP_FAILED, Error::OUT_OF_MEMORY)?;
        Ok(Self { start: start as usize, length })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the pages are this value's own.
        unsafe { libc::munmap(self.start as *mut _, self.length) };
    }
}

pub(crate) fn memory_file(length: usize) -> Result<File> {
    // SAFETY: the name ends in NUL.
    let descriptor = unsafe { libc::memfd_create(c"cuda-standin".as_ptr(), libc::MFD_CLOEXEC) };
    require(descriptor >= 0, Error::OUT_OF_MEMORY)?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    let file = unsafe { File::from_raw_fd(descriptor) };
    file.set_len(length as u64).map_err(|_| Error::OUT_OF_MEMORY)?;
    Ok(file)
}
