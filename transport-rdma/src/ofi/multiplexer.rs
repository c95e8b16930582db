//! Sharing one endpoint among the rails of a NIC.

use std::{io, mem, sync::Arc};

use bytemuck::Zeroable;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{
    endpoint::{BATCH, Completions, Endpoint},
    info::Limits,
    operations::{Operation, Operations},
    slots::{SLOT, Slot, Slots},
    stream::{HEADER, Header, Stream},
    sys,
};
use crate::{bell::Bell, nic::Verb};

const RECEIVES: usize = 63;
/// Sends and transfers under way. Slingshot takes no more, and a peer that is stopped holds only a share of them.
const TRANSMITS: usize = 256;
const TRANSMITS_OF_ONE: usize = 32;

pub struct Multiplexer {
    /// By their tags.
    pub streams: FxHashMap<u64, Stream>,
    pub outlet: Outlet,
    /// The streams with work that was not taken.
    backlog: Vec<u64>,
    unposted: Vec<Slot>,
    /// To be rung once the lock is released.
    pub due: SmallVec<[Arc<Bell>; 2]>,
    /// What peers may still be reading or writing.
    pub retained: Vec<Box<dyn Send>>,
}

/// All that it takes to start an operation.
pub struct Outlet {
    pub endpoint: Endpoint,
    pub limits: Limits,
    operations: Operations,
    slots: Slots,
    /// Those of streams that have ended do not count, since they may never complete.
    transmits: usize,
}

impl Outlet {
    #[inline]
    fn has_room(&self, stream: &Stream) -> bool {
        self.transmits < TRANSMITS && stream.under_way < TRANSMITS_OF_ONE
    }

    /// Sends a message with `len` bytes at the address `from` in the rings.
    #[inline]
    fn send(
        &mut self,
        (tag, stream): (u64, &mut Stream),
        peer: u64,
        header: Header,
        (from, len): (usize, usize),
    ) -> io::Result<bool> {
        let is_injected = HEADER + len <= self.limits.inject;
        if !is_injected && !self.has_room(stream) {
            return Ok(false);
        }
        let slot = self.slots.take(&self.endpoint.domain)?;
        let ((pages, offset), local) =
            (self.slots.locate(slot), self.slots.local(slot, HEADER + len));
        pages.write(offset, bytemuck::bytes_of(&header));
        pages.write(offset + HEADER, stream.rings.span(from, len));
        // SAFETY: the slot and the context are kept until the send completes.
        let mut send = |context| unsafe { self.endpoint.send(local, peer, context) };
        let outcome = if is_injected {
            send(None)
        } else {
            self.operations.start(Operation::Send { tag, slot }, |context| send(Some(context)))
        };
        if is_injected || !matches!(outcome, Ok(true)) {
            self.slots.give_back(slot);
        } else {
            (self.transmits, stream.under_way) = (self.transmits + 1, stream.under_way + 1);
        }
        outcome.inspect(|&is_taken| {
            if is_taken {
                stream.note_sent(len > 0)
            }
        })
    }

    /// Gives the provider as much of a stream's work as it takes.
    #[inline]
    fn issue(&mut self, tag: u64, stream: &mut Stream) -> io::Result<()> {
        while let (Some(entry), Some(peer), false) =
            (stream.work.get(stream.next), &stream.peer, stream.has_failed)
        {
            let (work, issued, address) = (&entry.work, entry.issued, peer.address);
            let (len, is_taken, operations);
            if let Verb::WriteAndTell { word, offset } = work.verb {
                len = (work.len - issued).min(self.limits.message.min(SLOT) - HEADER);
                let total = if issued + len == work.len { work.len as u32 } else { 0 };
                let header =
                    Header { offset: offset + issued as u32, total, word, ..stream.header(peer) };
                let from = (work.address - stream.rings.address(0, 0)) as usize + issued;
                (is_taken, operations) =
                    (self.send((tag, stream), address, header, (from, len))?, 0);
            } else {
                len = (work.len - issued).min(self.limits.message);
                let operation = Operation::Transfer {
                    tag,
                    number: stream.retired + stream.next as u64,
                    _hold: work.hold.clone(),
                    bell: stream.bell.clone(),
                };
                let has_room = self.has_room(stream);
                // SAFETY: the operation keeps the work's hold, and the context, until it completes.
                let post = |context| unsafe {
                    self.endpoint.transfer(work, (issued, len), address, context)
                };
                is_taken = has_room && self.operations.start(operation, post)?;
                operations = usize::from(is_taken);
            }
            if !is_taken {
                break;
            }
            let entry = &mut stream.work[stream.next];
            (entry.issued, entry.under_way) = (issued + len, entry.under_way + operations);
            stream.next += usize::from(entry.issued == entry.work.len);
            (self.transmits, stream.under_way) =
                (self.transmits + operations, stream.under_way + operations);
        }
        Ok(())
    }
}

/// Has the stream's bell rung if somebody waits for the news that it has.
#[inline]
fn announce(stream: &mut Stream, due: &mut SmallVec<[Arc<Bell>; 2]>) {
    if !stream.news.is_empty() && mem::take(&mut stream.wants_bell) {
        due.push(stream.bell.clone());
    }
}

impl Multiplexer {
    pub fn new(endpoint: Endpoint) -> io::Result<Self> {
        let (limits, mut slots) = (endpoint.domain.info.limits, Slots::default());
        let unposted = (0..RECEIVES.min(limits.receives.max(1)))
            .map(|_| slots.take(&endpoint.domain))
            .collect::<io::Result<_>>()?;
        let outlet =
            Outlet { endpoint, limits, operations: Operations::new()?, slots, transmits: 0 };
        Ok(Self {
            streams: FxHashMap::default(),
            outlet,
            backlog: Vec::new(),
            unposted,
            due: SmallVec::new(),
            retained: Vec::new(),
        })
    }

    /// Whether something waits for the provider, which need not say when it is ready.
    pub fn is_backlogged(&self) -> bool {
        !self.backlog.is_empty() || !self.unposted.is_empty()
    }

    /// Starts what the stream has been given.
    #[inline]
    pub fn issue(&mut self, tag: u64) {
        let Some(stream) = self.streams.get_mut(&tag) else { return };
        if let Err(error) = self.outlet.issue(tag, stream) {
            stream.fail(error.to_string(), None);
        }
        stream.retire();
        if stream.next < stream.work.len()
            && !stream.has_failed
            && !mem::replace(&mut stream.is_backlogged, true)
        {
            self.backlog.push(tag);
        }
        announce(stream, &mut self.due);
    }

    /// Takes the completions, and tries again what was refused. Returns whether there were any.
    #[inline]
    pub fn drive(&mut self) -> bool {
        let moved = self.take_completions().unwrap_or_else(|error| {
            for stream in self.streams.values_mut() {
                stream.fail(error.to_string(), None);
                announce(stream, &mut self.due);
            }
            false
        });
        if !self.backlog.is_empty() {
            for tag in mem::take(&mut self.backlog) {
                self.streams.entry(tag).and_modify(|stream| stream.is_backlogged = false);
                self.issue(tag);
            }
        }
        moved
    }

    #[inline]
    fn take_completions(&mut self) -> io::Result<bool> {
        let (mut entries, mut moved) = ([sys::CqMsgEntry::zeroed(); BATCH], false);
        // A flood from one peer must not keep the lock for ever.
        for _ in 0..TRANSMITS / BATCH {
            // Not right after their completions, so that an answer need not wait for it.
            self.post_receives()?;
            match self.outlet.endpoint.completions(&mut entries)? {
                Completions::Done(done) => {
                    done.iter().for_each(|entry| self.complete(entry.op_context, Ok(entry.len)));
                    if done.len() < BATCH {
                        return Ok(moved || !done.is_empty());
                    }
                }
                Completions::Failed(context, code) => self.complete(context, Err(code)),
            }
            moved = true;
        }
        Ok(moved)
    }

    #[inline]
    fn post_receives(&mut self) -> io::Result<()> {
        let Outlet { endpoint, limits, operations, slots, .. } = &mut self.outlet;
        while let Some(&slot) = self.unposted.last() {
            let local = slots.local(slot, limits.message.min(SLOT));
            // SAFETY: the slot and the context are kept until the receive completes.
            if !operations.start(Operation::Receive(slot), |context| unsafe {
                endpoint.receive(local, context)
            })? {
                break;
            }
            self.unposted.pop();
        }
        Ok(())
    }

    /// The `outcome` is a length, or an error's number.
    #[inline]
    fn complete(&mut self, context: usize, outcome: Result<usize, i32>) {
        let (tag, number) = match self.outlet.operations.end(context) {
            None => return,
            Some(Operation::Receive(slot)) => {
                self.unposted.push(slot);
                return self.deliver(slot, outcome.unwrap_or(0));
            }
            Some(Operation::Send { tag, slot }) => {
                self.outlet.slots.give_back(slot);
                (tag, None)
            }
            // Its link may be waiting to repeat it.
            Some(Operation::Transfer { tag, bell, .. }) if !self.streams.contains_key(&tag) => {
                return self.due.push(bell);
            }
            Some(Operation::Transfer { tag, number, .. }) => (tag, Some(number)),
        };
        let Some(stream) = self.streams.get_mut(&tag) else { return };
        (self.outlet.transmits, stream.under_way) =
            (self.outlet.transmits - 1, stream.under_way - 1);
        let signal = number.and_then(|number| {
            let entry = &mut stream.work[(number - stream.retired) as usize];
            entry.under_way -= 1;
            entry.work.signal
        });
        if let Err(code) = outcome {
            stream.fail(
                sys::describe(code),
                signal.filter(|_| matches!(code, libc::EACCES | sys::ENOKEY)),
            );
        }
        stream.retire();
        announce(stream, &mut self.due);
    }

    #[inline]
    fn deliver(&mut self, slot: Slot, len: usize) {
        if !(HEADER..=SLOT).contains(&len) {
            return;
        }
        let (pages, offset) = self.outlet.slots.locate(slot);
        let header: Header = pages.read(offset);
        let Some(stream) = self.streams.get_mut(&header.tag) else { return };
        if let Err(error) = stream.receive(header, pages.span(offset, len).skip(HEADER)) {
            stream.fail(error.to_string(), None);
        }
        announce(stream, &mut self.due);
    }

    /// Sends the acknowledgements that are owed, and gives up on streams that get none.
    pub fn tick(&mut self) {
        for (&tag, stream) in &mut self.streams {
            if let Some(peer) =
                stream.peer.as_ref().filter(|_| stream.owes_acknowledgement() && !stream.has_failed)
            {
                let (address, header) = (peer.address, stream.header(peer));
                if let Err(error) = self.outlet.send((tag, stream), address, header, (0, 0)) {
                    stream.fail(error.to_string(), None);
                }
            }
            stream.tick();
            announce(stream, &mut self.due);
        }
    }

    /// Its operations go on, since few providers can cancel one.
    pub fn remove(&mut self, tag: u64) {
        let Some(stream) = self.streams.remove(&tag) else { return };
        self.outlet.transmits -= stream.under_way;
        let under_way = stream.work.iter().filter(|entry| entry.under_way > 0);
        under_way.filter_map(|entry| entry.work.hold.as_ref()).for_each(|hold| hold.abandon());
    }

    pub fn close(self) {
        let Outlet { endpoint, operations, slots, .. } = self.outlet;
        endpoint.close(|| (operations, slots.into_pages()));
    }
}
