//! Sockets on Linux and macOS.

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
    sync::Arc,
};

use tokio::io::{Interest, unix::AsyncFd};

/// Keeps a send to a peer that has gone from raising SIGPIPE.
pub(crate) const NO_SIGNAL: i32 = libc::MSG_NOSIGNAL;

/// A socket that a runtime watches.
pub type Registration<S> = AsyncFd<Arc<S>>;

/// What a runtime can watch.
pub trait Watchable: AsFd + AsRawFd {}

impl<S: AsFd + AsRawFd> Watchable for S {}

/// Registers a socket with the current runtime.
pub fn register<S: Watchable>(socket: Arc<S>, interest: Interest) -> io::Result<Registration<S>> {
    // SAFETY: the socket lends its descriptor for as long as it lives, and the `Arc` keeps it alive.
    Ok(unsafe { AsyncFd::register_with_interest(socket, interest) }?)
}
