//! Has the kernel refuse a system call, as container runtimes do.

use std::{io, ptr};

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long, c_ulong, sock_filter,
};

/// Applies to every thread of this process, from now on.
pub fn refuse_system_call(number: c_long) {
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, number as u32),
        step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let (on, unused): (c_ulong, c_ulong) = (1, 0);
    // SAFETY: `program` and `steps` outlive the call that copies them.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, on, unused, unused, unused), 0);
        let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
        assert_eq!(libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program), 0);
    }
}

pub fn refuse_process_vm_readv() {
    refuse_system_call(libc::SYS_process_vm_readv);
    assert!(process_vm_readv_is_refused());
}

fn process_vm_readv_is_refused() -> bool {
    // SAFETY: the call is given no memory at all.
    let read = unsafe { libc::process_vm_readv(libc::getpid(), ptr::null(), 0, ptr::null(), 0, 0) };
    (read, io::Error::last_os_error().raw_os_error()) == (-1, Some(libc::EPERM))
}
