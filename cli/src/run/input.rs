//! Reads the launcher's standard input on behalf of rank 0.

use std::io::{self, IsTerminal};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::Signal;

use super::link::Sender;
use super::protocol::Request;
use crate::os;

const CHUNK: usize = 64 << 10;
const RETRY: Duration = Duration::from_millis(100);

/// Sends standard input to the agent, one chunk at a time.
pub struct Input {
    taken: mpsc::Sender<()>,
}

impl Input {
    pub fn start(requests: Sender<Request>) -> io::Result<Self> {
        let (taken, was_taken) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            // Reading the terminal from the background now fails, instead of stopping the launcher.
            os::signals::block_in_this_thread(Signal::TTIN);
            while let Some(chunk) = read_chunk() {
                requests.send(Request::Input(chunk));
                if was_taken.recv().is_err() {
                    return;
                }
            }
            requests.send(Request::EndOfInput);
        })?;
        Ok(Self { taken })
    }

    /// Rank 0 has the last chunk, so the next may be read.
    pub fn chunk_taken(&self) {
        let _ = self.taken.send(());
    }
}

/// `None` at the end of input. Input that cannot be read, as under `nohup`, has ended too.
fn read_chunk() -> Option<Vec<u8>> {
    let mut chunk = vec![0; CHUNK];
    loop {
        match rustix::io::read(io::stdin(), &mut chunk) {
            Ok(length @ 1..) => {
                chunk.truncate(length);
                return Some(chunk);
            }
            Err(Errno::INTR | Errno::AGAIN) => thread::sleep(RETRY),
            // The job is in the background, for now.
            Err(Errno::IO) if io::stdin().is_terminal() => thread::sleep(RETRY),
            Ok(0) | Err(_) => return None,
        }
    }
}
