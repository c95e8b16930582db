//! Whether the kernel lets one process read another's memory.

use std::{fs, io};

use rankwire_transport_api::{finding::Finding, os::read_memory};
use rustix::{
    io::retry_on_intr,
    process::{Pid, WaitOptions, waitpid},
};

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
fn be_read_by_a_child() -> io::Result<()> {
    let (parent, proof, mut copy) = (std::process::id() as i32, PROOF, [0; 8]);
    let address = (&raw const proof).expose_provenance() as u64;
    // SAFETY: the child makes only system calls, and ends without running any handler.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let status = match read_memory(parent, address, &mut copy) {
            Ok(()) if copy == PROOF.to_ne_bytes() => 0,
            Ok(()) => libc::EIO,
            Err(error) => error.raw_os_error().filter(|&code| code != 0).unwrap_or(libc::EIO),
        };
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(status) }
    }
    if child < 0 {
        return Err(io::Error::other(format!("no process to try: {}", io::Error::last_os_error())));
    }
    let ended = retry_on_intr(|| waitpid(Pid::from_raw(child), WaitOptions::empty()))?;
    match ended.and_then(|(_, status)| status.exit_status()) {
        Some(0) => Ok(()),
        Some(number) => Err(io::Error::from_raw_os_error(number)),
        None => Err(io::Error::other("the caller is killed")),
    }
}

/// What `rankwire doctor` says of that.
pub fn peers_memory() -> Finding {
    const SUBJECT: &str = "peers' memory";
    let Err(error) = be_read_by_a_child() else {
        return Finding::fact(SUBJECT, "process_vm_readv works, so large messages are copied once");
    };
    let yama = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let remedy = match yama.trim() {
        "1" => {
            "Yama allows it among the ranks of `rankwire run`. For other launchers, run \
             sysctl -w kernel.yama.ptrace_scope=0. In a container, allow the call too"
        }
        "2" | "3" => "Lower kernel.yama.ptrace_scope, or keep large data in a `Buffer`",
        _ => "Allow the call in the seccomp profile, or keep large data in a `Buffer`",
    };
    let detail = format!("process_vm_readv fails ({error}), so large messages are copied twice");
    Finding::problem(SUBJECT, detail, remedy)
}
