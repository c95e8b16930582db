//! What stands in for Linux's own calls, with nothing but POSIX.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsFd;
use std::process::Command;

use rustix::io::Errno;

use super::Cpu;

pub(super) const OWN_SIGNALS: &[(i32, &str)] = &[];
pub(super) const PEEKS_AT_PIPES: bool = false;

pub(super) fn real_time_signals() -> std::ops::Range<i32> {
    32..32
}

/// There is no such request. A rank that has joined ends with its launcher anyway, and ssh with its input.
pub fn die_with_parent(_: &mut Command) {}

pub fn usable_cpus() -> io::Result<Vec<Cpu>> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "this system cannot bind a process to cores"))
}

pub(super) fn bind_to(_: &mut Command, _: &[usize]) {}

pub(super) fn become_subreaper() -> bool {
    false
}

pub(super) fn enlarge_pipe(_: impl AsFd, _: usize) {}

/// This takes the bytes.
pub(super) fn peek_at_pipe(
    _: &(PipeReader, PipeWriter),
    buffer: &mut [u8],
) -> Result<usize, Errno> {
    rustix::io::read(rustix::stdio::stdin(), buffer)
}
