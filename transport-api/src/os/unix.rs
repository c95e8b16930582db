//! Sockets on Linux and macOS.

use std::{
    io::{self, IoSlice, IoSliceMut},
    net::TcpStream,
    os::fd::{AsFd, AsRawFd},
    sync::Arc,
};

use rustix::{
    io::Errno,
    net::{self, RecvFlags, SendAncillaryBuffer, SendFlags},
};
use tokio::io::{Interest, unix::AsyncFd};

const NO_SIGNAL: SendFlags = SendFlags::from_bits_retain(libc::MSG_NOSIGNAL as u32);

/// Why a socket fails is for reading to report, after what has arrived.
#[inline]
pub(crate) fn send(socket: &TcpStream, bytes: &[u8]) -> usize {
    net::send(socket, bytes, NO_SIGNAL).unwrap_or(0)
}

pub(crate) fn send_parts(socket: &TcpStream, parts: [&[u8]; 3]) -> usize {
    let no_control = &mut SendAncillaryBuffer::default();
    net::sendmsg(socket, &parts.map(IoSlice::new), no_control, NO_SIGNAL).unwrap_or(0)
}

/// 0 if nothing has arrived. The end of the stream is an error.
#[inline]
pub(crate) fn receive(socket: &TcpStream, buffer: &mut [u8]) -> io::Result<usize> {
    received(net::recv(socket, buffer, RecvFlags::empty()).map(|(len, _)| len))
}

pub(crate) fn receive_parts(socket: &TcpStream, parts: [&mut [u8]; 2]) -> io::Result<usize> {
    received(rustix::io::readv(socket, &mut parts.map(IoSliceMut::new)))
}

fn received(outcome: Result<usize, Errno>) -> io::Result<usize> {
    match outcome {
        Ok(0) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "end of stream")),
        Ok(len) => Ok(len),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Err(error) => Err(error.into()),
    }
}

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
