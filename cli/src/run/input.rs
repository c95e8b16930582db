//! Passes the launcher's standard input to a rank that cannot be given it.
//!
//! A chunk is only peeked at, and is taken from the input once the rank has read it. So what the
//! rank leaves stays for the next command. A terminal allows no peeking.

use std::sync::{Arc, mpsc};
use std::{io, thread};

use rankwire_base::os::processes::Process;

use super::link::Sender;
use super::protocol::Request;
use crate::os;
use crate::os::input::Peeker;

pub const CHUNK: usize = 1 << 20;

/// Sends standard input to the agent, one chunk at a time.
pub struct Input {
    peeker: Arc<Peeker>,
    taken: mpsc::Sender<()>,
}

/// Whether a process of the job waits for the input that it was handed.
pub fn is_awaited() -> bool {
    let ids = os::process_tree::descendant_ids().into_iter();
    ids.flat_map(Process::with_id).any(|process| process.reads_our_input())
}

impl Input {
    pub fn start(requests: Sender<Request>) -> io::Result<Self> {
        let peeker = Arc::new(Peeker::new()?);
        let shared = peeker.clone();
        let (taken, was_taken) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            // Reading the terminal from the background now fails, instead of stopping the launcher.
            os::signals::block_in_this_thread(os::signals::SIGTTIN);
            let mut buffer = vec![0; CHUNK];
            while let Some(length) = shared.peek(&mut buffer) {
                requests.send(Request::Input(buffer[..length].to_vec()));
                if was_taken.recv().is_err() {
                    return;
                }
            }
            requests.send(Request::EndOfInput);
        })?;
        Ok(Self { peeker, taken })
    }

    /// The rank has read this much of the last chunk.
    pub fn consume(&self, length: usize, wants_more: bool) {
        self.peeker.consume(length);
        if wants_more {
            let _ = self.taken.send(());
        }
    }
}
