//! One end of a rail: the order that the provider does not keep, and noticing a peer that it does not report.
//!
//! A write to the peer's rings travels as numbered messages, which the peer copies into place. Each message
//! acknowledges those that have come the other way.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    sync::Arc,
    time::Duration,
};

use bytemuck::{Pod, Zeroable};
use rankwire_transport_api::span::Span;

use crate::{
    bell::Bell,
    nic::{Breakdown, Completion, Work},
    pages::Pages,
    ring::malformed,
};

pub const HEADER: usize = size_of::<Header>();
/// Acknowledgements that no message has carried are sent this often. Time is counted in these, so a stop counts once.
pub const TICK: Duration = Duration::from_millis(50);
/// No ring has room for more messages than this.
const MOST_EARLY: u32 = 1 << 16;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// The receiving stream's. It is random, so that neither an earlier rail nor a stranger reaches the rings.
    pub tag: u64,
    pub sequence: u32,
    /// How many messages have arrived, with none missing.
    pub arrived: u32,
    /// Where in the rings the bytes that follow belong. A message without any only acknowledges.
    pub offset: u32,
    /// If this is the last part of a write: its whole length, and its word. Otherwise zero.
    pub total: u32,
    pub word: u32,
    pub unused: u32,
}

pub struct Entry {
    pub work: Work,
    /// How many of its bytes the provider has been given, and in how many operations that have not completed.
    pub issued: usize,
    pub under_way: usize,
}

/// A running total that should catch up with another.
#[derive(Default)]
struct Watch {
    last: u64,
    ticks: u32,
}

impl Watch {
    /// For how long it has been behind without moving.
    fn tick(&mut self, total: u64, is_behind: bool) -> Duration {
        self.ticks = if is_behind && total == self.last { self.ticks.saturating_add(1) } else { 0 };
        self.last = total;
        TICK * self.ticks
    }
}

pub struct Peer {
    pub address: u64,
    pub tag: u64,
    pub patience: Duration,
}

pub struct Stream {
    pub peer: Option<Peer>,
    pub rings: Arc<Pages>,
    pub bell: Arc<Bell>,
    pub wants_bell: bool,
    pub news: Vec<Completion>,
    pub has_failed: bool,

    /// The work that is not done. The first has the number `retired`, and the one at `next` is the first with bytes left.
    pub work: VecDeque<Entry>,
    pub retired: u64,
    pub next: usize,
    /// Its operations that have not completed.
    pub under_way: usize,
    pub is_backlogged: bool,

    sent: u32,
    acknowledged: u32,
    arrived: u32,
    reported: u32,
    /// Messages that have overtaken another, by their numbers.
    early: BTreeMap<u32, Header>,
    watches: [Watch; 2],
}

impl Stream {
    pub fn new(rings: Arc<Pages>, bell: Arc<Bell>) -> Self {
        Self {
            peer: None,
            rings,
            bell,
            wants_bell: false,
            news: Vec::new(),
            has_failed: false,
            work: VecDeque::new(),
            retired: 0,
            next: 0,
            under_way: 0,
            is_backlogged: false,
            sent: 0,
            acknowledged: 0,
            arrived: 0,
            reported: 0,
            early: BTreeMap::new(),
            watches: Default::default(),
        }
    }

    /// For the next message, as far as it is the same for all.
    #[inline]
    pub fn header(&self, peer: &Peer) -> Header {
        Header { tag: peer.tag, sequence: self.sent, arrived: self.arrived, ..Header::default() }
    }

    #[inline]
    pub fn note_sent(&mut self, has_bytes: bool) {
        (self.sent, self.reported) = (self.sent.wrapping_add(has_bytes.into()), self.arrived);
    }

    pub fn owes_acknowledgement(&self) -> bool {
        self.reported != self.arrived
    }

    #[inline]
    pub fn receive(&mut self, header: Header, bytes: Span<'_>) -> io::Result<()> {
        if header.arrived.wrapping_sub(self.acknowledged)
            <= self.sent.wrapping_sub(self.acknowledged)
        {
            self.acknowledged = header.arrived;
        }
        if bytes.is_empty() || self.has_failed {
            return Ok(());
        }
        let lead = header.sequence.wrapping_sub(self.arrived);
        if lead >= MOST_EARLY || header.offset as usize + bytes.len() > self.rings.len() / 2 {
            return Err(malformed("a message that fits no place in the ring"));
        }
        // The sender has credit for that place, so the bytes need not wait for their turn.
        self.rings.write(header.offset as usize, bytes);
        let mut next = Some(header);
        if lead > 0 {
            self.early.insert(header.sequence, header);
            next = None;
        }
        while let Some(Header { total, word, .. }) = next {
            self.news.extend((total > 0).then_some(Completion::Told { word, len: total as usize }));
            self.arrived = self.arrived.wrapping_add(1);
            next = self.early.remove(&self.arrived);
        }
        Ok(())
    }

    /// Reports the work that is done, in the order in which it was posted.
    #[inline]
    pub fn retire(&mut self) {
        while self.next > 0 && self.work[0].under_way == 0 && !self.has_failed {
            self.news.extend(
                self.work.pop_front().and_then(|entry| entry.work.signal).map(Completion::Done),
            );
            (self.retired, self.next) = (self.retired + 1, self.next - 1);
        }
    }

    #[cold]
    pub fn fail(&mut self, reason: String, refused: Option<u64>) {
        if !std::mem::replace(&mut self.has_failed, true) {
            self.news.push(Completion::Failed(Breakdown { reason, refused }));
        }
    }

    /// A dead peer or NIC raises no completion.
    pub fn tick(&mut self) {
        let unanswered =
            self.watches[0].tick(self.acknowledged.into(), self.acknowledged != self.sent);
        let stalled = self.watches[1].tick(self.retired, !self.work.is_empty()).max(unanswered);
        if self.peer.as_ref().is_some_and(|peer| stalled >= peer.patience) {
            self.fail(
                format!(
                    "no answer for {stalled:?}, as when the other rank is stopped or a NIC is lost"
                ),
                None,
            );
        }
    }
}
