//! The layout of the memory that one pair shares.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering, fence},
};

use rankwire_transport_api::span::Span;

use crate::{
    mapping::Mapping,
    ring::{self, CELL, Memory, Word},
};

const RING: usize = 64 << 10;
const CONTROL: usize = 4096;
/// Words this far apart share no cache line, nor a pair of lines that is fetched together.
const APART: usize = 128;
const WORDS_PER_DIRECTION: usize = 4;

/// The bounce buffers follow.
pub const RINGS_END: usize = CONTROL + 2 * RING;
pub const LONGEST_RECORD: usize = ring::longest_record(RING / CELL);
/// Where the creator puts a random number, to prove that the memory is shared.
pub const PROOF: usize = 2 * WORDS_PER_DIRECTION * APART;

/// One direction of a segment.
#[derive(Clone)]
pub struct Direction {
    mapping: Arc<Mapping>,
    words: usize,
    ring: usize,
}

impl Direction {
    pub fn both(mapping: &Arc<Mapping>) -> [Self; 2] {
        [0, 1].map(|index| Self {
            mapping: mapping.clone(),
            words: index * WORDS_PER_DIRECTION * APART,
            ring: CONTROL + index * RING,
        })
    }

    #[inline]
    fn word(&self, word: Word) -> &AtomicU64 {
        self.mapping.word(match word {
            Word::Stamp(cell) => self.ring + cell * CELL,
            Word::Head => self.words,
            Word::ReaderAsleep => self.words + APART,
            Word::WriterAsleep => self.words + 2 * APART,
        })
    }

    /// Set once the kernel has kept this direction's reader from the writer's private memory.
    #[inline]
    pub fn reads_refused(&self) -> &AtomicU64 {
        self.mapping.word(self.words + 3 * APART)
    }

    #[inline]
    pub fn bytes(&self, record: ring::Record) -> Span<'_> {
        self.mapping.span().skip(self.ring + record.offset).take(record.len)
    }
}

impl Memory for Direction {
    const CELLS: usize = RING / CELL;

    #[inline]
    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    #[inline]
    fn store(&self, word: Word, value: u64, order: Ordering) {
        self.word(word).store(value, order);
    }

    #[inline]
    fn swap(&self, word: Word, value: u64) -> u64 {
        self.word(word).swap(value, Ordering::Relaxed)
    }

    #[inline]
    fn fence(&self) {
        fence(Ordering::SeqCst);
    }

    #[inline]
    fn prepare_write(&self, cell: usize) {
        self.mapping.prepare_write(self.ring + cell * CELL);
    }

    #[inline]
    fn prepare_read(&self, cell: usize) {
        self.mapping.prepare_read(self.ring + cell * CELL);
    }

    #[inline(always)]
    fn write(&self, offset: usize, bytes: &[u8]) {
        self.mapping.write(self.ring + offset, bytes);
    }
}
