//! The system calls of a socket, and those that Rankwire's base has for every part of it.

use std::{
    io::{self, IoSlice, IoSliceMut},
    net::TcpStream,
};

pub use rankwire_base::os::*;
use rustix::{
    io::Errno,
    net::{self, RecvFlags, SendAncillaryBuffer, SendFlags},
};

/// Why a socket fails is for reading to report, after what has arrived.
#[inline]
pub(crate) fn send(socket: &TcpStream, bytes: &[u8]) -> usize {
    net::send(socket, bytes, SendFlags::NOSIGNAL).unwrap_or(0)
}

pub(crate) fn send_parts(socket: &TcpStream, parts: [&[u8]; 3]) -> usize {
    let no_control = &mut SendAncillaryBuffer::default();
    net::sendmsg(socket, &parts.map(IoSlice::new), no_control, SendFlags::NOSIGNAL).unwrap_or(0)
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

/// Copies as if `source` were another process's.
pub(crate) fn copy_through_kernel(source: &[u8], destination: &mut [u8]) -> io::Result<()> {
    processes::read_memory(
        std::process::id() as i32,
        source.as_ptr().expose_provenance() as u64,
        destination,
    )
}
