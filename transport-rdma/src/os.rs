//! The system calls that libibverbs does not make for us.

use std::{fs, io, os::fd::AsFd, ptr};

use rustix::{
    mm::{self, Advice, MapFlags, ProtFlags},
    process::{Resource, Rlimit, getrlimit, setrlimit},
};

/// The locked-memory limit in bytes.
pub fn limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}

/// The locked-memory limit in bytes, once it is as high as the process may raise it.
pub fn raise_limit() -> Option<u64> {
    let Rlimit { current, maximum } = getrlimit(Resource::Memlock);
    let raised = setrlimit(Resource::Memlock, Rlimit { current: maximum, maximum });
    if raised.is_ok() { maximum } else { current }
}

/// Whether the process has `CAP_IPC_LOCK`, to which the limit does not apply.
pub fn is_exempt() -> bool {
    const IPC_LOCK: u64 = 1 << 14;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let effective = effective.and_then(|bits| u64::from_str_radix(bits.trim(), 16).ok());
    effective.is_some_and(|bits| bits & IPC_LOCK != 0)
}

/// Why libibverbs could not list the devices, if it is one of the usual reasons.
pub fn reason_for_no_devices(error: &io::Error) -> Option<&'static str> {
    match error.raw_os_error()? {
        // The loader's answer to every call.
        libc::EOPNOTSUPP => Some("libibverbs.so.1 cannot be loaded"),
        libc::ENOSYS => Some("the kernel has no RDMA device"),
        _ => None,
    }
}

pub fn set_nonblocking(file: impl AsFd) -> io::Result<()> {
    Ok(rustix::io::ioctl_fionbio(file, true)?)
}

/// Zeroed pages that a forked child does not get. An older kernel would otherwise move this
/// process to a copy, which the device does not see.
pub struct Mapping {
    pub start: *mut u8,
    pub len: usize,
}

impl Mapping {
    pub fn new(len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE)? };
        let mapping = Self { start: start.cast(), len };
        // SAFETY: the range is mapped, and the advice changes none of its contents.
        unsafe { mm::madvise(start, len, Advice::LinuxDontFork)? };
        Ok(mapping)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and all that points into it borrows its owner.
        let _ = unsafe { mm::munmap(self.start.cast(), self.len) };
    }
}
