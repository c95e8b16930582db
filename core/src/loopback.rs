//! The link from a rank to itself.

use std::{collections::VecDeque, io, task::Waker};

use rankwire_transport_api::{
    frame::Header,
    link::{Arrival, Link, Sent},
    span::Span,
};

const LARGEST_FRAME: usize = 64 << 10;
const MOST_FRAMES: usize = 16;

/// A short queue of frames, so that a rank's messages to itself follow the same rules as any other.
#[derive(Default)]
pub(crate) struct Loopback {
    frames: VecDeque<(Header, Vec<u8>)>,
    consumed: usize,
    waker: Option<Waker>,
}

impl Link for Loopback {
    fn send(&mut self, header: Header, prefix: &[u8], body: &[u8]) -> Sent {
        if self.frames.len() == MOST_FRAMES {
            return Sent::Full;
        }
        let body = &body[..body.len().min(LARGEST_FRAME)];
        self.frames.push_back((header, [prefix, body].concat()));
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
        Sent::Accepted(body.len())
    }

    fn peek(&mut self) -> io::Result<Option<Arrival>> {
        Ok(self.frames.front().map(|(header, payload)| Arrival {
            header: *header,
            consumed: self.consumed,
            remaining: payload.len() - self.consumed,
        }))
    }

    fn payload(&mut self) -> io::Result<Span<'_>> {
        Ok(self.frames.front().map_or(&[][..], |(_, payload)| &payload[self.consumed..]).into())
    }

    fn consume(&mut self, len: usize) {
        self.consumed += len;
        if self.frames.pop_front_if(|(_, payload)| payload.len() == self.consumed).is_some() {
            self.consumed = 0;
        }
    }

    fn arm(&mut self, waker: &Waker, room: bool) {
        if room || !self.frames.is_empty() {
            waker.wake_by_ref();
        } else {
            self.waker = Some(waker.clone());
        }
    }

    fn disarm(&mut self) {
        self.waker = None;
    }

    fn peek_nanos(&self) -> u32 {
        30
    }
}
