//! Reading a rank's output.

use std::io::{self, PipeReader, PipeWriter};
use std::os::unix::net::UnixStream;

use tokio::net::unix::pipe::Receiver;

use super::files::Owned;

const READ_SIZE: usize = 64 << 10;

/// A pipe for all ranks' output. A socket holds more than a real one, and so is faster.
pub fn wide() -> io::Result<(PipeReader, PipeWriter)> {
    UnixStream::pair().map(|(from, to)| (Owned::from(from).into(), Owned::from(to).into()))
}

pub struct Reader(Receiver);

impl Reader {
    pub fn new(pipe: Owned) -> io::Result<Self> {
        Receiver::from_owned_fd(pipe).map(Self)
    }

    /// Appends to `bytes`, and returns how many. 0 is the end. Cancel safe.
    pub async fn read(&mut self, bytes: &mut Vec<u8>) -> usize {
        while self.0.readable().await.is_ok() {
            match append(bytes, |buffer| self.0.try_read(buffer)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return read.unwrap_or(0),
            }
        }
        0
    }

    /// Likewise, of what has been written already. It asks the pipe itself, since the runtime may not know yet.
    pub async fn read_rest(&mut self, bytes: &mut Vec<u8>) -> usize {
        append(bytes, |buffer| Ok(rustix::io::read(&self.0, buffer)?)).unwrap_or(0)
    }
}

fn append(
    bytes: &mut Vec<u8>,
    read: impl FnOnce(&mut [u8]) -> io::Result<usize>,
) -> io::Result<usize> {
    let mut buffer = [0; READ_SIZE];
    read(&mut buffer).inspect(|&length| bytes.extend_from_slice(&buffer[..length]))
}
