//! What Linux and macOS have in common.

use std::{
    fs, io,
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    path::Path,
};

use rustix::process::{self, Resource};
use socket2::{SockRef, Socket};

use super::LocalStream;

pub use std::os::fd::AsFd as AsSocket;

/// The file names of NVIDIA's driver, in the order in which cudarc tries them.
pub const CUDA_DRIVER: &[&str] = &["libcuda.so", "libcuda.so.1"];

/// How to mend a file that is not [private](is_private).
pub const MAKE_PRIVATE: &str = "Run chmod 600 on it";

/// macOS calls its hard limit on descriptors infinite, and refuses more than `OPEN_MAX`.
pub const MOST_DESCRIPTORS: Option<u64> =
    if cfg!(target_os = "macos") { Some(10_240) } else { None };

#[cfg(any(not(target_os = "linux"), rankwire_portable))]
pub(super) fn usable_cores() -> Vec<u16> {
    (0..std::thread::available_parallelism().map_or(1, usize::from) as u16).collect()
}

/// Lets `socket` take a port whose last connections only linger.
pub fn reuse_address(socket: &Socket) -> io::Result<()> {
    socket.set_reuse_address(true)
}

/// Nothing is needed for a refused call to fail at once.
pub fn prepare_to_call(_: &impl AsSocket, _: std::net::SocketAddr) {}

/// Timers are fine enough as they are.
pub fn sharpen_timers() {}

/// Writes without blocking and without raising SIGPIPE. A reader that has no room misses it.
pub fn tell(stream: &impl AsSocket, bytes: impl AsRef<[u8]>) {
    let _ = SockRef::from(stream)
        .send_with_flags(bytes.as_ref(), libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
}

/// The number of a socket's descriptor.
pub fn socket_number(socket: &impl AsSocket) -> i32 {
    std::os::fd::AsRawFd::as_raw_fd(&socket.as_fd())
}

/// Whether an exit handler can count on the other threads.
pub fn threads_still_run() -> bool {
    true
}

/// This host's name, for messages.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Raises the soft limit on descriptors to `wanted` if it is lower, and returns the limit.
pub fn allow_descriptors(wanted: u64) -> u64 {
    let mut limit = process::getrlimit(Resource::Nofile);
    let current = limit.current.unwrap_or(u64::MAX);
    let raised = wanted.min(limit.maximum.or(MOST_DESCRIPTORS).unwrap_or(u64::MAX));
    limit.current = Some(raised);
    if raised > current && process::setrlimit(Resource::Nofile, limit).is_ok() {
        return raised;
    }
    current
}

/// A copy of the socket that this process inherited as `number`, which its children then do not.
///
/// `None` if that is no socket, or is closed on `exec` and so was opened here or adopted before.
pub fn adopt_inherited_socket(number: i32) -> Option<LocalStream> {
    use std::os::fd::FromRawFd;
    // SAFETY: any number may be passed to these calls, which close nothing and take no memory.
    // The copy is a new descriptor, which nothing else owns.
    unsafe {
        let is_inherited_socket =
            libc::fcntl(number, libc::F_GETFD) == 0 && socket_inode(number).is_some();
        if !is_inherited_socket || libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) != 0 {
            return None;
        }
        let copy = libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3);
        (copy >= 0).then(|| LocalStream::from_raw_fd(copy))
    }
}

/// Ends the process at once, without the exit handlers that would wait for peers.
pub fn end_process() -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(1) }
}

/// Has these called round every `fork`: before it, and after it in each of the two processes.
pub fn at_fork(before: extern "C" fn(), in_parent: extern "C" fn(), in_child: extern "C" fn()) {
    // SAFETY: they are functions, so they live as long as the process.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

/// The inode behind the descriptor `number`, if that is a socket.
pub fn socket_inode(number: i32) -> Option<u64> {
    // SAFETY: any number may be passed, and the call writes only `status`.
    unsafe {
        let mut status: libc::stat = std::mem::zeroed();
        (libc::fstat(number, &mut status) == 0 && status.st_mode & libc::S_IFMT == libc::S_IFSOCK)
            .then_some(status.st_ino)
    }
}

/// Lets go of a socket whose owner may yet close its `number`, which therefore stays taken.
pub fn disconnect(number: i32) {
    // SAFETY: the calls take no memory, and `number` stays a descriptor for whoever owns it. The
    // `close` makes room at the limit on descriptors, and a forked child has no other thread.
    unsafe {
        libc::close(number);
        let idle = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM, 0);
        if idle != number {
            libc::dup2(idle, number);
            libc::close(idle);
        }
        libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC);
    }
}

/// Creates a file, and the folders above it, that only this user can read.
pub fn create_private(path: &Path) -> io::Result<fs::File> {
    if let Some(folder) = path.parent() {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    }
    fs::File::options().write(true).create_new(true).mode(0o600).open(path)
}

/// Whether only this user can read the file.
pub fn is_private(path: &Path) -> io::Result<bool> {
    Ok(fs::metadata(path)?.mode() & 0o077 == 0)
}

/// Starts a thread that takes none of the signals that are sent to the process.
///
/// They are the program's: it may block one in its own threads, to collect it with `sigwait`.
pub fn spawn_thread(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    use libc::{SIGBUS, SIGFPE, SIGILL, SIGPROF, SIGSEGV, SIGSYS, SIGTRAP};
    // SAFETY: zeroes are a valid `sigset_t`, and the calls touch only these two.
    let former = unsafe {
        let [mut blocked, mut former]: [libc::sigset_t; 2] = std::mem::zeroed();
        libc::sigfillset(&mut blocked);
        // These concern the thread that they come to.
        for signal in [SIGBUS, SIGFPE, SIGILL, SIGPROF, SIGSEGV, SIGSYS, SIGTRAP] {
            libc::sigdelset(&mut blocked, signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut former);
        former
    };
    // The thread inherits the mask, so there is no moment at which it lacks it.
    let spawned = std::thread::Builder::new().name(name.into()).spawn(work);
    // SAFETY: the call only reads `former`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &former, std::ptr::null_mut()) };
    spawned.map(drop)
}

/// Whether `error` says that the process has no descriptor left.
pub fn is_out_of_descriptors(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EMFILE)
}
