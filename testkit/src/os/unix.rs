//! Linux and macOS.

use std::{os::unix::process::ExitStatusExt, process::ExitStatus, time::Duration};

pub use libc::{SIGCONT, SIGKILL, SIGSTOP};

pub(crate) fn killer(status: ExitStatus) -> Option<i32> {
    status.signal()
}

/// The most that has been resident, in bytes, whichever `field` of Linux's is meant.
#[cfg(target_os = "macos")]
pub fn memory_status(_field: &str) -> usize {
    // SAFETY: zeroes are valid for the structure, which is all that the call writes.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_SELF, &mut usage), 0);
        usage.ru_maxrss as usize
    }
}

pub fn signal(process: u32, signal: i32) {
    // A thread that signals its own process with `kill` may run on for a while.
    let is_own = process == std::process::id();
    // SAFETY: the calls take no memory.
    let result =
        unsafe { if is_own { libc::raise(signal) } else { libc::kill(process as i32, signal) } };
    assert_eq!(result, 0);
}

pub fn processor_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the kernel writes only to `time`.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Lets every user read a file.
pub fn open_to_all(file: &std::path::Path) {
    std::fs::set_permissions(file, std::os::unix::fs::PermissionsExt::from_mode(0o644)).unwrap();
}
