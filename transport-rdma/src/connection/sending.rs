//! Turning frames into records, and getting records to the peer.

use std::sync::{Arc, OnceLock};

use rankwire_transport_api::{
    frame::Header, link::Sent, os::spawn_thread, registry::Allocation, span::Span,
};

use super::{Connection, DEPTH};
use crate::{
    adapter::Adapter,
    counters::Count,
    nic::{Access, Memory, Registration, Verb, Work},
    pool::{CHUNK, Chunk, Use},
    rail::Errand,
    ring::{CELL, Credit, EAGER, Preamble, REMOTE, RemoteAddress, Word, cells_of},
    side::Note,
};

/// A shorter part of a `Buffer` is copied sooner than the peer could confirm that it has read it.
const IN_PLACE_FROM: usize = 2 * CHUNK;
/// A longer `Buffer` is registered on another thread, and copied from meanwhile.
const REGISTERED_AT_ONCE: usize = 16 << 20;
/// What is copied at the end of a body that is read in place.
const TAIL: usize = 64;

/// A payload that the peer has yet to read.
pub enum Lent {
    Copy { chunk: Chunk, len: usize },
    InPlace { memory: Arc<Allocation>, offset: usize, len: usize },
}

impl Lent {
    /// The owner of a `Buffer` may be writing there.
    pub fn span(&self) -> Span<'_> {
        match self {
            Self::Copy { chunk, len } => chunk.span(*len),
            Self::InPlace { memory, offset, len } => {
                // SAFETY: an allocation stays mapped for as long as it lives.
                unsafe { Span::from_raw(memory.start(), memory.size()) }.skip(*offset).take(*len)
            }
        }
    }

    pub fn allocation(&self) -> Option<Arc<Allocation>> {
        if let Self::InPlace { memory, .. } = self { Some(memory.clone()) } else { None }
    }
}

/// A `Buffer`'s registration with one NIC, once that is done and if it worked.
type Pinned = OnceLock<Option<Registration>>;

impl Connection {
    #[inline]
    pub fn send(&mut self, header: Header, prefix: &[u8], body: &[u8]) -> Sent {
        let taken = self.append(header, prefix, body).or_else(|| {
            self.advance();
            self.append(header, prefix, body)
        });
        let Some(len) = taken else {
            self.stalled = true;
            return Sent::Full;
        };
        self.transmit();
        if self.is_flushed() { Sent::Accepted(len) } else { Sent::Held(len) }
    }

    pub fn flush(&mut self) -> bool {
        if !self.is_flushed() {
            self.advance();
        }
        let is_flushed = self.is_flushed();
        self.stalled |= !is_flushed;
        is_flushed
    }

    #[inline]
    fn is_flushed(&self) -> bool {
        self.outbox.posted == self.outbox.written && self.side.is_flushed()
    }

    /// Adds a record to the outbox, and returns how much of `body` it stands for.
    #[inline]
    fn append(&mut self, header: Header, prefix: &[u8], body: &[u8]) -> Option<usize> {
        let largest = self.shape.largest_eager();
        if self.end.is_some() {
            return None;
        }
        if prefix.len() + body.len() > largest || !self.lent.is_empty() {
            return self.append_bulk(header, prefix, body);
        }
        self.append_eager(header, prefix, body)
    }

    #[inline]
    fn append_eager(&mut self, header: Header, prefix: &[u8], body: &[u8]) -> Option<usize> {
        let body = &body[..body.len().min(self.shape.largest_eager() - prefix.len())];
        let len = prefix.len() + body.len();
        self.write(Preamble { header, len: len as u32, mark: EAGER }, [prefix, body])?;
        self.seat.host.counters.add(Count::BytesCopied, len);
        Some(body.len())
    }

    #[inline]
    fn write(&mut self, preamble: Preamble, parts: [&[u8]; 2]) -> Option<()> {
        self.outbox.has_room(self.shape, preamble.stride()).then(|| {
            let offset = self.shape.outbox(self.outbox.written);
            self.rings.write(offset, bytemuck::bytes_of(&preamble));
            self.rings.write(offset + CELL, parts[0]);
            self.rings.write(offset + CELL + parts[0].len(), parts[1]);
            self.outbox.append(self.shape, preamble.stride());
        })
    }

    fn append_bulk(&mut self, header: Header, prefix: &[u8], body: &[u8]) -> Option<usize> {
        let largest = self.shape.largest_eager();
        let is_bulk = prefix.len() + body.len() > largest && self.carrier.is_some();
        let probe = Preamble { header, len: 0, mark: REMOTE };
        if is_bulk
            && (self.lent.len() == DEPTH || !self.outbox.has_room(self.shape, probe.stride()))
        {
            return None;
        }
        let continues = !body.is_empty()
            && self.lent.iter().any(|lent| {
                matches!(lent, Lent::InPlace { memory, offset, len }
                    if memory.start().addr() + offset + len == body.as_ptr().addr())
            });
        if is_bulk
            && prefix.is_empty()
            && body.len() > if continues { largest + TAIL } else { IN_PLACE_FROM - 1 }
            && let Some(memory) = Allocation::holding(body)
            && let Some(place) = self.place_of(&memory, body)
        {
            let (offset, len) =
                (body.as_ptr().addr() - memory.start().addr(), CHUNK.min(body.len() - TAIL));
            return self.lend(header, place, Lent::InPlace { memory, offset, len }).map(|()| len);
        }
        // Whoever calls with the rest still holds the bytes, so what was read before is good.
        if continues {
            return None;
        }
        // Other links may hold every chunk for long, so the ring stands in.
        let Some(chunk) = is_bulk.then(|| self.pool.take(Use::Sending, 0, None)).flatten() else {
            return if is_bulk && !self.lent.is_empty() {
                None
            } else {
                self.append_eager(header, prefix, body)
            };
        };
        let body = &body[..body.len().min(CHUNK - prefix.len())];
        let len = prefix.len() + body.len();
        chunk.write(0, prefix);
        chunk.write(prefix.len(), body);
        self.seat.host.counters.add(Count::BytesCopied, len);
        let mut place = RemoteAddress::default();
        for (key, ports) in place.keys.iter_mut().zip(&self.ports) {
            (*key, place.address) =
                (ports.adapter.pool.remote_key, chunk.address() - ports.adapter.pool.origin);
        }
        self.lend(header, place, Lent::Copy { chunk, len }).map(|()| body.len())
    }

    /// Has `memory` registered with each rail's NIC, the first time.
    fn place_of(&self, memory: &Arc<Allocation>, body: &[u8]) -> Option<RemoteAddress> {
        let (mut place, mut is_registered) = (RemoteAddress::default(), true);
        for (key, ports) in place.keys.iter_mut().zip(&self.ports) {
            let mut is_new = false;
            let pinned = memory.attachment(ports.adapter.nic.domain(), || {
                is_new = true;
                Pinned::new()
            });
            if is_new {
                self.register(memory.clone(), ports.adapter.clone(), pinned.clone());
            }
            match pinned.get() {
                Some(Some(it)) => {
                    (*key, place.address) = (it.remote_key, body.as_ptr().addr() as u64 - it.origin)
                }
                _ => is_registered = false,
            }
        }
        is_registered.then_some(place)
    }

    fn register(&self, memory: Arc<Allocation>, adapter: Arc<Adapter>, pinned: Arc<Pinned>) {
        let (host, len) = (self.seat.host.clone(), memory.size());
        let register = move || {
            // SAFETY: the registration is read-only.
            let outcome = unsafe {
                adapter.nic.register(
                    Memory::Host(memory.start().expose_provenance() as u64, len),
                    Access::ReadOnly,
                )
            };
            pinned.get_or_init(|| host.note_registration(outcome, "Buffer", len));
            // The registration must end before the memory does.
            drop((pinned, memory));
        };
        if len <= REGISTERED_AT_ONCE {
            register()
        } else {
            drop(spawn_thread("rankwire-rdma", register))
        }
    }

    fn lend(&mut self, header: Header, place: RemoteAddress, lent: Lent) -> Option<()> {
        let preamble = Preamble { header, len: lent.span().len() as u32, mark: REMOTE };
        self.write(preamble, [bytemuck::bytes_of(&place), &[]])?;
        self.lent.push_back(lent);
        Some(())
    }

    /// Posts the records that wait, as few writes as possible, or else credit that is due.
    #[inline]
    pub(super) fn transmit(&mut self) {
        while self.end.is_none() && self.failures.are_agreed() {
            let len = self.outbox.next_run();
            let Some(index) = self.carrier else {
                if len == 0 && !self.owes_credit() || self.reopening.is_paused() {
                    return;
                }
                let number = self.report(0);
                self.say_records(Note::RECORDS, number);
                continue;
            };
            let owes_credit = self.owes_credit();
            let Some(rail) = &mut self.rails[index] else { return };
            let len = if len > 0 && rail.may_write(Errand::Records) {
                len
            } else if owes_credit && rail.may_write(Errand::Credit)
                || rail.owes_receives() && rail.may_write(Errand::Receives)
            {
                0
            } else {
                return;
            };
            let writes = rail.report_writes();
            let credit = self.report(writes);
            self.post_to_ring(index, len, credit);
        }
    }

    /// Posts the next `len` bytes of records, with a [`Word`].
    #[inline]
    pub(super) fn post_to_ring(&mut self, index: usize, len: usize, word: u32) {
        let Some(rail) = &mut self.rails[index] else { return };
        let (position, (inbox, remote_key)) = (self.outbox.posted, self.ports[index].their_rings());
        // After an empty write, Soft-RoCE refuses to repeat a read whose answer was lost.
        let (from, to) = match len {
            0 => (self.shape.spare(), self.shape.spare()),
            _ => (self.shape.outbox(position), self.shape.inbox(position)),
        };
        let work = Work {
            verb: Verb::WriteAndTell { word, offset: to as u32 },
            address: self.rings.address(from, len.max(1)),
            len: len.max(1),
            local_key: self.ports[index].registration.local_key,
            remote_address: inbox.wrapping_add(to as u64),
            remote_key,
            signal: None,
            hold: None,
        };
        self.outbox.posted += len as u64;
        // SAFETY: the bytes lie in the rings.
        if let Err(error) = unsafe { rail.post(&mut [work], &self.seat.host.counters) } {
            self.close_rail(index, Some(error.into()));
        }
    }

    /// Sends the next run of records over the socket.
    pub(super) fn say_records(&mut self, kind: u64, number: u32) {
        let (position, len) = (self.outbox.posted, self.outbox.next_run());
        let records = self.rings.span(self.shape.outbox(position), len);
        self.side.say(Note::new(kind, position, number), records);
        self.outbox.posted += len as u64;
    }

    #[inline]
    fn owes_credit(&self) -> bool {
        (self.inbox.consumed - self.inbox.reported) as usize >= self.shape.size / 4
            || self.reads.are_due(self.fetches.len())
            || self.failures.lost_credit
    }

    /// The credit for a write that is about to go.
    #[inline]
    fn report(&mut self, writes: u8) -> u32 {
        self.inbox.reported = self.inbox.consumed;
        self.failures.lost_credit = false;
        let cells = cells_of(self.inbox.consumed);
        Word::Credit(Credit { cells, writes, reads: self.reads.report() }).into()
    }
}
