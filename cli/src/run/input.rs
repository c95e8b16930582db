//! Passes the launcher's standard input to a rank that cannot be given it.
//!
//! A chunk is only peeked at, and is taken from the input once the rank has read it. So what the
//! rank leaves stays for the next command. A terminal allows no peeking.

use std::io::{self, IsTerminal, PipeReader, PipeWriter};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rankwire_core::os::processes::Process;
use rustix::fs::{self, FileType, SeekFrom};
use rustix::io::{Errno, pread, read};
use rustix::net::{self, RecvFlags};
use rustix::pipe::{self, SpliceFlags};
use rustix::stdio::stdin;

use super::link::Sender;
use super::protocol::Request;
use crate::os;

pub const CHUNK: usize = 1 << 20;
const RETRY: Duration = Duration::from_millis(100);

/// Sends standard input to the agent, one chunk at a time.
pub struct Input {
    kind: FileType,
    taken: mpsc::Sender<()>,
}

/// False only if the input is this process's terminal, and another job has that.
pub fn is_in_foreground() -> bool {
    rustix::termios::tcgetpgrp(stdin()).map_or(true, |group| group == rustix::process::getpgrp())
}

/// Whether a process of the job waits for the input that it was handed.
pub fn is_awaited() -> bool {
    let ids = os::process_tree::descendant_ids().into_iter();
    ids.flat_map(|id| Process::with_id(id.as_raw_pid())).any(|process| process.reads_our_input())
}

impl Input {
    pub fn start(requests: Sender<Request>) -> io::Result<Self> {
        let (kind, copy) = (FileType::from_raw_mode(fs::fstat(stdin())?.st_mode), io::pipe()?);
        let (taken, was_taken) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            // Reading the terminal from the background now fails, instead of stopping the launcher.
            os::signals::block_in_this_thread(libc::SIGTTIN);
            let mut buffer = vec![0; CHUNK];
            while let Some(length) = peek(kind, &copy, &mut buffer) {
                requests.send(Request::Input(buffer[..length].to_vec()));
                if was_taken.recv().is_err() {
                    return;
                }
            }
            requests.send(Request::EndOfInput);
        })?;
        Ok(Self { kind, taken })
    }

    /// The rank has read this much of the last chunk.
    pub fn consume(&self, length: usize, wants_more: bool) {
        match self.kind {
            FileType::RegularFile => _ = fs::seek(stdin(), SeekFrom::Current(length as i64)),
            FileType::Fifo | FileType::Socket => {
                // If another reader has been quicker, this must not wait for more.
                let there = rustix::io::ioctl_fionread(stdin()).unwrap_or(0);
                let _ = read(stdin(), &mut vec![0; length.min(there as usize)]);
            }
            _ => {}
        }
        if wants_more {
            let _ = self.taken.send(());
        }
    }
}

/// `None` at the end of input. Input that cannot be read, as under `nohup`, has ended too.
fn peek(kind: FileType, copy: &(PipeReader, PipeWriter), buffer: &mut [u8]) -> Option<usize> {
    loop {
        let peeked = match kind {
            FileType::RegularFile => {
                fs::tell(stdin()).and_then(|at| pread(stdin(), &mut *buffer, at))
            }
            FileType::Fifo => pipe::tee(stdin(), &copy.1, CHUNK, SpliceFlags::empty())
                .and_then(|length| read(&copy.0, &mut buffer[..length])),
            FileType::Socket => {
                net::recv(stdin(), &mut *buffer, RecvFlags::PEEK).map(|(length, _)| length)
            }
            _ => read(stdin(), &mut *buffer),
        };
        match peeked {
            Ok(length @ 1..) => return Some(length),
            Err(Errno::INTR | Errno::AGAIN) => thread::sleep(RETRY),
            // The job is in the background, for now.
            Err(Errno::IO) if io::stdin().is_terminal() => thread::sleep(RETRY),
            Ok(0) | Err(_) => return None,
        }
    }
}
