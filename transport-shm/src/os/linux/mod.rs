//! Sealed memory files that grow, and sockets with abstract names.

mod processes;

use std::{ffi::c_void, io, path::PathBuf};

use rustix::{
    fs::{self, FallocateFlags, MemfdFlags, SealFlags},
    mm::{self, MremapFlags},
    net::RecvFlags,
};
use socket2::{SockAddr, Type};

pub use self::processes::{has_ended, is_unmapped, peers_memory};
use super::{File, HUGE_PAGE, longest_file, unix::check_room};
pub(super) use rankwire_transport_api::os::peer_process;

/// For messages.
pub const MEMORY: &str = "memfd";
pub const MEMORY_REMEDY: &str =
    "Allow memfd_create and fallocate in the seccomp profile, and check ulimit -f and -v";
pub const READ_CALL: &str = "process_vm_readv";

/// Only a low `ulimit -f` leads to this many, and each takes a descriptor.
pub const MOST_FILES: usize = 256;

pub(super) const SOCKET_TYPE: Type = Type::SEQPACKET;
pub(super) const RECEIVE_FLAGS: RecvFlags = RecvFlags::CMSG_CLOEXEC;

/// An abstract name leaves no file, and is reachable only within one network namespace.
pub(super) fn address(name: u64) -> io::Result<(SockAddr, Option<PathBuf>)> {
    Ok((SockAddr::unix(format!("\0rankwire-{name:016x}"))?, None))
}

/// How far the last of so many open `files` may grow.
pub fn room_in_file(files: usize) -> u64 {
    ((16 << 20) * (files as u64).pow(2)).min(longest_file())
}

pub(super) fn cannot_shrink(file: &File) -> io::Result<bool> {
    Ok(fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK))
}

/// Linux 6.1 and later may grant them.
pub fn ask_for_huge_pages(start: *mut u8, len: usize) {
    const MADV_COLLAPSE: i32 = 25;
    // SAFETY: the advice changes no memory's contents.
    unsafe { libc::madvise(start.cast(), len / HUGE_PAGE * HUGE_PAGE, MADV_COLLAPSE) };
}

/// Puts the private pages of `copy` in the place of `original`, and unmaps `copy`.
///
/// # Safety
/// Both are mappings of `len` bytes with the same contents, which no other thread uses.
pub(super) unsafe fn move_pages(
    copy: *mut c_void,
    original: *mut c_void,
    len: usize,
) -> io::Result<()> {
    // SAFETY: the caller vouches for it.
    Ok(unsafe { mm::mremap_fixed(copy, len, len, MremapFlags::MAYMOVE, original) }.map(drop)?)
}

/// An empty file that can never shrink, so that no access to a mapping of it can fault.
pub fn new_file(name: &str, _len: usize) -> io::Result<File> {
    let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}

/// Reserves the pages of a range of `file`.
pub fn reserve(file: &File, offset: u64, len: usize) -> io::Result<()> {
    check_room(offset, len)?;
    let reserve = || fs::fallocate(file, FallocateFlags::empty(), offset, len as u64);
    Ok(rustix::io::retry_on_intr(reserve)?)
}

/// The machine's memory and swap, in bytes.
pub fn all_memory() -> u128 {
    let system = rustix::system::sysinfo();
    (system.totalram as u128 + system.totalswap as u128) * system.mem_unit as u128
}

/// Gives the pages of part of a file back.
pub fn release_pages(file: &File, offset: u64, len: u64) {
    let _ =
        fs::fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len);
}
