//! Which of a connection's frames have been received. No I/O here.

use std::collections::BTreeMap;

/// What a frame counts for, so that a run of empty ones is bounded too.
#[inline]
pub(super) fn weight(len: usize) -> usize {
    len + 256
}

/// How far a receiver has come. Frames are numbered from 0, in the order of their sending.
#[derive(Clone, Default)]
pub(super) struct Position {
    /// Which of the sender's numberings it goes by.
    pub generation: u64,
    /// The frames from this one on have not been touched.
    pub next: u64,
    /// Earlier ones that were overtaken or cut short, with the bytes of each that were consumed.
    pub missing: BTreeMap<u64, usize>,
}

impl Position {
    /// From where on the receiver lacks a frame, if it does.
    pub fn lacks(&self, number: u64) -> Option<usize> {
        if number >= self.next { Some(0) } else { self.missing.get(&number).copied() }
    }
}

struct Head {
    number: u64,
    consumed: usize,
    len: usize,
}

#[derive(Default)]
pub(super) struct Received {
    pub position: Position,
    count: u64,
    head: Option<Head>,
    /// The weight of what the sender has not been told of.
    pub unreported: usize,
}

impl Received {
    #[inline]
    pub fn has_head(&self) -> bool {
        self.head.is_some()
    }

    /// A frame of `len` bytes has come to the head, so many places before its turn.
    #[inline]
    pub fn begin(&mut self, lead: i32, len: usize) {
        let (number, Position { next, missing, .. }) =
            (self.count.saturating_add_signed(lead.into()), &mut self.position);
        if number < *next {
            missing.remove(&number);
        } else {
            missing.extend((*next..number).map(|overtaken| (overtaken, 0)));
            *next = number + 1;
        }
        self.head = Some(Head { number, consumed: 0, len });
    }

    #[inline]
    pub fn consume(&mut self, len: usize) {
        if let Some(head) = self.head.take_if(|head| {
            head.consumed += len;
            head.consumed >= head.len
        }) {
            self.count += 1;
            self.unreported += weight(head.len);
        }
    }

    /// The first frame that has not been consumed whole.
    pub fn first_lacking(&self) -> u64 {
        let overtaken = self.position.missing.keys().next().copied();
        overtaken
            .into_iter()
            .chain(self.head.as_ref().map(|head| head.number))
            .fold(self.position.next, u64::min)
    }

    /// Where the connection has ended.
    pub fn into_position(mut self) -> Position {
        self.position.missing.extend(self.head.map(|head| (head.number, head.consumed)));
        self.position
    }
}
