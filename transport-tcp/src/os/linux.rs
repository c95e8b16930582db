//! What only Linux tells of a connection.

use std::{net::TcpStream, os::fd::AsRawFd};

use super::Progress;

/// Whatever the kernel does not tell is zero.
pub fn progress(socket: &TcpStream) -> Progress {
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the structure holds only integers, and the kernel writes at most `len` bytes of it.
    let info = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let place = (&raw mut info).cast();
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut len);
        info
    };
    let in_flight = info.tcpi_unacked as usize * info.tcpi_snd_mss as usize;
    Progress {
        queued: info.tcpi_notsent_bytes as usize + in_flight,
        delivered: info.tcpi_bytes_acked,
        rate: info.tcpi_delivery_rate,
    }
}

/// Acknowledges what has been read now, and not up to 40 ms later.
pub fn acknowledge(socket: &TcpStream) {
    // The acknowledgement then merely comes later.
    let _ = rustix::net::sockopt::set_tcp_quickack(socket, true);
}

/// The longest UDP payload that the route to `remote` may carry.
#[cfg(feature = "quic")]
pub fn longest_datagram(remote: std::net::SocketAddr) -> Option<u32> {
    use rustix::net::sockopt::{ip_mtu, ipv6_mtu};
    let route = crate::interfaces::route_to(remote).ok()?;
    let (mtu, headers) = if remote.is_ipv4() { (ip_mtu(route), 28) } else { (ipv6_mtu(route), 48) };
    mtu.ok()?.checked_sub(headers)
}

/// The length of a full segment.
pub fn segment_size(socket: &TcpStream) -> Option<u32> {
    socket2::SockRef::from(socket).tcp_mss().ok()
}
