//! Letting the kernel merge a burst of small frames into few packets.
//!
//! In a burst the sender turns Nagle's algorithm on, and marks its frames. The receiver acknowledges
//! marked frames as soon as it reads them, which releases those that wait. So they come one round
//! trip after the receiver wants them, whatever becomes of the sending thread.

use std::{
    net::TcpStream,
    time::{Duration, Instant},
};

/// Fewer frames in a row would not make up for the switching.
const SHORTEST: u32 = 3;
/// About what a packet costs its sender. A slower one gains little.
const LONGEST_GAP: Duration = Duration::from_micros(3);

#[derive(Default)]
pub struct Burst {
    /// Small frames since the last large one, or the last look for an answer.
    frames: u32,
    last_sent: Option<Instant>,
    is_merging: bool,
}

impl Burst {
    /// Before a frame is sent. Returns whether it is part of a burst, and so must be marked.
    #[inline]
    pub fn admits(&mut self, socket: &TcpStream, is_small: bool) -> bool {
        let is_prompt = self.last_sent.map(|last| last.elapsed() < LONGEST_GAP);
        if !is_small || is_prompt == Some(false) {
            self.end(socket);
        }
        is_small && is_prompt == Some(true)
    }

    /// After a frame was sent. Merging starts behind a marked one, whose acknowledgement is certain.
    #[inline]
    pub fn count(&mut self, socket: &TcpStream, was_marked: bool) {
        if was_marked && !self.is_merging {
            self.is_merging = socket.set_nodelay(false).is_ok();
        }
        self.frames = self.frames.saturating_add(1);
        self.last_sent = (self.frames >= SHORTEST).then(Instant::now);
    }

    /// Sends what waits.
    #[inline]
    pub fn end(&mut self, socket: &TcpStream) {
        if self.is_merging {
            // This fails only on a socket whose end the reader is about to report.
            let _ = socket.set_nodelay(true);
        }
        *self = Self::default();
    }
}
