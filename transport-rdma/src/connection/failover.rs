//! Closing a rail at both ends, and going on without it.

use std::{
    io,
    time::{Duration, Instant},
};

use super::{Connection, transfer::Stage};
use crate::{
    nic::Breakdown,
    pairing::MOST_RAILS,
    ring::{CELL, Word, cells_of, malformed},
    side::Note,
};

/// A peer's death can break every path at once. The engine gets this long to find that out, before the network is blamed.
const TIME_TO_FIND_END: Duration = Duration::from_secs(2);

type Closes = [u8; MOST_RAILS];

#[derive(Default)]
pub struct Failures {
    /// How often this end has closed each rail, and how often the peer is known to have. They wrap.
    closes: Closes,
    closes_there: Closes,
    /// Whether the peer has hung up.
    is_over: bool,
    /// When the last path to it broke.
    isolated_at: Option<Instant>,
    /// Whether records went on one of them, and must be sent again.
    must_rewind: bool,
    /// Likewise for credit.
    pub lost_credit: bool,
    /// Each rail, and what this end saw, until the peer has shown that it is still there.
    unreported: Vec<(usize, Option<String>)>,
}

impl Failures {
    #[inline]
    pub fn are_agreed(&self) -> bool {
        self.closes == self.closes_there && !self.is_over
    }

    /// The two low bits of each count, as they travel on a rail.
    fn narrow(&self) -> u16 {
        self.closes.iter().rev().fold(0, |bits, &count| bits << 2 | u16::from(count & 3))
    }

    /// The peer's counts, given their low bits. The socket may have brought later ones already.
    pub fn widen(&self, bits: u16) -> Closes {
        std::array::from_fn(|index| {
            let known = self.closes_there[index];
            known.wrapping_add(u8::from(
                (bits >> (2 * index)) as u8 & 3 == known.wrapping_add(1) & 3,
            ))
        })
    }
}

impl Connection {
    /// Destroys this end of a rail, and tells the peer how far its records have come.
    #[cold]
    pub(super) fn close_rail(&mut self, index: usize, breakdown: Option<Breakdown>) {
        self.note_completions();
        if self.rails[index].take().is_some() {
            self.retain_reachable(index);
            self.failures
                .unreported
                .push((index, breakdown.as_ref().map(|breakdown| breakdown.reason.clone())));
        }
        self.take_transfers_back(index, breakdown.and_then(|breakdown| breakdown.refused));
        self.reopening.forget(index);
        let failures = &mut self.failures;
        failures.closes[index] = failures.closes[index].wrapping_add(1);
        if self.carrier == Some(index) {
            self.carrier =
                self.rails.iter().position(|rail| rail.as_ref().is_some_and(|it| it.is_usable));
            (failures.must_rewind, failures.lost_credit) = (true, true);
        }
        self.side.say(Note::new(Note::CLOSED, self.inbox.arrived, 0), failures.closes[..].into());
        self.stir_after(Duration::ZERO);
        // The socket may go through the port that has failed.
        if let Some(carrier) = self.carrier {
            let news = Word::Closed {
                closes: self.failures.narrow(),
                cells: cells_of(self.inbox.arrived),
            };
            self.post_to_ring(carrier, 0, news.into());
        }
    }

    /// Serves the socket.
    pub(super) fn listen(&mut self) -> io::Result<()> {
        if !self.side.is_flushed() {
            self.side.flush();
            self.stalled &= !self.side.is_flushed();
        }
        while let Some((note, bytes)) = self.side.next()? {
            self.stalled = false;
            match note.kind {
                Note::CLOSED => self.on_closed(
                    bytes.try_into().map_err(|_| malformed("garbled news of a rail"))?,
                    note.position,
                )?,
                Note::OFFER..=Note::GO => self.on_reopening(note, bytes)?,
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
                    (self.carrier, self.failures.is_over) = (None, true);
                    self.on_records(note.position, &bytes)?;
                }
                Note::ASK => self.on_asked(note.position)?,
                Note::PAYLOAD => self.on_payload(note.position, &bytes)?,
                Note::WITHDRAWN => self.windows.on_withdrawn(note.position, note.number),
                Note::RELEASED => self.windows.on_released(note.position),
                _ => return Err(malformed("a frame of an unknown kind")),
            }
        }
        match (self.side.cut_off.filter(|_| self.carrier.is_none()), self.failures.isolated_at) {
            (Some(_), None) => {
                self.failures.isolated_at = Some(Instant::now());
                self.stir_after(TIME_TO_FIND_END);
            }
            (Some(error), Some(at)) if at.elapsed() >= TIME_TO_FIND_END => {
                return Err(io::Error::new(
                    io::ErrorKind::NetworkDown,
                    format!("no rail is left, and its socket is cut off ({error})"),
                ));
            }
            _ => {}
        }
        Ok(())
    }

    /// This news comes twice if it can: over a rail, and over the socket.
    pub(super) fn on_closed(&mut self, theirs: Closes, arrived: u64) -> io::Result<()> {
        if theirs[self.rails.len()..].iter().any(|&count| count != 0) {
            return Err(malformed("news of a rail that the link never had"));
        }
        let is_ahead = |count: u8, of: u8| count.wrapping_sub(of) == 1;
        let news = Vec::from_iter(
            (0..self.rails.len())
                .filter(|&index| is_ahead(theirs[index], self.failures.closes_there[index])),
        );
        news.iter().for_each(|&index| self.failures.closes_there[index] = theirs[index]);
        for &index in &news {
            self.poll_rail(index)?;
            if is_ahead(theirs[index], self.failures.closes[index]) {
                self.close_rail(index, None);
            }
        }
        if news.is_empty() || self.failures.closes_there != theirs || !self.failures.are_agreed() {
            return Ok(());
        }
        self.stir_after(Duration::ZERO);
        if std::mem::take(&mut self.failures.must_rewind) {
            let outbox = &mut self.outbox;
            if !(outbox.freed..=outbox.posted).contains(&arrived)
                || !arrived.is_multiple_of(CELL as u64)
            {
                return Err(malformed("news of frames that were never sent"));
            }
            outbox.posted = arrived;
        }
        for (index, reason) in std::mem::take(&mut self.failures.unreported) {
            let [ours, theirs] = self.ports[index].ports.each_ref().map(|port| &port.name);
            let [here, there] = &self.ranks;
            let reason = reason.unwrap_or_else(|| "the other end noticed".into());
            let rest =
                if self.carrier.is_some() { self.rail_names().join(", ") } else { "TCP".into() };
            let text = format!(
                "the RDMA connection from {ours} of {here} to {theirs} of {there} has failed ({reason}). \
                 No message is lost: its traffic moves to {rest} until it is back. Check both ports with `rankwire doctor`"
            );
            if self.leads {
                self.seat.host.warn_once(ours, text);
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
        let lent = count.checked_sub(self.returned).and_then(|index| self.lent.get(index as usize));
        let lent = lent.ok_or_else(|| malformed("a request for bytes that were never lent"))?;
        self.side.say(Note::new(Note::PAYLOAD, count, 0), lent.span());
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
