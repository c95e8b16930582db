//! What a new process inherits, and what it does not.

use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{fs, io};

use rustix::io::Errno;
use rustix::process::{self, Resource, Rlimit, Signal};
use rustix::thread::{self, CpuSet};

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

/// Puts the child out of reach of the terminal's signals, and of those sent to our process group.
pub fn start_own_session(command: &mut Command) {
    // SAFETY: the hook makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(process::setsid().map(drop)?)) };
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

/// Confines the child to `cpus`, which come from [`super::topology::Topology::usable`].
pub fn bind_to(command: &mut Command, cpus: &[usize]) {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    // SAFETY: the hook makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(move || Ok(thread::sched_setaffinity(None, &set)?)) };
}

/// Starts the child with this limit on open files instead of ours.
pub fn limit_descriptors(command: &mut Command, limit: Rlimit) {
    // SAFETY: the hook makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(move || Ok(process::setrlimit(Resource::Nofile, limit)?)) };
}

/// A path at which this user's other processes can open `file`, even if it has no name.
pub fn path_to_descriptor(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into()
}

/// Keeps all descriptors but the standard three from future children.
pub fn withhold_inherited_descriptors() -> io::Result<()> {
    for entry in fs::read_dir("/proc/self/fd")? {
        let number = entry?.file_name().to_str().and_then(|name| name.parse::<i32>().ok());
        if let Some(descriptor @ 3..) = number {
            // SAFETY: this touches no memory and closes nothing; a stale number gives EBADF.
            unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    Ok(())
}
