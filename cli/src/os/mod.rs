//! Every system call and all `unsafe` code of the program. Each system has the same modules, with the same names in them.

mod family;
#[cfg(all(target_os = "linux", not(rankwire_portable)))]
mod linux;
#[cfg(any(not(target_os = "linux"), rankwire_portable))]
mod portable;
#[cfg(all(unix, any(not(target_os = "linux"), rankwire_portable)))]
mod posix;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

use std::io::{self, IsTerminal};
use std::path::PathBuf;

#[cfg(all(target_os = "linux", not(rankwire_portable)))]
pub use self::linux::*;
#[cfg(any(not(target_os = "linux"), rankwire_portable))]
pub use self::portable::*;
#[cfg(all(unix, any(not(target_os = "linux"), rankwire_portable)))]
pub use self::posix::*;
#[cfg(unix)]
pub use self::unix::*;
#[cfg(windows)]
pub use self::windows::*;

pub type Pid = i32;

/// For a hardware thread: its own number, and then one that tells its core, its four kinds of cache, its memory node and
/// its socket from the others.
pub type Cpu = [Option<usize>; 8];

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];

    pub fn is_terminal(&self) -> bool {
        match self {
            Self::Stdout => io::stdout().is_terminal(),
            Self::Stderr => io::stderr().is_terminal(),
        }
    }

    /// Those of this process that lead to a terminal.
    pub fn terminals() -> Vec<Self> {
        Self::BOTH.into_iter().filter(Self::is_terminal).collect()
    }
}

/// `None` is no limit.
#[derive(Clone, Copy, Default)]
pub struct Limit {
    pub current: Option<u64>,
    pub maximum: Option<u64>,
}

/// A job of this user's on this host.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct LocalJob {
    pub root: String,
    pub secret: Option<String>,
    pub directory: PathBuf,
}

pub struct Device {
    pub name: String,
    pub is_enabled: bool,
    pub has_carrier: bool,
    pub mtu: Option<u32>,
    pub megabits: Option<u32>,
}
