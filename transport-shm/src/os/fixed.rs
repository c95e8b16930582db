//! Files whose size is set when they are made, as on macOS and Windows.

use std::io;

use super::File;

pub fn room_in_file(_: usize) -> u64 {
    0
}

pub fn reserve(_: &File, _: u64, _: usize) -> io::Result<()> {
    Ok(())
}

/// They go back with the file's last mapping.
pub fn release_pages(_: &File, _: u64, _: u64) {}

/// On Windows those need a privilege that users lack.
pub fn ask_for_huge_pages(_: *mut u8, _: usize) {}
