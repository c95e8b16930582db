//! Everything in this crate that is particular to Linux.

pub mod processes;

use std::{
    fs, io,
    os::{
        linux::net::SocketAddrExt,
        unix::{
            fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
            net::{SocketAddr, UnixStream},
        },
    },
    path::Path,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use rustix::process::{self, PTracer, Resource};
use serde::{Deserialize, Serialize};

/// The cores that a rank may use.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Cores {
    /// The running kernel, which containers share.
    pub machine: String,
    /// The CPUs in its affinity mask.
    pub allowed: Vec<u16>,
    /// The control group, and how many cores' worth of time it gets, if that is limited.
    pub quota: Option<(String, usize)>,
}

fn boot_id() -> Option<String> {
    Some(fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().to_owned())
}

/// This host's name, for messages.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The running kernel and its network namespace, as far as `/proc` tells. No name enters.
pub fn host_identity() -> String {
    let network = fs::metadata("/proc/self/ns/net").map_or(0, |namespace| namespace.ino());
    format!("{}/{network}", boot_id().unwrap_or_default())
}

/// The cores that this process may use.
pub fn cores() -> Cores {
    let mask = rustix::thread::sched_getaffinity(None).unwrap_or_default();
    let allowed = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&core| mask.is_set(core));
    let machine = boot_id().unwrap_or_else(host_name);
    Cores { machine, allowed: allowed.map(|core| core as u16).collect(), quota: quota() }
}

/// The tightest CPU quota on this process's control group or its ancestors.
fn quota() -> Option<(String, usize)> {
    let read = |folder: &Path, file| fs::read_to_string(folder.join(file)).ok();
    let limit_of = |folder: &Path| {
        let version_1 =
            || Some(read(folder, "cpu.cfs_quota_us")? + &read(folder, "cpu.cfs_period_us")?);
        let text = read(folder, "cpu.max").or_else(version_1)?;
        let mut numbers = text.split_whitespace().map(str::parse::<usize>);
        let cores = numbers.next()?.ok()?.checked_div(numbers.next()?.ok()?)?;
        // Containers all see their own group as the root, so its path would not tell them apart.
        Some((fs::metadata(folder).ok()?.ino().to_string(), cores))
    };
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let limits = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let mount = match controllers {
            "" => Path::new("/sys/fs/cgroup"),
            _ if controllers.split(',').any(|name| name == "cpu") => {
                Path::new("/sys/fs/cgroup/cpu")
            }
            _ => return None,
        };
        let folders = Path::new(path.trim_start_matches('/')).ancestors();
        folders.filter_map(|folder| limit_of(&mount.join(folder))).min_by_key(|limit| limit.1)
    });
    limits.min_by_key(|limit| limit.1)
}

/// Raises the soft limit on descriptors to `wanted` if it is lower, and returns the limit.
pub fn allow_descriptors(wanted: u64) -> u64 {
    let mut limit = process::getrlimit(Resource::Nofile);
    let current = limit.current.unwrap_or(u64::MAX);
    let raised = wanted.min(limit.maximum.unwrap_or(u64::MAX));
    limit.current = Some(raised);
    if raised > current && process::setrlimit(Resource::Nofile, limit).is_ok() {
        return raised;
    }
    current
}

static LAUNCHER: OnceLock<process::Pid> = OnceLock::new();

/// Connects to `rankwire run`.
pub fn connect_to_launcher(name: &str) -> io::Result<UnixStream> {
    let stream = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    if let Ok(launcher) = socket_peer(&stream) {
        LAUNCHER.get_or_init(|| launcher);
    }
    Ok(stream)
}

/// Lets the processes that `rankwire run` has started read this one's memory, and so trace it.
///
/// Only Yama's scope 1 both forbids that to siblings and allows this exception. Returns whether
/// this call has made it.
pub fn let_launched_processes_read() -> bool {
    static IS_ASKED: AtomicBool = AtomicBool::new(false);
    let Some(&launcher) = LAUNCHER.get().filter(|_| !IS_ASKED.swap(true, Relaxed)) else {
        return false;
    };
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    scope.map_or(true, |scope| scope.trim() == "1")
        && process::set_ptracer(PTracer::ProcessID(launcher)).is_ok()
}

fn socket_peer(stream: &UnixStream) -> io::Result<process::Pid> {
    let pid = peer_process(stream)?;
    process::Pid::from_raw(pid).ok_or_else(|| io::ErrorKind::NotFound.into())
}

/// The process at the other end of a Unix socket, or 0 if it is in another PID namespace.
pub fn peer_process(socket: &impl std::os::fd::AsRawFd) -> io::Result<i32> {
    peer_credentials(socket).map(|(process, _)| process)
}

/// The same, with that process's user.
pub fn peer_credentials(socket: &impl std::os::fd::AsRawFd) -> io::Result<(i32, u32)> {
    // rustix's wrapper cannot represent the pid 0.
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of::<libc::ucred>() as libc::socklen_t;
    // SAFETY: `peer` is the structure that SO_PEERCRED fills, and `len` is its size.
    let status = unsafe {
        let peer = (&raw mut peer).cast();
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, peer, &mut len)
    };
    if status == 0 { Ok((peer.pid, peer.uid)) } else { Err(io::Error::last_os_error()) }
}

/// Holds `name` on this host until the result is dropped. Fails with `AddrInUse` if it is held.
pub fn lock_name(name: &str) -> io::Result<std::os::unix::net::UnixListener> {
    std::os::unix::net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)
}

/// A copy of the socket that this process inherited as `number`, which its children then do not.
///
/// `None` if that is no socket, or is closed on `exec` and so was opened here or adopted before.
pub fn adopt_inherited_socket(number: i32) -> Option<UnixStream> {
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
        (copy >= 0).then(|| UnixStream::from_raw_fd(copy))
    }
}

/// Writes without blocking and without raising SIGPIPE. A reader that has no room misses it.
pub fn tell(stream: &impl std::os::fd::AsFd, bytes: impl AsRef<[u8]>) {
    use rustix::net::SendFlags;
    let _ = rustix::net::send(stream, bytes.as_ref(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
}

/// Ends the process at once, without the exit handlers that would wait for peers.
pub fn end_process() -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(1) }
}

/// Has `handler` called when the process exits normally.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: `handler` is a function, so it lives as long as the process.
    unsafe { libc::atexit(handler) };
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
        let idle = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
        if idle != number {
            libc::dup3(idle, number, libc::O_CLOEXEC);
            libc::close(idle);
        }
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
pub fn is_private(file: &fs::Metadata) -> bool {
    file.mode() & 0o077 == 0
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
