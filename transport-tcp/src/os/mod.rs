//! Every system call of this crate that the standard library lacks.

#[cfg(all(target_os = "linux", not(rankwire_portable)))]
mod linux;
#[cfg(any(not(target_os = "linux"), rankwire_portable))]
mod portable;

use std::net::TcpStream;

#[cfg(all(target_os = "linux", not(rankwire_portable)))]
pub use self::linux::*;
#[cfg(any(not(target_os = "linux"), rankwire_portable))]
pub use self::portable::*;

/// How a connection's sending side is doing.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    /// Bytes that the peer has yet to acknowledge, sent or not.
    pub queued: usize,
    /// Bytes that it has acknowledged.
    pub delivered: u64,
    /// The kernel's latest measurement, in bytes per second.
    pub rate: u64,
}

/// Bytes that have arrived, and have not been read.
#[cfg(unix)]
pub fn unread(socket: &TcpStream) -> usize {
    rustix::io::ioctl_fionread(socket).map_or(0, |len| len as usize)
}

#[cfg(windows)]
pub fn unread(socket: &TcpStream) -> usize {
    use windows_sys::Win32::Networking::WinSock::{FIONREAD, ioctlsocket};
    let mut len = 0;
    // SAFETY: the call writes only the length.
    unsafe {
        ioctlsocket(
            std::os::windows::io::AsRawSocket::as_raw_socket(socket) as usize,
            FIONREAD,
            &mut len,
        )
    };
    len as usize
}
