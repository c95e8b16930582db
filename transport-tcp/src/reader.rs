//! Reading frames: small ones in batches, and bulk payload straight into the caller's memory.

use std::{io, mem};

use rankwire_transport_api::{frame::WHOLE_FRAME, link::Arrival, stream::Stream};

use crate::{
    os,
    wire::{PADDED, PREAMBLE, Preamble, lead, no_frame},
};

/// Read at a frame's start. More would copy more of a bulk payload twice.
const BATCH: usize = 2 * WHOLE_FRAME;
/// Payload that is used where it lies is read in runs that stay in the cache.
const LONGEST_RUN: usize = 256 << 10;

pub struct Reader {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    head: Option<Arrival>,
    /// Whether nothing was read since the last acknowledgement that was asked for.
    has_acknowledged: bool,
}

impl Reader {
    pub fn new() -> Self {
        Self { buffer: vec![0; BATCH], start: 0, end: 0, head: None, has_acknowledged: false }
    }

    fn buffered(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    /// Reads until `len` bytes are buffered, or none are left to read.
    fn fill(&mut self, stream: &mut Stream, len: usize) -> io::Result<()> {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        if self.buffer.len() < len {
            self.buffer.resize(len, 0);
        }
        self.has_acknowledged = false;
        self.end += stream.read(&mut self.buffer[self.end..len])?;
        Ok(())
    }

    /// The next frame among the buffered bytes, once enough of it is there.
    fn parse(&self) -> io::Result<Option<Arrival>> {
        let Some((preamble, payload)) = self.buffered().split_at_checked(PREAMBLE) else {
            return Ok(None);
        };
        let preamble: Preamble = bytemuck::pod_read_unaligned(preamble);
        let len = preamble.len().ok_or_else(no_frame)?;
        let arrival = Arrival { header: preamble.header, consumed: 0, remaining: len };
        let needed = if len > WHOLE_FRAME { lead(len) - PREAMBLE } else { len };
        Ok((needed <= payload.len()).then_some(arrival))
    }

    pub fn peek(&mut self, stream: &mut Stream) -> io::Result<Option<Arrival>> {
        if self.head.is_none() {
            self.head = self.parse()?;
            if self.head.is_none() {
                self.fill(stream, BATCH)?;
                self.head = self.parse()?;
            }
            if let Some(head) = self.head {
                let preamble: Preamble = bytemuck::pod_read_unaligned(&self.buffered()[..PREAMBLE]);
                if preamble.is_in_burst() && !mem::replace(&mut self.has_acknowledged, true) {
                    os::acknowledge(stream.socket());
                }
                self.start += lead(head.remaining);
            }
        }
        Ok(self.head)
    }

    /// Whether a frame can be worked on without the socket becoming readable.
    pub fn has_buffered(&self) -> bool {
        match self.head {
            Some(head) => head.remaining == 0 || !self.buffered().is_empty(),
            None => !matches!(self.parse(), Ok(None)),
        }
    }

    fn remaining(&self) -> usize {
        self.head.map_or(0, |head| head.remaining)
    }

    pub fn payload(&mut self, stream: &mut Stream) -> io::Result<&[u8]> {
        let remaining = self.remaining();
        if remaining > 0 && self.buffered().is_empty() {
            let wanted = if remaining <= LONGEST_RUN { remaining + PADDED } else { LONGEST_RUN };
            self.fill(stream, wanted)?;
        }
        Ok(&self.buffered()[..remaining.min(self.end - self.start)])
    }

    pub fn consume(&mut self, len: usize) {
        self.start += len;
        self.advance(len);
    }

    fn advance(&mut self, len: usize) {
        if let Some(head) = &mut self.head {
            head.consumed += len;
            head.remaining -= len;
        }
        self.head.take_if(|head| head.remaining == 0);
    }

    pub fn read_into(&mut self, stream: &mut Stream, destination: &mut [u8]) -> io::Result<usize> {
        let remaining = self.remaining();
        let wanted = remaining.min(destination.len());
        if wanted == 0 || !self.buffered().is_empty() {
            let len = wanted.min(self.buffered().len());
            destination[..len].copy_from_slice(&self.buffered()[..len]);
            self.consume(len);
            return Ok(len);
        }
        // The next preamble comes along for free.
        let next = if wanted == remaining { PADDED } else { 0 };
        let read = stream.read_and_then(&mut destination[..wanted], &mut self.buffer[..next])?;
        let len = read.min(wanted);
        (self.start, self.end, self.has_acknowledged) = (0, read - len, false);
        self.advance(len);
        Ok(len)
    }
}
