//! Standard input: its terminal, and looking at it without taking from it.

use std::io::{self, IsTerminal, PipeReader, PipeWriter};
use std::thread;
use std::time::Duration;

use rustix::fs::{self, FileType, SeekFrom};
use rustix::io::{Errno, pread, read};
use rustix::net::{self, RecvFlags};
use rustix::stdio::stdin;
use rustix::termios::{self, OptionalActions, Termios};

use super::files;
use crate::os;

const RETRY: Duration = Duration::from_millis(100);

/// False only if the input is this process's terminal, and another job has that.
pub fn is_in_foreground() -> bool {
    termios::tcgetpgrp(stdin()).map_or(true, |group| group == rustix::process::getpgrp())
}

/// A terminal's modes, such as echo.
pub struct Modes(Termios);

impl Modes {
    pub fn save() -> Option<Self> {
        termios::tcgetattr(stdin()).ok().map(Self)
    }

    pub fn restore(self) {
        if is_in_foreground() {
            let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.0);
        }
    }
}

pub struct Peeker {
    kind: FileType,
    /// A pipe is peeked at by copying from it to another.
    copy: (PipeReader, PipeWriter),
}

impl Peeker {
    pub fn new() -> io::Result<Self> {
        Ok(Self { kind: FileType::from_raw_mode(fs::fstat(stdin())?.st_mode), copy: io::pipe()? })
    }

    /// `None` at the end of input. Input that cannot be read, as under `nohup`, has ended too.
    pub fn peek(&self, buffer: &mut [u8]) -> Option<usize> {
        loop {
            let peeked = match self.kind {
                FileType::RegularFile => {
                    fs::tell(stdin()).and_then(|at| pread(stdin(), &mut *buffer, at))
                }
                FileType::Fifo => os::peek_at_pipe(&self.copy, buffer),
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

    /// Takes `length` bytes that have been peeked at.
    pub fn consume(&self, length: usize) {
        match self.kind {
            FileType::RegularFile => _ = fs::seek(stdin(), SeekFrom::Current(length as i64)),
            FileType::Fifo if !os::PEEKS_AT_PIPES => {}
            // If another reader has been quicker, this must not wait for more.
            FileType::Fifo | FileType::Socket => {
                _ = read(stdin(), &mut vec![0; length.min(files::unread(stdin()))])
            }
            _ => {}
        }
    }
}
