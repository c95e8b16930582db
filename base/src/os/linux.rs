//! What only Linux has.

use std::{
    fs, io,
    os::{
        fd::OwnedFd,
        linux::net::SocketAddrExt,
        unix::{
            fs::MetadataExt,
            net::{SocketAddr, UnixListener, UnixStream},
        },
    },
    path::Path,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use rustix::process::{self, PTracer};
use socket2::Socket;

use super::{Cores, LocalStream, host_name};

fn boot_id() -> Option<String> {
    Some(fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().to_owned())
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

static LAUNCHER: OnceLock<process::Pid> = OnceLock::new();

/// Listens for ranks, and returns the name by which they find it. That is `secret`, and leaves no file.
pub fn listen_for_ranks(secret: &str) -> io::Result<(Socket, String)> {
    let name = format!("rankwire-{secret}");
    Ok((UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?.into(), name))
}

/// Whether the process at the other end is this user's or descends from this one, with its id.
///
/// Anybody can list abstract names, so this decides. A process of another PID namespace may have the id 0.
pub fn vouch_for(stream: &impl std::os::fd::AsRawFd) -> Option<(bool, i32)> {
    let Ok((id, user)) = peer_credentials(stream) else { return Some((false, 0)) };
    let is_descendant =
        || super::processes::Process::lineage(id).any(|it| it.id as u32 == std::process::id());
    Some((user == process::geteuid().as_raw() || is_descendant(), id))
}

/// Connects to `rankwire run`.
pub fn connect_to_launcher(name: &str) -> io::Result<LocalStream> {
    let stream = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    if let Some(launcher) = peer_process(&stream).ok().and_then(process::Pid::from_raw) {
        LAUNCHER.get_or_init(|| launcher);
    }
    Ok(OwnedFd::from(stream).into())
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

/// The process at the other end of a Unix socket, or 0 if it is in another PID namespace.
pub fn peer_process(socket: &impl std::os::fd::AsRawFd) -> io::Result<i32> {
    peer_credentials(socket).map(|(process, _)| process)
}

/// The same, with that process's user.
fn peer_credentials(socket: &impl std::os::fd::AsRawFd) -> io::Result<(i32, u32)> {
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
pub fn lock_name(name: &str) -> io::Result<Box<dyn Send + Sync>> {
    Ok(Box::new(UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?))
}

/// Fills `destination` from `address` in `process`, with one copy by the kernel.
pub fn read_memory(process: i32, mut address: u64, mut destination: &mut [u8]) -> io::Result<()> {
    while !destination.is_empty() {
        let local =
            libc::iovec { iov_base: destination.as_mut_ptr().cast(), iov_len: destination.len() };
        let remote =
            libc::iovec { iov_base: address as *mut libc::c_void, iov_len: destination.len() };
        // SAFETY: the kernel writes only to `destination`, and checks the remote range itself.
        let read = unsafe { libc::process_vm_readv(process, &local, 1, &remote, 1, 0) };
        if read <= 0 {
            return Err(io::Error::last_os_error());
        }
        address += read as u64;
        destination = &mut destination[read as usize..];
    }
    Ok(())
}
