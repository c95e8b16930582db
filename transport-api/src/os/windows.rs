//! Sockets on Windows.

use std::{
    future::poll_fn,
    io::{self, IoSlice, IoSliceMut, Read, Write},
    mem::{self, ManuallyDrop},
    net::TcpStream,
    os::windows::io::{AsRawSocket, AsSocket, FromRawSocket},
    sync::Arc,
    task::{Context, Poll},
};

use tokio::io::Interest;

/// Why a socket fails is for reading to report, after what has arrived.
pub(crate) fn send(mut socket: &TcpStream, bytes: &[u8]) -> usize {
    socket.write(bytes).unwrap_or(0)
}

pub(crate) fn send_parts(mut socket: &TcpStream, parts: [&[u8]; 3]) -> usize {
    socket.write_vectored(&parts.map(IoSlice::new)).unwrap_or(0)
}

/// 0 if nothing has arrived. The end of the stream is an error.
pub(crate) fn receive(mut socket: &TcpStream, buffer: &mut [u8]) -> io::Result<usize> {
    received(socket.read(buffer))
}

pub(crate) fn receive_parts(mut socket: &TcpStream, parts: [&mut [u8]; 2]) -> io::Result<usize> {
    received(socket.read_vectored(&mut parts.map(IoSliceMut::new)))
}

fn received(outcome: io::Result<usize>) -> io::Result<usize> {
    match outcome {
        Ok(0) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "end of stream")),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
        outcome => outcome,
    }
}

/// What a runtime can watch.
pub trait Watchable: AsSocket {}

impl<S: AsSocket> Watchable for S {}

/// A socket that a runtime watches, with those methods of tokio's `AsyncFd` that Rankwire uses.
pub struct Registration<S> {
    /// The same socket, of whatever kind. It is only polled, and never closed through this.
    view: ManuallyDrop<tokio::net::TcpStream>,
    socket: Arc<S>,
}

/// Says that a socket was ready.
pub struct Readiness<'a>(&'a tokio::net::TcpStream, Interest);

/// Registers a socket with the current runtime.
pub fn register<S: Watchable>(socket: Arc<S>, _: Interest) -> io::Result<Registration<S>> {
    // SAFETY: the socket stays open while the `Arc` lives, and the view is given up without closing it. Registering a
    // socket with mio fails only if the runtime is gone, and that leaves nothing that uses the socket.
    let view = unsafe { TcpStream::from_raw_socket(socket.as_socket().as_raw_socket()) };
    Ok(Registration { view: ManuallyDrop::new(tokio::net::TcpStream::from_std(view)?), socket })
}

impl<S> Registration<S> {
    /// The socket.
    pub fn get_ref(&self) -> &Arc<S> {
        &self.socket
    }

    /// Ready once the socket is readable.
    pub fn poll_read_ready(&self, context: &mut Context<'_>) -> Poll<io::Result<Readiness<'_>>> {
        self.view.poll_read_ready(context).map_ok(|()| Readiness(&self.view, Interest::READABLE))
    }

    /// Ready once it is writable.
    pub fn poll_write_ready(&self, context: &mut Context<'_>) -> Poll<io::Result<Readiness<'_>>> {
        self.view.poll_write_ready(context).map_ok(|()| Readiness(&self.view, Interest::WRITABLE))
    }

    /// Repeats a read until it would not block.
    pub async fn async_io<T>(
        &self,
        _: Interest,
        mut read: impl FnMut(&Arc<S>) -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            let mut readiness = poll_fn(|context| self.poll_read_ready(context)).await?;
            match read(&self.socket) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => readiness.clear_ready(),
                outcome => return outcome,
            }
        }
    }
}

impl Readiness<'_> {
    /// Waits for it anew. mio polls a socket again only once a call on it has been refused.
    pub fn clear_ready(&mut self) {
        let _ = self.0.try_io(self.1, || Err::<(), _>(io::ErrorKind::WouldBlock.into()));
    }
}

impl<S> Drop for Registration<S> {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        mem::forget(unsafe { ManuallyDrop::take(&mut self.view) }.into_std());
    }
}
