//! Signal dispositions and masks.

use std::{mem, ptr};

use rustix::process::Signal;

/// Whether `signal` is ignored, as `nohup` arranges for SIGHUP.
pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal.as_raw(), ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Blocks `signal` for the calling thread.
pub fn block_in_this_thread(signal: Signal) {
    // SAFETY: the set is initialised before it is read, and outlives the calls.
    unsafe {
        let mut set: libc::sigset_t = mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, signal.as_raw());
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, ptr::null_mut());
    }
}
