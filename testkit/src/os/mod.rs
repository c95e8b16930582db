//! What tests ask of the operating system.

#[cfg(target_os = "linux")]
mod cores;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
mod seccomp;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

use std::io::{self, Write};

#[cfg(unix)]
pub use self::unix::*;
#[cfg(windows)]
pub use self::windows::*;
#[cfg(target_os = "linux")]
pub use self::{cores::*, linux::*, seccomp::*};

/// Ends this process with no chance to clean up.
pub fn die() -> ! {
    if cfg!(windows) {
        // For `Processes::finish_dying`.
        crate::marks::mark(&format!("dying-{}", std::process::id()));
    }
    signal(std::process::id(), SIGKILL);
    unreachable!("SIGKILL cannot be survived")
}

/// Ends it as a return from `main` does, which on Windows `std::process::exit` does not.
pub fn exit(status: i32) -> ! {
    let _ = io::stdout().flush();
    // SAFETY: no other thread exits meanwhile.
    unsafe { libc::exit(status) }
}

/// Only Linux tells.
#[cfg(not(target_os = "linux"))]
pub(crate) fn resident_code() -> usize {
    0
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn prepare_rank(_: &mut std::process::Command) {}

#[cfg(not(target_os = "linux"))]
pub(crate) fn become_host(_: &mut std::process::Command, _: String) {
    panic!("test hosts need Linux")
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn refuse_process_vm_readv() {
    panic!("only Linux has that call")
}
