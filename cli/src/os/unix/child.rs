//! What a new process inherits, and what it does not.

use std::fs::{self, File};
use std::io::{self, PipeReader};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process;

use crate::os::{self, Limit};

/// Puts the child out of reach of the terminal's signals, and of those sent to our process group.
pub fn start_own_session(command: &mut Command) {
    // SAFETY: the hook makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(process::setsid().map(drop)?)) };
}

/// Keeps all descriptors but the standard three from future children.
pub fn withhold_inherited_descriptors() -> io::Result<()> {
    for entry in fs::read_dir("/dev/fd")? {
        let number = entry?.file_name().to_str().and_then(|name| name.parse::<i32>().ok());
        if let Some(descriptor @ 3..) = number {
            // SAFETY: this touches no memory and closes nothing; a stale number gives EBADF.
            unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    Ok(())
}

/// Starts a rank in a process group of its own, so that a script's `kill 0` reaches neither the other ranks nor the agent.
pub fn spawn_rank(command: &mut Command, cpus: &[usize], descriptors: Limit) -> io::Result<Child> {
    // The last resort, for when the launcher and the agent are killed together.
    os::die_with_parent(command);
    // SAFETY: the hook makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(move || super::limits::set_descriptors(descriptors)) };
    if !cpus.is_empty() {
        os::bind_to(command, cpus);
    }
    command.process_group(0).spawn()
}

/// The path by which a child that starts in `_directory` finds `program` there.
pub fn path_in(program: PathBuf, _directory: &Path) -> PathBuf {
    program
}

/// Lets children inherit `pipe`, and returns the number by which one can [`take_over`].
pub fn hand_down(pipe: &PipeReader) -> io::Result<usize> {
    fcntl_setfd(pipe, FdFlags::empty())?;
    Ok(pipe.as_raw_fd() as usize)
}

/// Call this once.
pub fn take_over(number: usize) -> io::Result<File> {
    let descriptor = number.try_into().map_err(io::Error::other)?;
    // SAFETY: this touches no memory; a number that is not open gives EBADF.
    if unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) } < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the launcher has handed it down for this.
    Ok(unsafe { File::from_raw_fd(descriptor) })
}

/// The words of a command, as a shell would split it.
pub fn split_command(command: &str) -> Option<Vec<String>> {
    shlex::split(command)
}

/// What another host's shell is to run: the `named` program, or else the one at this one's `own` path, or in `PATH`.
///
/// Windows' `cmd.exe` gets to the last choice, and understands a name that needs no quotes.
pub fn remote_command(named: Option<&str>, own: Option<&str>, arguments: &str) -> Option<String> {
    let quoted = |path| shlex::try_quote(path).ok();
    Some(match (named, own.and_then(quoted)) {
        (Some(path), _) => format!("{} {arguments}", quoted(path)?),
        (None, Some(path)) => {
            format!("test -x {path} && exec {path} {arguments} || rankwire {arguments}")
        }
        (None, None) => format!("rankwire {arguments}"),
    })
}
