//! Payload that arrived while the future that wants it was not being polled.

use std::io;

use crate::link::{Arrival, Link};

/// Bytes of a message or a pipe, and where in it they belong.
pub(crate) struct Piece {
    pub offset: u64,
    pub bytes: Vec<u8>,
}

impl Piece {
    /// Takes what has arrived of the head frame, whose payload starts at `offset`.
    pub fn take(link: &mut dyn Link, arrival: &Arrival, offset: u64) -> io::Result<Self> {
        let bytes = link.payload()?.to_vec();
        link.consume(bytes.len());
        Ok(Self { offset: offset.saturating_add(arrival.consumed as u64), bytes })
    }

    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.bytes.len() as u64)
    }
}
