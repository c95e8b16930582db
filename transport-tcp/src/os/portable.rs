//! Other systems are asked nothing. Rails then share by the room in their sockets, and QUIC probes for its MTU.

use std::net::TcpStream;

use super::Progress;

pub fn progress(_: &TcpStream) -> Progress {
    Progress::default()
}

/// No peer sends a burst to this system.
pub fn acknowledge(_: &TcpStream) {}

/// macOS sends no datagram of over 9 KiB.
#[cfg(feature = "quic")]
pub fn longest_datagram(remote: std::net::SocketAddr) -> Option<u32> {
    remote.ip().to_canonical().is_loopback().then_some(9000)
}

pub fn segment_size(_: &TcpStream) -> Option<u32> {
    None
}
