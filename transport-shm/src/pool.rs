//! One rank's chunks for bulk payload. All its links draw on them, so memory per peer stays small.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    sync::{Arc, atomic::Ordering},
};

use parking_lot::Mutex;

use crate::{
    mapping::Mapping,
    os::{self, File},
    ring::{Memory, Word, Writer},
    segment::Direction,
};

/// Small enough to stay in the cache from the writer's copy to the reader's use.
pub const CHUNK: usize = 16 << 10;
const CHUNKS: usize = 128;
/// A pool is shorter only under `ulimit -f`.
pub const POOL: usize = CHUNKS * CHUNK;
/// A reader that has stopped must leave chunks for the others.
const MOST_PER_LINK: usize = CHUNKS / 2;
/// Asking how far the reader is costs a cache miss, so a few chunks go out first.
const RECLAIM_FROM: usize = 8;
/// Running further ahead of a reader that is reading only fills both caches. So a writer with that
/// many chunks out is refused this often, for some microseconds, before it takes the reader to be away.
const PATIENCE: u32 = 200;

pub struct Pool {
    pub mapping: Mapping,
    pub file: File,
    ledger: Mutex<Ledger>,
}

struct Ledger {
    /// The last is the likeliest to be in the cache.
    free: Vec<usize>,
    borrowers: BTreeMap<u64, Borrower>,
    last_id: u64,
}

struct Borrower {
    ring: Direction,
    /// Each chunk, with the position at which its record was written.
    chunks: VecDeque<(u64, usize)>,
    closed: bool,
}

impl Borrower {
    /// How far its reader has reported to be.
    fn head(&self) -> u64 {
        self.ring.load(Word::Head, Ordering::Acquire)
    }

    fn reclaim(&mut self, head: u64, free: &mut Vec<usize>) {
        while let Some((_, chunk)) = self.chunks.pop_front_if(|(position, _)| *position < head) {
            free.push(chunk);
        }
    }
}

impl Pool {
    pub fn new() -> io::Result<Self> {
        let chunks = (os::longest_file() / CHUNK as u64).clamp(1, CHUNKS as u64) as usize;
        let (mapping, file) = Mapping::create("rankwire-pool", chunks * CHUNK)?;
        let ledger =
            Ledger { free: (0..chunks).rev().collect(), borrowers: BTreeMap::new(), last_id: 0 };
        Ok(Self { mapping, file, ledger: Mutex::new(ledger) })
    }
}

pub enum Chunk {
    /// The offset of one to fill.
    At(usize),
    /// This link's reader will give one back.
    Later,
    /// Other links hold them all.
    Never,
}

/// One link's use of the pool.
pub struct Account {
    pub pool: Arc<Pool>,
    id: u64,
    patience: u32,
    /// Since a chunk last came back.
    refusals: u32,
}

impl Account {
    /// Ends that share a core never wait for each other while there is a chunk.
    pub fn open(pool: Arc<Pool>, ring: Direction, is_crowded: bool) -> Self {
        let id = {
            let ledger = &mut *pool.ledger.lock();
            ledger.last_id += 1;
            ledger
                .borrowers
                .insert(ledger.last_id, Borrower { ring, chunks: VecDeque::new(), closed: false });
            ledger.last_id
        };
        Self { pool, id, patience: if is_crowded { 0 } else { PATIENCE }, refusals: 0 }
    }

    /// A chunk for the next record of `writer`, which must take one cell.
    pub fn take(&mut self, writer: &mut Writer<Direction>) -> Chunk {
        let Ledger { free, borrowers, .. } = &mut *self.pool.ledger.lock();
        if free.is_empty() {
            borrowers.retain(|_, other| {
                other.reclaim(other.head(), free);
                !(other.closed && other.chunks.is_empty())
            });
        }
        let Some(own) = borrowers.get_mut(&self.id) else { return Chunk::Never };
        if own.chunks.len() >= RECLAIM_FROM || free.is_empty() {
            let out = own.chunks.len();
            own.reclaim(writer.refresh_head(), free);
            self.refusals =
                if own.chunks.len() < out { 0 } else { self.refusals.saturating_add(1) };
        }
        let most = if self.refusals < self.patience { RECLAIM_FROM } else { MOST_PER_LINK };
        if own.chunks.len() < most
            && let Some(chunk) = free.pop()
        {
            own.chunks.push_back((writer.tail(), chunk));
            return Chunk::At(chunk * CHUNK);
        }
        writer.note_stuck();
        if own.chunks.is_empty() { Chunk::Never } else { Chunk::Later }
    }

    /// Ends the link. A reader that may still live keeps its chunks until it has read them.
    pub fn close(&self, reader_is_gone: bool) {
        let Ledger { free, borrowers, .. } = &mut *self.pool.ledger.lock();
        if let Some(own) = borrowers.get_mut(&self.id) {
            own.closed = true;
            own.reclaim(if reader_is_gone { u64::MAX } else { own.head() }, free);
            if own.chunks.is_empty() {
                borrowers.remove(&self.id);
            }
        }
    }
}
