//! Unix sockets whose names vanish with their owner, so that a killed job leaves no file.

use std::io;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

/// Listens on `name`. Fails with `AddrInUse` while another socket has that name.
pub fn listen(name: &str) -> io::Result<UnixListener> {
    UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)
}

/// An abstract socket has no file permissions, so the listener has to check its peers.
pub fn peer_is_same_user(stream: impl AsFd) -> bool {
    rustix::net::sockopt::socket_peercred(stream)
        .is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}
