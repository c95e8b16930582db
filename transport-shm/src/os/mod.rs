//! Every system call of this transport.

#[cfg(any(not(target_os = "linux"), rankwire_portable))]
mod fixed;
#[cfg(all(target_os = "linux", not(rankwire_portable)))]
mod linux;
#[cfg(all(unix, any(not(target_os = "linux"), rankwire_portable)))]
mod posix;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

#[cfg(any(not(target_os = "linux"), rankwire_portable))]
pub use self::fixed::*;
#[cfg(all(target_os = "linux", not(rankwire_portable)))]
pub use self::linux::*;
#[cfg(all(unix, any(not(target_os = "linux"), rankwire_portable)))]
pub use self::posix::*;
#[cfg(unix)]
pub use self::unix::*;
#[cfg(windows)]
pub use self::windows::*;

pub const HUGE_PAGE: usize = 2 << 20;

/// How a peer finds a listening [`Socket`].
pub type Name = [u64; 3];
