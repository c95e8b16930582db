//! Whether the kernel lets one process read another's memory.

use std::io;

const PROOF: u64 = 0x7261_6e6b_7769_7265;

/// Whether a read has failed because there is no such process.
pub fn has_ended(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ESRCH)
}

/// Whether it has failed because the memory was freed.
pub fn is_unmapped(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EFAULT)
}

/// A process may always read itself, and under Yama its children. A child has a sibling's rights.
pub fn be_read_by_a_child() -> io::Result<()> {
    let (parent, proof, mut copy) = (std::process::id() as libc::pid_t, PROOF, 0u64);
    let word = |at: *const u64| libc::iovec { iov_base: at.cast_mut().cast(), iov_len: 8 };
    // SAFETY: the child makes only system calls, and ends without running any handler.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let (local, remote) = (word(&raw mut copy), word(&raw const proof));
        // SAFETY: the kernel writes only to `copy`.
        let status = match unsafe { libc::process_vm_readv(parent, &local, 1, &remote, 1, 0) } {
            8 if copy == PROOF => 0,
            -1 => io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO),
            _ => libc::EIO,
        };
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(status) }
    }
    if child < 0 {
        return Err(io::Error::other(format!("no process to try: {}", io::Error::last_os_error())));
    }
    let mut status = 0;
    // SAFETY: the call writes only to `status`.
    while unsafe { libc::waitpid(child, &mut status, 0) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    match libc::WIFEXITED(status).then(|| libc::WEXITSTATUS(status)) {
        Some(0) => Ok(()),
        Some(number) => Err(io::Error::from_raw_os_error(number)),
        None => Err(io::Error::other("the caller is killed")),
    }
}
