//! Nameless sections of the paging file.

mod socket;

use std::{
    io,
    os::windows::io::{AsRawHandle, OwnedHandle},
    ptr,
};

use rankwire_transport_api::{
    finding::Finding,
    os::{opened, succeeded},
};
use windows_sys::Win32::{
    Foundation::{
        ERROR_ACCESS_DENIED, ERROR_INVALID_PARAMETER, ERROR_NOACCESS, ERROR_PARTIAL_COPY,
        INVALID_HANDLE_VALUE,
    },
    System::{
        Memory::*,
        SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX},
    },
};

pub use self::socket::Socket;

/// For messages.
pub const MEMORY: &str = "file mapping";
pub const MEMORY_REMEDY: &str = "Free some memory, or enlarge the paging file";
pub const READ_CALL: &str = "ReadProcessMemory";
pub const SOCKET: &str = "loopback socket";

/// Each `Buffer` has a section, and handles are plenty.
pub const MOST_FILES: usize = usize::MAX;

/// Memory that has no name.
pub type File = OwnedHandle;

/// All its pages are committed at once.
pub fn new_file(_: &str, len: usize) -> io::Result<File> {
    let (high, low) = ((len as u64 >> 32) as u32, len as u32);
    // SAFETY: the call takes no memory, and the handle is new.
    unsafe {
        opened(CreateFileMappingW(
            INVALID_HANDLE_VALUE,
            ptr::null(),
            PAGE_READWRITE,
            high,
            low,
            ptr::null(),
        ))
    }
}

pub fn longest_file() -> u64 {
    u64::MAX
}

/// No limit shortens a section, and a view beyond its end is refused.
pub fn len_of(_: &File) -> io::Result<usize> {
    Ok(usize::MAX)
}

/// The most that can be committed, in bytes.
pub fn all_memory() -> u128 {
    let mut status = MEMORYSTATUSEX {
        dwLength: size_of::<MEMORYSTATUSEX>() as u32,
        ullTotalPageFile: u64::MAX,
        ..Default::default()
    };
    // SAFETY: the structure says its size.
    unsafe { GlobalMemoryStatusEx(&mut status) };
    status.ullTotalPageFile.into()
}

pub fn has_too_many_in_flight(_: &io::Error) -> bool {
    false
}

/// Whether a read has failed because the process has ended. It could be read when the link was made.
pub fn has_ended(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error().map(i32::cast_unsigned),
        Some(ERROR_ACCESS_DENIED | ERROR_INVALID_PARAMETER)
    )
}

/// Whether it has failed because the memory was freed.
pub fn is_unmapped(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error().map(i32::cast_unsigned),
        Some(ERROR_PARTIAL_COPY | ERROR_NOACCESS)
    )
}

pub fn peers_memory() -> Finding {
    Finding::fact("peers' memory", "ranks of one user read each other's, and others use sockets")
}

/// A view, until this is dropped.
pub struct Region(MEMORY_MAPPED_VIEW_ADDRESS);

impl Region {
    pub fn private(len: usize) -> io::Result<(*mut u8, Self)> {
        Self::map(&new_file("", len)?, 0, len, true)
    }

    pub fn map(
        file: &File,
        offset: u64,
        len: usize,
        writable: bool,
    ) -> io::Result<(*mut u8, Self)> {
        let access = if writable { FILE_MAP_WRITE } else { FILE_MAP_READ };
        // SAFETY: the system picks an unused address, and checks the range.
        let view = unsafe {
            MapViewOfFile(file.as_raw_handle(), access, (offset >> 32) as u32, offset as u32, len)
        };
        succeeded((!view.Value.is_null()).into()).map(|()| (view.Value.cast(), Self(view)))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: this is the view that was mapped, and all that points into it borrows its owner.
        unsafe { UnmapViewOfFile(self.0) };
    }
}

/// Nothing forks, so none is ever taken.
pub struct Snapshot;

impl Snapshot {
    /// # Safety
    /// As on other systems.
    pub unsafe fn of(_: usize, _: usize) -> Self {
        Self
    }

    pub fn replace_original(self) {}
}
