//! A lock-free queue of records from one process to another, and the wake-up protocol around it.
//!
//! The ring is a row of cache-line cells. A record takes whole cells and starts with a stamp, which
//! is stored last and names the record's position. So the reader polls the very line that holds a
//! small record, and an old lap's stamp never looks new.
//!
//! Invariants:
//! - The word where the next record will start holds no stale payload: the writer clears it before
//!   it publishes the record in front of it.
//! - The reader reports its position only now and then, but before the writer can run out of room.
//! - A side that goes to sleep sets its flag and then looks again. The other side stores and then
//!   reads the flag. With a fence in between on both sides, one of them sees the other.

#[cfg(test)]
mod model;

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

pub const CELL: usize = 64;
pub const STAMP: usize = 8;
/// In place of a length: the rest of this lap is unused.
const PADDING: u64 = (1 << 31) - 1;
/// Beside a length: one bit that is the ring's user's to set.
const MARK: u64 = 1 << 30;

/// A word that both sides use.
#[derive(Clone, Copy)]
pub enum Word {
    /// The first of a cell.
    Stamp(usize),
    /// The position up to which the reader has finished.
    Head,
    ReaderAsleep,
    WriterAsleep,
}

/// The ring's memory. The model checker stands in for it, and so checks the real code.
pub trait Memory {
    /// A power of two.
    const CELLS: usize;
    fn load(&self, word: Word, order: Ordering) -> u64;
    fn store(&self, word: Word, value: u64, order: Ordering);
    fn swap(&self, word: Word, value: u64) -> u64;
    /// A sequentially consistent fence.
    fn fence(&self);
    fn write(&self, offset: usize, bytes: &[u8]);
    /// A hint.
    fn prepare_write(&self, _cell: usize) {}
    /// Likewise.
    fn prepare_read(&self, _cell: usize) {}
}

fn stamp(position: u64, len: u64) -> u64 {
    position << 32 | len << 1 | 1
}

fn cells_for(len: usize) -> usize {
    (STAMP + len).div_ceil(CELL)
}

/// The longest record in a ring of `cells`.
pub const fn longest_record(cells: usize) -> usize {
    cells / 4 * CELL - STAMP
}

/// Clears a sleeper's flag, and returns whether it must be woken.
#[inline]
fn must_wake(memory: &impl Memory, flag: Word) -> bool {
    memory.fence();
    memory.load(flag, Relaxed) != 0 && memory.swap(flag, 0) != 0
}

pub struct Writer<M> {
    memory: M,
    /// Positions count cells from the ring's creation.
    tail: u64,
    head: u64,
    /// The head when the writer last had to wait.
    stuck_at: u64,
    /// The cells whose first word could be mistaken for a stamp.
    tainted: Vec<bool>,
}

impl<M: Memory> Writer<M> {
    pub fn new(memory: M) -> Self {
        Self { memory, tail: 0, head: 0, stuck_at: 0, tainted: vec![false; M::CELLS] }
    }

    pub fn memory(&self) -> &M {
        &self.memory
    }

    pub fn tail(&self) -> u64 {
        self.tail
    }

    /// How far the reader has reported to be.
    pub fn refresh_head(&mut self) -> u64 {
        self.head = self.memory.load(Word::Head, Acquire).min(self.tail);
        self.head
    }

    /// Notes that the writer waits for the reader to get beyond the last refreshed head.
    pub fn note_stuck(&mut self) {
        self.stuck_at = self.head;
    }

    #[inline]
    fn cell(position: u64) -> usize {
        position as usize & (M::CELLS - 1)
    }

    /// The cells to skip, so that a record does not wrap round.
    #[inline]
    fn padding_before(&self, cells: usize) -> usize {
        let left = M::CELLS - Self::cell(self.tail);
        if cells > left { left } else { 0 }
    }

    #[inline]
    pub fn has_room(&mut self, len: usize) -> bool {
        let cells = cells_for(len);
        // One more, for the word that may need clearing.
        let end = self.tail + (self.padding_before(cells) + cells + 1) as u64;
        let fits = |head| end - head <= M::CELLS as u64;
        if fits(self.head) || fits(self.refresh_head()) {
            return true;
        }
        self.note_stuck();
        false
    }

    /// Appends a record that [has room](Self::has_room). Returns whether the reader must be woken.
    #[inline(always)]
    pub fn push<const N: usize>(&mut self, marked: bool, parts: [&[u8]; N]) -> bool {
        let len = parts.iter().map(|part| part.len()).sum();
        let cells = cells_for(len);
        let padding = self.padding_before(cells);
        if padding > 0 {
            self.publish(padding, PADDING);
        }
        let mut offset = Self::cell(self.tail) * CELL + STAMP;
        for part in parts {
            if !part.is_empty() {
                self.memory.write(offset, part);
                offset += part.len();
            }
        }
        self.publish(cells, len as u64 | if marked { MARK } else { 0 });
        let wake = must_wake(&self.memory, Word::ReaderAsleep);
        // Unless the reader gets there first, the next record then costs no cache miss.
        self.prepare_next();
        wake
    }

    /// Starts to take the next record's first two lines back from the reader.
    #[inline]
    pub fn prepare_next(&self) {
        self.memory.prepare_write(Self::cell(self.tail));
        self.memory.prepare_write(Self::cell(self.tail + 1));
    }

    #[inline(always)]
    fn publish(&mut self, cells: usize, len: u64) {
        let (first, next) = (Self::cell(self.tail), Self::cell(self.tail + cells as u64));
        if cells > 1 {
            self.tainted[first + 1..first + cells].fill(true);
        }
        if self.tainted[next] {
            self.tainted[next] = false;
            self.memory.store(Word::Stamp(next), 0, Relaxed);
        }
        self.memory.store(Word::Stamp(first), stamp(self.tail, len), Release);
        self.tail += cells as u64;
    }

    /// Asks to be woken when the reader moves on. Returns false if it has since the writer got stuck.
    pub fn sleep(&mut self) -> bool {
        self.memory.store(Word::WriterAsleep, 1, Relaxed);
        self.memory.fence();
        self.refresh_head() == self.stuck_at
    }

    pub fn stay_awake(&self) {
        self.memory.store(Word::WriterAsleep, 0, Relaxed);
    }
}

/// Where a record's bytes lie in the ring.
#[derive(Clone, Copy)]
pub struct Record {
    pub offset: usize,
    pub len: usize,
    pub marked: bool,
}

/// A stamp that no writer would have stored.
#[derive(Debug)]
pub struct Corrupt;

pub struct Reader<M> {
    memory: M,
    head: u64,
    reported: u64,
}

impl<M: Memory> Reader<M> {
    pub fn new(memory: M) -> Self {
        Self { memory, head: 0, reported: 0 }
    }

    pub fn memory(&self) -> &M {
        &self.memory
    }

    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Record>, Corrupt> {
        loop {
            let cell = Writer::<M>::cell(self.head);
            let word = self.memory.load(Word::Stamp(cell), Acquire);
            let len = word >> 1 & PADDING;
            if word != stamp(self.head, len) {
                return Ok(None);
            }
            if len == PADDING {
                self.head += (M::CELLS - cell) as u64;
                continue;
            }
            let record = Record {
                offset: cell * CELL + STAMP,
                len: (len & !MARK) as usize,
                marked: len & MARK != 0,
            };
            return if cell + cells_for(record.len) <= M::CELLS {
                Ok(Some(record))
            } else {
                Err(Corrupt)
            };
        }
    }

    /// Starts to fetch the next cells, for a reader that is behind.
    #[inline]
    pub fn read_ahead(&self) {
        (1..=4).for_each(|ahead| self.memory.prepare_read(Writer::<M>::cell(self.head + ahead)));
    }

    /// Finishes with a record. With `report`, the writer learns of it at once.
    ///
    /// Returns whether the writer must be woken.
    #[inline]
    pub fn pop(&mut self, record: Record, report: bool) -> bool {
        self.head += cells_for(record.len) as u64;
        if !report && self.head - self.reported < M::CELLS as u64 / 4 {
            return false;
        }
        self.reported = self.head;
        self.memory.store(Word::Head, self.head, Release);
        must_wake(&self.memory, Word::WriterAsleep)
    }

    /// Asks to be woken by the next record. Returns false if there is one already.
    pub fn sleep(&mut self) -> bool {
        self.memory.store(Word::ReaderAsleep, 1, Relaxed);
        self.memory.fence();
        matches!(self.peek(), Ok(None))
    }

    pub fn stay_awake(&self) {
        self.memory.store(Word::ReaderAsleep, 0, Relaxed);
    }
}
