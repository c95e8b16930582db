//! Reading a rank's output. An anonymous pipe can only be read by a thread that blocks.

use std::{
    fs::File,
    io::{self, Read},
    thread,
    time::Duration,
};

use tokio::sync::mpsc;

use super::files::Owned;

pub use std::io::pipe as wide;

const READ_SIZE: usize = 64 << 10;
/// Once the job's processes are gone, a pipe ends at once, unless it was handed to a stranger.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct Reader(mpsc::Receiver<Vec<u8>>);

impl Reader {
    pub fn new(pipe: Owned) -> io::Result<Self> {
        let (mut pipe, (sender, receiver)) = (File::from(pipe), mpsc::channel(1));
        thread::Builder::new().spawn(move || {
            let mut buffer = vec![0; READ_SIZE];
            while let Ok(length @ 1..) = pipe.read(&mut buffer)
                && sender.blocking_send(buffer[..length].to_vec()).is_ok()
            {}
        })?;
        Ok(Self(receiver))
    }

    /// Appends to `bytes`, and returns how many. 0 is the end. Cancel safe.
    pub async fn read(&mut self, bytes: &mut Vec<u8>) -> usize {
        self.0
            .recv()
            .await
            .inspect(|read| bytes.extend_from_slice(read))
            .map_or(0, |read| read.len())
    }

    /// Likewise, of what has been written already.
    pub async fn read_rest(&mut self, bytes: &mut Vec<u8>) -> usize {
        tokio::time::timeout(PATIENCE, self.read(bytes)).await.unwrap_or(0)
    }
}
