//! What only Linux has.

mod cpus;
pub mod devices;
pub mod jobs;

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::io::Errno;
use rustix::pipe::{self, SpliceFlags};
use rustix::process::{self, Signal};
use rustix::stdio::stdin;
use rustix::thread::{self, CpuSet};

#[cfg(test)]
pub use self::cpus::read_cpus;
pub use self::cpus::usable_cpus;
pub(super) const OWN_SIGNALS: &[(i32, &str)] =
    &[(libc::SIGPWR, "SIGPWR"), (libc::SIGSTKFLT, "SIGSTKFLT")];

pub(super) fn real_time_signals() -> std::ops::Range<i32> {
    libc::SIGRTMIN()..libc::SIGRTMAX() + 1
}

/// A command that runs this very program, even if a build has replaced its file since.
pub fn this_program() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("rankwire");
    command
}

/// Names this process in `ps` and `top`, where [`this_program`] would appear as `exe`.
pub fn name_this_process(name: &std::ffi::CStr) -> io::Result<()> {
    Ok(thread::set_name(name)?)
}

/// Kills the child when the thread that spawns it ends.
pub fn die_with_parent(command: &mut Command) {
    let parent = process::getpid();
    let hook = move || {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // The parent may have died before the request took effect.
        if process::getppid() == Some(parent) { Ok(()) } else { Err(Errno::SRCH.into()) }
    };
    // SAFETY: the hook makes only system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(hook) };
}

/// Confines the child to `cpus`, which come from [`usable_cpus`].
pub(super) fn bind_to(command: &mut Command, cpus: &[usize]) {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    // SAFETY: the hook makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(move || Ok(thread::sched_setaffinity(None, &set)?)) };
}

/// Makes this process the parent of every descendant that loses its own. An emulator or a sandbox may refuse.
pub(super) fn become_subreaper() -> bool {
    process::set_child_subreaper(Some(process::getpid())).is_ok()
}

/// A file without a name, so that none is left if the job is killed, and a path at which this user's other processes
/// can open it all the same.
pub fn shared_temporary_file() -> io::Result<(File, PathBuf, Box<dyn Send>)> {
    let file = tempfile::tempfile()?;
    let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
    Ok((file, path.into(), Box::new(())))
}

/// A smaller pipe is only slower.
pub(super) fn enlarge_pipe(pipe: impl AsFd, capacity: usize) {
    let _ = pipe::fcntl_setpipe_size(pipe, capacity);
}

/// Reads the pipe on standard input, and leaves the bytes there, by way of a `copy`.
pub(super) fn peek_at_pipe(
    (reader, writer): &(PipeReader, PipeWriter),
    buffer: &mut [u8],
) -> Result<usize, Errno> {
    pipe::tee(stdin(), writer, buffer.len(), SpliceFlags::empty())
        .and_then(|length| rustix::io::read(reader, &mut buffer[..length]))
}

pub(super) const PEEKS_AT_PIPES: bool = true;
