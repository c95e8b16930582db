//! What differs between operating systems, behind the same names.
//!
//! A build has `unix` or `windows`, and `linux` or `portable`. With `--cfg rankwire_portable`, Linux takes the latter too.

#[cfg(all(target_os = "linux", not(rankwire_portable)))]
mod linux;
#[cfg(any(not(target_os = "linux"), rankwire_portable))]
mod portable;
pub mod processes;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

use serde::{Deserialize, Serialize};

#[cfg(all(target_os = "linux", not(rankwire_portable)))]
pub use self::linux::*;
#[cfg(any(not(target_os = "linux"), rankwire_portable))]
pub use self::portable::*;
#[cfg(unix)]
pub use self::unix::*;
#[cfg(windows)]
pub use self::windows::*;

/// A connection within the host. It is only read and written, so any kind of stream socket may be behind it.
pub type LocalStream = std::net::TcpStream;

/// An operating system, as far as its peers must tell it from others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum System {
    /// It acknowledges TCP segments on request, and lets a port be reserved for another socket.
    Linux,
    /// macOS, or anything else that is held to POSIX.
    Posix,
    /// Its firewall drops calls to a new program.
    Windows,
}

impl System {
    /// This one.
    pub const OWN: Self = if cfg!(windows) {
        Self::Windows
    } else if cfg!(all(target_os = "linux", not(rankwire_portable))) {
        Self::Linux
    } else {
        Self::Posix
    };
}

/// Has `handler` called when the process exits normally. On Windows, `std::process::exit` ends all other threads first.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: `handler` is a function, so it lives as long as the process.
    unsafe { libc::atexit(handler) };
}

/// What to do if Windows' firewall is in the way.
pub const WINDOWS_FIREWALL_RULE: &str = "On each Windows host, run as an administrator: \
    netsh advfirewall firewall add rule name=Rankwire dir=in action=allow remoteip=localsubnet program=\"FULL PATH OF THE PROGRAM\"";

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
