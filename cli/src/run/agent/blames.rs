//! The socket of `RANKWIRE_LAUNCHER`, where a rank says which others made its calls fail.
//!
//! A rank writes `rank R`, and later `blames K`, a line each. It exits when its connection closes,
//! so none is closed while the rank still has it open, whatever the rank writes.

use std::collections::HashMap;
use std::future::poll_fn;
use std::io::{self, Read};
use std::task::Poll;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};

use crate::os::abstract_socket;
use crate::run::token;

/// Longer than any line of the protocol.
const MAX_LINE: usize = 64;
/// At least what a socket's buffer holds. Reading stops there, in case a rank writes without end.
const MAX_READ: u64 = 1 << 20;
const CANNOT_ACCEPT: &str = "cannot accept a rank's connection; check `ulimit -n`";

pub struct Blames {
    socket_name: String,
    listener: UnixListener,
    connections: Vec<Connection>,
    ledger: Ledger,
}

struct Connection {
    stream: UnixStream,
    rank: Option<usize>,
    line: Vec<u8>,
    at_end: bool,
}

struct Ledger {
    size: usize,
    by_accuser: HashMap<usize, Vec<usize>>,
}

impl Blames {
    pub fn listen(size: usize) -> Result<Self> {
        let socket_name = format!("rankwire-{}", token::random_hex::<16>()?);
        let listener =
            abstract_socket::listen(&socket_name).context("cannot listen for the ranks")?;
        listener.set_nonblocking(true)?;
        let ledger = Ledger { size, by_accuser: HashMap::new() };
        Ok(Self {
            socket_name,
            listener: UnixListener::from_std(listener)?,
            connections: Vec::new(),
            ledger,
        })
    }

    pub fn socket_name(&self) -> &str {
        &self.socket_name
    }

    /// Waits until there is something to accept or read, and does so. Cancel safe.
    pub async fn serve(&mut self) -> Result<()> {
        poll_fn(|context| {
            if let Poll::Ready((stream, _)) = self.listener.poll_accept(context)? {
                self.admit(stream);
                return Poll::Ready(Ok(()));
            }
            let mut progress = Poll::Pending;
            for connection in self.connections.iter_mut().filter(|connection| !connection.at_end) {
                if connection.stream.poll_read_ready(context)?.is_ready() {
                    let mut bytes = Vec::new();
                    let stream = &connection.stream;
                    let end =
                        stream.try_io(Interest::READABLE, || read_available(stream, &mut bytes));
                    connection.receive(bytes, end, &mut self.ledger);
                    progress = Poll::Ready(io::Result::Ok(()));
                }
            }
            progress
        })
        .await
        .context(CANNOT_ACCEPT)
    }

    /// The ranks that `rank` has blamed, up to the last thing it wrote before it exited. This asks
    /// the sockets themselves, since the runtime may not know yet that they are readable.
    pub fn take(&mut self, rank: usize) -> Result<Vec<usize>> {
        loop {
            match SockRef::from(&self.listener).accept() {
                Ok((socket, _)) => {
                    socket.set_nonblocking(true)?;
                    self.admit(UnixStream::from_std(socket.into())?);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(error).context(CANNOT_ACCEPT),
            }
        }
        for connection in &mut self.connections {
            if connection.rank.is_none_or(|owner| owner == rank) {
                let mut bytes = Vec::new();
                let end = read_available(&connection.stream, &mut bytes);
                connection.receive(bytes, end, &mut self.ledger);
            }
        }
        Ok(self.ledger.by_accuser.remove(&rank).unwrap_or_default())
    }

    fn admit(&mut self, stream: UnixStream) {
        self.connections.retain(|connection| !connection.is_abandoned());
        if abstract_socket::peer_is_same_user(&stream) {
            self.connections.push(Connection {
                stream,
                rank: None,
                line: Vec::new(),
                at_end: false,
            });
        }
    }
}

/// Appends to `bytes`, and returns whether the stream has ended, or `WouldBlock`.
fn read_available(stream: &UnixStream, bytes: &mut Vec<u8>) -> io::Result<bool> {
    let length = (&*SockRef::from(stream)).take(MAX_READ).read_to_end(bytes)?;
    Ok((length as u64) < MAX_READ)
}

impl Connection {
    fn receive(&mut self, bytes: Vec<u8>, end: io::Result<bool>, ledger: &mut Ledger) {
        self.at_end = end.unwrap_or_else(|error| error.kind() != io::ErrorKind::WouldBlock);
        for byte in bytes {
            if byte == b'\n' {
                self.interpret_line(ledger);
                self.line.clear();
            } else if self.line.len() < MAX_LINE {
                self.line.push(byte);
            }
        }
    }

    /// Ignores a line that it does not know, which may come from a newer library.
    fn interpret_line(&mut self, ledger: &mut Ledger) -> Option<()> {
        let (word, number) = str::from_utf8(&self.line).ok()?.split_once(' ')?;
        let number = number.parse().ok().filter(|&rank| rank < ledger.size)?;
        match (word, self.rank) {
            ("rank", None) => self.rank = Some(number),
            ("blames", Some(accuser)) if accuser != number => {
                let blamed = ledger.by_accuser.entry(accuser).or_default();
                if !blamed.contains(&number) {
                    blamed.push(number);
                }
            }
            _ => {}
        }
        Some(())
    }

    /// End of file alone does not tell: the rank may have shut down only its writing half.
    fn is_abandoned(&self) -> bool {
        let mut probe = [PollFd::new(&self.stream, PollFlags::empty())];
        self.at_end
            && poll(&mut probe, Some(&Timespec::default())).is_ok()
            && probe[0].revents().contains(PollFlags::HUP)
    }
}
