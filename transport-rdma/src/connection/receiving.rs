//! Showing records as frames.

use std::io;

use rankwire_transport_api::{link::Arrival, span::Span};

use super::{
    Connection, DEPTH,
    transfer::{Stage, Transfer},
};
use crate::{
    nic::Verb,
    ring::{CELL, Preamble, REMOTE, RemoteAddress, malformed},
};

/// Counts of remote payloads.
#[derive(Default)]
pub struct Reads {
    pub consumed: u64,
    /// Those that have been read, with none missing before them.
    pub done: u64,
    reported: u64,
}

impl Reads {
    /// The sender hears in batches, and at once when there is nothing left to read of the `unconsumed` ones.
    #[inline]
    pub fn are_due(&self, unconsumed: usize) -> bool {
        let (unreported, queued) = (self.done - self.reported, self.consumed + unconsumed as u64);
        unreported > 0 && (self.done == queued || unreported >= DEPTH as u64 / 4)
    }

    #[inline]
    pub fn report(&mut self) -> u8 {
        self.reported = self.done;
        self.done as u8
    }
}

impl Connection {
    /// The record at `position`, which must lie before `end`.
    #[inline]
    fn record(&self, position: u64, end: u64) -> io::Result<Preamble> {
        let preamble: Preamble = self.rings.read(self.shape.inbox(position));
        if preamble.is_valid(self.shape) && position + preamble.stride() as u64 <= end {
            Ok(preamble)
        } else {
            Err(malformed("bytes that are no frame"))
        }
    }

    /// Checks the new records, and queues the reads of their payloads.
    #[inline]
    pub(super) fn scan(&mut self) -> io::Result<()> {
        if self.inbox.arrived - self.inbox.consumed > self.shape.size as u64 {
            return Err(malformed("frames for which it had no credit"));
        }
        while self.inbox.scanned < self.inbox.arrived {
            let preamble = self.record(self.inbox.scanned, self.inbox.arrived)?;
            if preamble.mark == REMOTE {
                let place: RemoteAddress =
                    self.rings.read(self.shape.inbox(self.inbox.scanned) + CELL);
                self.fetches.push_back(Transfer::new(Verb::Read, place, preamble.len as usize));
            }
            self.inbox.scanned += preamble.stride() as u64;
        }
        Ok(())
    }

    #[inline]
    pub fn peek(&mut self) -> io::Result<Option<Arrival>> {
        // Records that are there already cost no poll, unless reads have to be kept going.
        if self.inbox.consumed == self.inbox.scanned || !self.fetches.is_empty() {
            self.advance();
        }
        self.show()
    }

    /// The head frame, if all of it is here.
    #[inline]
    pub(super) fn show(&mut self) -> io::Result<Option<Arrival>> {
        if self.head.is_none() && self.inbox.consumed < self.inbox.scanned {
            let preamble = self.record(self.inbox.consumed, self.inbox.scanned)?;
            let (remaining, is_remote) = (preamble.len as usize, preamble.mark == REMOTE);
            let is_read = |fetch: &Transfer| fetch.stage == Stage::Done && fetch.len == remaining;
            if !is_remote || self.fetches.front().is_some_and(is_read) {
                let arrival = Arrival { header: preamble.header, consumed: 0, remaining };
                self.head = Some((arrival, preamble.stride(), is_remote));
            }
        }
        match (self.head, &self.end) {
            (None, Some(error)) => Err(io::Error::new(error.kind(), error.to_string())),
            (head, _) => Ok(head.map(|(arrival, ..)| arrival)),
        }
    }

    /// The bytes stay where they are until they are consumed.
    #[inline]
    pub fn payload(&self) -> Span<'_> {
        let Some((Arrival { consumed, remaining, .. }, _, is_remote)) = self.head else {
            return Span::from(&[][..]);
        };
        let len = consumed + remaining;
        let whole = match self.fetches.front().and_then(|fetch| fetch.chunk.as_deref()) {
            Some(chunk) if is_remote => chunk.span(len),
            _ => self.rings.span(self.shape.inbox(self.inbox.consumed) + CELL, len),
        };
        whole.skip(consumed)
    }

    #[inline]
    pub fn consume(&mut self, len: usize) {
        let Some((arrival, stride, is_remote)) = &mut self.head else { return };
        (arrival.consumed, arrival.remaining) = (arrival.consumed + len, arrival.remaining - len);
        if arrival.remaining > 0 {
            return;
        }
        self.inbox.consumed += *stride as u64;
        if *is_remote {
            self.fetches.pop_front();
            self.reads.consumed += 1;
        }
        self.head = None;
        self.transmit();
    }
}
