//! Closing a rail at both ends, and going on without it.

use std::io;

use super::{Connection, sending::Lent, transfer::Stage};
use crate::{
    rail::{Breakdown, Rail},
    ring::{CELL, Word, cells_of, malformed},
    side::Note,
};

#[derive(Default)]
pub struct Failures {
    /// The rails that this end has closed, as a mask.
    closed: u32,
    /// Those that the peer is known to have closed.
    closed_there: u32,
    /// Whether records went on one of them, and must be sent again.
    must_rewind: bool,
    /// Likewise for credit.
    pub lost_credit: bool,
    /// The ports of each, and what this end saw, until the peer has shown that it is still there.
    unreported: Vec<([String; 2], Option<String>)>,
}

impl Failures {
    #[inline]
    pub fn are_agreed(&self) -> bool {
        self.closed == self.closed_there
    }
}

impl Connection {
    /// Destroys this end of a rail, and tells the peer how far its records have come.
    #[cold]
    pub(super) fn close_rail(&mut self, index: usize, breakdown: Option<Breakdown>) {
        self.note_completions();
        let Some(rail) = self.rails[index].take() else { return };
        let Rail { queue, ports, .. } = rail;
        drop(queue);
        let refused = breakdown.as_ref().and_then(|breakdown| breakdown.refused);
        for transfer in self.transfers() {
            if let Stage::Posted { rail, number } = transfer.stage
                && rail == index
            {
                // It would break every other rail too.
                if refused.is_some_and(|refused| number.wrapping_sub(refused) < transfer.posts()) {
                    transfer.rails = 0;
                }
                transfer.stage = Stage::Waiting;
            }
        }
        let failures = &mut self.failures;
        failures.closed |= 1 << index;
        failures.unreported.push((ports, breakdown.map(|breakdown| breakdown.reason)));
        if self.carrier == Some(index) {
            self.carrier = self.rails.iter().position(Option::is_some);
            (failures.must_rewind, failures.lost_credit) = (true, true);
        }
        self.side.say(Note::new(Note::CLOSED, self.inbox.arrived, failures.closed), [][..].into());
        // The socket may go through the port that has failed.
        if let Some(carrier) = self.carrier {
            let news =
                Word::Closed { rails: failures.closed as u8, cells: cells_of(self.inbox.arrived) };
            self.post_to_ring(carrier, 0, news.into());
        }
    }

    /// Serves the socket.
    pub(super) fn listen(&mut self) -> io::Result<()> {
        if !self.side.is_flushed() {
            self.side.flush();
            self.stalled &= !self.side.is_flushed();
        }
        while let Some((note, bytes)) = self.side.next(self.carrier.is_some())? {
            self.stalled = false;
            match note.kind {
                Note::CLOSED => self.on_closed(note.number, note.position)?,
                Note::RECORDS if self.carrier.is_none() => {
                    let Word::Credit(credit) = note.number.into() else {
                        return Err(malformed("frames without credit"));
                    };
                    self.on_records(note.position, &bytes)?;
                    self.take_credit(credit)?;
                }
                Note::LAST => {
                    (0..self.rails.len()).try_for_each(|index| self.poll_rail(index))?;
                    self.note_completions();
                    self.rails.fill_with(|| None);
                    // The end of the stream follows. Until then, nothing is agreed or posted.
                    (self.carrier, self.failures.closed) = (None, u32::MAX);
                    self.on_records(note.position, &bytes)?;
                }
                Note::ASK => self.on_asked(note.position)?,
                Note::PAYLOAD => self.on_payload(note.position, &bytes)?,
                Note::WITHDRAWN => self.windows.on_withdrawn(note.position, note.number),
                Note::RELEASED => self.windows.on_released(note.position),
                _ => return Err(malformed("a frame of an unknown kind")),
            }
        }
        Ok(())
    }

    /// This news comes twice if it can: over a rail, and over the socket.
    pub(super) fn on_closed(&mut self, closed: u32, arrived: u64) -> io::Result<()> {
        if closed >> self.rails.len() != 0 {
            return Err(malformed("news of a rail that the link never had"));
        }
        if closed & !self.failures.closed_there == 0 {
            return Ok(());
        }
        self.failures.closed_there = closed;
        for index in (0..self.rails.len()).filter(|index| closed & 1 << index != 0) {
            self.poll_rail(index)?;
            self.close_rail(index, None);
        }
        if (self.failures.closed, self.failures.closed_there) != (closed, closed) {
            return Ok(());
        }
        if std::mem::take(&mut self.failures.must_rewind) {
            let outbox = &mut self.outbox;
            if !(outbox.freed..=outbox.posted).contains(&arrived)
                || !arrived.is_multiple_of(CELL as u64)
            {
                return Err(malformed("news of frames that were never sent"));
            }
            outbox.posted = arrived;
        }
        for ([ours, theirs], reason) in std::mem::take(&mut self.failures.unreported) {
            let [here, there] = &self.ranks;
            let reason = reason.unwrap_or_else(|| "the other end noticed".into());
            let rest =
                if self.carrier.is_some() { self.rail_names().join(", ") } else { "TCP".into() };
            let text = format!(
                "the RDMA connection from {ours} of {here} to {theirs} of {there} has failed ({reason}). \
                 No message is lost: its traffic moves to {rest}. Check both ports with `rankwire doctor`"
            );
            if self.warns {
                self.seat.host.warn_once(&ours, text);
            }
        }
        Ok(())
    }

    /// No rail is open, so no device writes the inbox.
    fn on_records(&mut self, position: u64, bytes: &[u8]) -> io::Result<()> {
        let known = self
            .inbox
            .arrived
            .checked_sub(position)
            .ok_or_else(|| malformed("frames out of order"))?;
        let new = bytes.get(known as usize..).unwrap_or_default();
        let unconsumed = (self.inbox.arrived - self.inbox.consumed) as usize;
        if !self.shape.admits(position, bytes.len()) || unconsumed + new.len() > self.shape.size {
            return Err(malformed("frames for which it had no credit"));
        }
        if !new.is_empty() {
            self.rings.write(self.shape.inbox(position) + known as usize, new);
            self.inbox.arrived += new.len() as u64;
        }
        Ok(())
    }

    fn on_asked(&mut self, count: u64) -> io::Result<()> {
        let note = Note::new(Note::PAYLOAD, count, 0);
        match count.checked_sub(self.returned).and_then(|index| self.lent.get(index as usize)) {
            Some(Lent::Copy { chunk, len }) => self.side.say(note, chunk.span(*len)),
            Some(Lent::InPlace { memory, offset, len }) => {
                self.side.say_in_place(note, memory.clone(), *offset, *len);
            }
            None => return Err(malformed("a request for bytes that were never lent")),
        }
        Ok(())
    }

    fn on_payload(&mut self, count: u64, bytes: &[u8]) -> io::Result<()> {
        let index = count.checked_sub(self.reads.consumed);
        let fetch = index.and_then(|index| self.fetches.get_mut(index as usize));
        let fetch = fetch.filter(|fetch| fetch.stage == Stage::Asked && fetch.len == bytes.len());
        let fetch = fetch.ok_or_else(|| malformed("bytes that nobody asked for"))?;
        fetch.chunk.iter().for_each(|chunk| chunk.write(0, bytes));
        fetch.stage = Stage::Done;
        Ok(())
    }

    /// Stops the devices. What they may not have delivered yet goes over the socket, if it fits there.
    pub fn hang_up(&mut self) {
        self.rails.fill_with(|| None);
        if self.end.is_none() {
            self.outbox.posted = self.outbox.freed;
            while self.outbox.posted < self.outbox.written {
                self.say_records(Note::LAST, 0);
            }
        }
        self.finish(io::Error::new(io::ErrorKind::NotConnected, "the link is closed"));
    }
}
