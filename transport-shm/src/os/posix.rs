//! Shared memory and sockets with nothing but POSIX, as on macOS. There a file's size is set once, and for good.

use std::{ffi::c_void, io, path::PathBuf};

use rankwire_transport_api::{finding::Finding, os::allow_descriptors};
use rustix::{
    fs::{self, Mode},
    mm::{self, MapFlags, ProtFlags},
    net::RecvFlags,
    shm,
};
use socket2::{SockAddr, Type};

use super::{File, unix::check_room};

/// For messages.
pub const MEMORY: &str = "shm_open";
pub const MEMORY_REMEDY: &str =
    "Allow POSIX shared memory in the sandbox, and check ulimit -f and -v";
pub const READ_CALL: &str = "reading another process";

/// Each `Buffer` has a file, and so a descriptor.
pub const MOST_FILES: usize = 2048;

/// A note is short enough to be sent whole or not at all, and is read with its own length.
pub(super) const SOCKET_TYPE: Type = Type::STREAM;
pub(super) const RECEIVE_FLAGS: RecvFlags = RecvFlags::empty();

/// The file is there only while the peer is expected. Ranks may differ in `TMPDIR`.
pub(super) fn address(name: u64) -> io::Result<(SockAddr, Option<PathBuf>)> {
    let path = PathBuf::from(format!("/tmp/rankwire-{name:016x}"));
    Ok((SockAddr::unix(&path)?, Some(path)))
}

/// Its name, which macOS limits to 31 bytes, is removed at once.
pub fn new_file(_: &str, len: usize) -> io::Result<File> {
    check_room(0, len)?;
    allow_descriptors(2 * MOST_FILES as u64);
    let name = format!("/rankwire-{:016x}", getrandom::u64().map_err(io::Error::other)?);
    let file = shm::open(
        &name,
        shm::OFlags::CREATE | shm::OFlags::EXCL | shm::OFlags::RDWR,
        Mode::RUSR | Mode::WUSR,
    )?;
    shm::unlink(&name)?;
    fs::ftruncate(&file, len as u64)?;
    Ok(file)
}

pub(super) fn cannot_shrink(_: &File) -> io::Result<bool> {
    Ok(true)
}

/// The machine's memory, in bytes.
pub fn all_memory() -> u128 {
    // SAFETY: the calls take no memory.
    unsafe {
        libc::sysconf(libc::_SC_PHYS_PAGES) as u128 * libc::sysconf(libc::_SC_PAGESIZE) as u128
    }
}

/// Gives `original` private pages with the contents of `copy`, and unmaps `copy`.
///
/// # Safety
/// Both are mappings of `len` bytes with the same contents, which no other thread uses.
pub(super) unsafe fn move_pages(
    copy: *mut c_void,
    original: *mut c_void,
    len: usize,
) -> io::Result<()> {
    // SAFETY: the caller vouches for it.
    unsafe {
        mm::mmap_anonymous(
            original,
            len,
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::PRIVATE | MapFlags::FIXED,
        )?
        .copy_from_nonoverlapping(copy, len);
        Ok(mm::munmap(copy, len)?)
    }
}

/// No peer's memory is read, so its id is not needed.
pub(super) fn peer_process<S>(_: &S) -> io::Result<i32> {
    Ok(0)
}

pub fn has_ended(_: &io::Error) -> bool {
    false
}

pub fn is_unmapped(_: &io::Error) -> bool {
    false
}

pub fn peers_memory() -> Finding {
    Finding::fact(
        "peers' memory",
        "it cannot be read on this system, so large messages outside a `Buffer` are copied twice",
    )
}
