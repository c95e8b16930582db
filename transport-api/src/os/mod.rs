//! The system calls of a socket, and those that Rankwire's base has for every part of it.

#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

use std::{io, net::SocketAddr};

pub use rankwire_base::os::*;
use tokio::net::{TcpSocket, TcpStream};

#[cfg(unix)]
pub use self::unix::*;
#[cfg(windows)]
pub use self::windows::*;

/// Calls `address`.
pub async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    prepare_to_call(&socket, address);
    socket.connect(address).await
}

/// Copies as if `source` were another process's.
pub(crate) fn copy_through_kernel(source: &[u8], destination: &mut [u8]) -> io::Result<()> {
    read_memory(std::process::id() as i32, source.as_ptr().expose_provenance() as u64, destination)
}
