//! What only Linux lets a test do.

use std::{
    fs, io,
    os::{
        fd::{AsRawFd, FromRawFd},
        unix::process::CommandExt,
    },
    process::{self, Command},
};

use crate::KIB;

pub(crate) fn prepare_rank(command: &mut Command) {
    let parent = libc::c_ulong::from(process::id());
    // SAFETY: the closure makes only system calls, which take no memory.
    unsafe {
        command.pre_exec(move || {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            // Where Yama is on, sibling ranks could otherwise never read each other's memory.
            libc::prctl(libc::PR_SET_PTRACER, parent);
            Ok(())
        })
    };
}

/// Gives the child a network and a host name of its own.
pub(crate) fn become_host(command: &mut Command, name: String) {
    // SAFETY: the closure makes only system calls, which read no more than the name that it owns.
    unsafe {
        command.pre_exec(move || {
            let failed = libc::unshare(libc::CLONE_NEWNET | libc::CLONE_NEWUTS) != 0
                || libc::sethostname(name.as_ptr().cast(), name.len()) != 0;
            if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
        })
    };
}

/// Whether every thread of a process is stopped.
pub fn is_stopped(process: u32) -> bool {
    let is_so = |task: fs::DirEntry| {
        fs::read_to_string(task.path().join("status")).unwrap().contains("State:\tT")
    };
    fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten().all(is_so)
}

/// A size from `/proc/self/status`, in bytes.
pub fn memory_status(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    value.trim().trim_end_matches(" kB").parse::<usize>().unwrap() * KIB
}

/// Shared memory is not among these pages.
pub(crate) fn resident_code() -> usize {
    memory_status("RssFile:")
}

/// Resets the TCP connections of this process, with all that they hold. Returns how many there were.
pub fn reset_connections() -> usize {
    let numbers = fs::read_dir("/proc/self/fd")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let reset = |number: &i32| {
        // SAFETY: any number may be duplicated, the copy is this function's own, and zeroes are an address
        // of the family `AF_UNSPEC`, to which a connection is only dissolved.
        unsafe {
            let socket = match libc::fcntl(*number, libc::F_DUPFD_CLOEXEC, 0) {
                ..0 => return false,
                copy => socket2::Socket::from_raw_fd(copy),
            };
            let nowhere: libc::sockaddr = std::mem::zeroed();
            socket.tcp_nodelay().is_ok()
                && socket.peer_addr().is_ok()
                && libc::connect(socket.as_raw_fd(), &nowhere, size_of_val(&nowhere) as _) == 0
        }
    };
    numbers.collect::<Vec<_>>().into_iter().filter(reset).count()
}
