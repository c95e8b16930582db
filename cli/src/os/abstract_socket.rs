//! Unix sockets whose names vanish with their owner, so that a killed job leaves no file.

use std::io;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use rankwire_base::os::processes::Process;

/// Listens on `name`. Fails with `AddrInUse` while another socket has that name.
pub fn listen(name: &str) -> io::Result<UnixListener> {
    UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)
}

/// The peer's process, if it is this user's or descends from this one, whoever it runs as.
///
/// An abstract socket has no file permissions, so the listener has to check. A process of another
/// PID namespace may have the id 0.
pub fn trusted_peer(stream: &impl AsRawFd) -> Option<i32> {
    let (id, user) = rankwire_base::os::peer_credentials(stream).ok()?;
    let is_descendant = || Process::lineage(id).any(|it| it.id as u32 == std::process::id());
    (user == rustix::process::geteuid().as_raw() || is_descendant()).then_some(id)
}
