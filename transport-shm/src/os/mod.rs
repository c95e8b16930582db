//! Every system call of this transport.

pub mod mapping;
pub mod processes;
pub mod socket;

use std::{io, os::fd::AsFd};

use rustix::fs::{self, FallocateFlags};

/// The machine's memory and swap, in bytes.
pub fn all_memory() -> u128 {
    let system = rustix::system::sysinfo();
    (system.totalram as u128 + system.totalswap as u128) * system.mem_unit as u128
}

/// Gives the pages of part of a file back.
pub fn release_pages(file: impl AsFd, offset: u64, len: u64) {
    let _ =
        fs::fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len);
}

pub fn len_of(file: impl AsFd) -> io::Result<usize> {
    Ok(fs::fstat(file)?.st_size as usize)
}

/// Whether `error` says that too many descriptors are on their way between processes.
pub fn has_too_many_in_flight(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ETOOMANYREFS)
}
