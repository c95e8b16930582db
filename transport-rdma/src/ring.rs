//! The stream of records in each direction of a link.
//!
//! The sender writes a record to its outbox, and the device copies it to the same place in the
//! peer's inbox. It stays in the outbox until the peer has consumed it, so it can be sent again by
//! another way. A record that starts near the end runs on into spare room, and so is never split.

use std::io;

use bytemuck::{Pod, Zeroable};
use rankwire_transport_api::frame::{Header, WHOLE_FRAME};

use crate::{pairing::MOST_RAILS, pool::CHUNK};

/// Records start and end at multiples of this.
pub const CELL: usize = size_of::<Preamble>();
/// What all of a rank's rings may take, as long as none has to be smaller than the smallest.
const BUDGET: usize = 16 << 20;
const SIZES: [usize; 4] = [128 << 10, 64 << 10, 32 << 10, 16 << 10];

pub fn malformed(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Preamble {
    pub header: Header,
    /// Of the frame's payload.
    pub len: u32,
    /// [`EAGER`] or [`REMOTE`].
    pub mark: u32,
}

/// The payload follows.
pub const EAGER: u32 = u32::from_le_bytes(*b"here");
/// A [`RemoteAddress`] follows, from which the receiver reads the payload.
pub const REMOTE: u32 = u32::from_le_bytes(*b"pull");

/// Bytes in a peer's memory, with the key to them on each rail.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct RemoteAddress {
    pub address: u64,
    pub keys: [u64; MOST_RAILS],
}

impl Preamble {
    /// The length of the whole record.
    #[inline]
    pub fn stride(&self) -> usize {
        let rest = if self.mark == EAGER { self.len as usize } else { size_of::<RemoteAddress>() };
        (CELL + rest).next_multiple_of(CELL)
    }

    #[inline]
    pub fn is_valid(&self, shape: Shape) -> bool {
        let len = self.len as usize;
        self.mark == EAGER && len <= shape.largest_eager()
            || self.mark == REMOTE && (WHOLE_FRAME + 1..=CHUNK).contains(&len)
    }
}

/// The layout of a link's memory: the inbox, and then the outbox.
#[derive(Clone, Copy)]
pub struct Shape {
    pub size: usize,
}

impl Shape {
    /// Rings shrink as the job grows.
    pub fn for_job(ranks: usize) -> Self {
        let fits = |shape: &Self| shape.memory() * ranks.saturating_sub(1) <= BUDGET;
        SIZES.map(|size| Self { size }).into_iter().find(fits).unwrap_or(Self { size: SIZES[3] })
    }

    /// Small enough to fit while a quarter of the ring waits to be reported as consumed.
    #[inline]
    pub fn largest_eager(self) -> usize {
        (self.size / 8).max(2 * WHOLE_FRAME)
    }

    #[inline]
    fn half(self) -> usize {
        (self.size + CELL + self.largest_eager()).next_multiple_of(4096)
    }

    pub fn memory(self) -> usize {
        2 * self.half()
    }

    /// Where the record at `position` of the incoming stream starts.
    #[inline]
    pub fn inbox(self, position: u64) -> usize {
        position as usize & (self.size - 1)
    }

    #[inline]
    pub fn outbox(self, position: u64) -> usize {
        self.half() + self.inbox(position)
    }

    /// A byte of the inbox that no record reaches, for a write that brings only a [`Word`].
    #[inline]
    pub fn spare(self) -> usize {
        self.half() - 1
    }

    /// Whether `len` bytes from `position` on lie within the inbox.
    pub fn admits(self, position: u64, len: usize) -> bool {
        len <= self.half() - self.inbox(position)
    }
}

/// Positions in the outgoing stream.
#[derive(Default)]
pub struct Outbox {
    pub written: u64,
    pub posted: u64,
    /// What the peer has consumed.
    pub freed: u64,
    /// The end of the last record that reached the end of the ring.
    wrapped: u64,
}

impl Outbox {
    #[inline]
    pub fn has_room(&self, shape: Shape, stride: usize) -> bool {
        (self.written - self.freed) as usize + stride <= shape.size
    }

    #[inline]
    pub fn append(&mut self, shape: Shape, stride: usize) {
        let wraps = shape.inbox(self.written) + stride >= shape.size;
        self.written += stride as u64;
        if wraps {
            self.wrapped = self.written;
        }
    }

    /// The position, no earlier than what is freed, for which the peer gave these `cells`.
    #[inline]
    pub fn locate(&self, cells: u16) -> u64 {
        self.freed + u64::from(cells.wrapping_sub(cells_of(self.freed)) & CELL_BITS) * CELL as u64
    }

    /// How many of the bytes that are not posted yet lie in one piece.
    #[inline]
    pub fn next_run(&self) -> usize {
        ((if self.posted < self.wrapped { self.wrapped } else { self.written }) - self.posted)
            as usize
    }
}

/// Positions in the incoming stream.
#[derive(Default)]
pub struct Inbox {
    pub arrived: u64,
    /// Records up to here are checked, and their reads queued.
    pub scanned: u64,
    pub consumed: u64,
    /// What the peer has been told of `consumed`.
    pub reported: u64,
}

/// Three running totals, each cut to its low bits.
#[derive(Clone, Copy)]
pub struct Credit {
    /// Cells of the ring that were consumed.
    pub cells: u16,
    /// Writes that were seen on this rail, each of which used up a receive.
    pub writes: u8,
    /// Remote payloads that were read.
    pub reads: u8,
}

/// The number that goes with a write.
#[derive(Clone, Copy)]
pub enum Word {
    Credit(Credit),
    /// How often each rail has been closed, in two bits each, and how many `cells` of the stream have arrived.
    Closed {
        closes: u16,
        cells: u16,
    },
}

/// The bits of a count of cells that travel. They span more than any ring.
const CELL_BITS: u16 = 0x7fff;

/// A position in a stream, as it travels.
#[inline]
pub fn cells_of(position: u64) -> u16 {
    (position / CELL as u64) as u16 & CELL_BITS
}

impl From<u32> for Word {
    #[inline]
    fn from(number: u32) -> Self {
        let (cells, second, third) = (number as u16, (number >> 16) as u8, (number >> 24) as u8);
        if cells <= CELL_BITS {
            Self::Credit(Credit { cells, writes: second, reads: third })
        } else {
            Self::Closed { closes: (number >> 16) as u16, cells: cells & CELL_BITS }
        }
    }
}

impl From<Word> for u32 {
    #[inline]
    fn from(word: Word) -> Self {
        let (first, second, third) = match word {
            Word::Credit(Credit { cells, writes, reads }) => (cells, writes, reads),
            Word::Closed { closes, cells } => {
                (cells | !CELL_BITS, closes as u8, (closes >> 8) as u8)
            }
        };
        Self::from(first) | Self::from(second) << 16 | Self::from(third) << 24
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// Every record is filled with its own number, and must arrive so, however posts lag or repeat.
    #[test]
    fn records_survive_wrapping_and_being_sent_again() {
        for (seed, size) in (0..8).zip(SIZES.into_iter().cycle()) {
            let (shape, mut random) = (Shape { size }, fastrand::Rng::with_seed(seed));
            let (mut memory, mut outbox) = (vec![0u8; shape.memory()], Outbox::default());
            let (mut unconsumed, mut count) = (VecDeque::new(), 0u8);
            while outbox.freed < 40 * size as u64 {
                let stride = (CELL + random.usize(..=shape.largest_eager())).next_multiple_of(CELL);
                match random.u8(..8) {
                    0..4 if outbox.has_room(shape, stride) => {
                        count = count.wrapping_add(1);
                        memory[shape.outbox(outbox.written)..][..stride].fill(count);
                        unconsumed.push_back((stride, count));
                        outbox.append(shape, stride);
                    }
                    4 => {
                        let (from, len) = (shape.outbox(outbox.posted), outbox.next_run());
                        assert!(shape.admits(outbox.posted, len));
                        memory.copy_within(from..from + len, shape.inbox(outbox.posted));
                        outbox.posted += len as u64;
                    }
                    5 if random.u8(..8) == 0 => outbox.posted = outbox.freed,
                    6.. if outbox.freed < outbox.posted => {
                        let (stride, count) = unconsumed.pop_front().unwrap();
                        let record = &memory[shape.inbox(outbox.freed)..][..stride];
                        assert!(record.iter().all(|&byte| byte == count), "seed {seed}");
                        outbox.freed += stride as u64;
                    }
                    _ => {}
                }
            }
        }
    }
}
