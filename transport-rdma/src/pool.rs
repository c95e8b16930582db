//! A rank's registered chunks, which all its links share.

use std::{
    io, mem,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use rankwire_transport_api::span::Span;

use crate::{bell::Bell, verbs::Pages};

pub const CHUNK: usize = 128 << 10;
const CHUNKS: [usize; 3] = [24, 24, 16];
pub const POOL: usize = (CHUNKS[0] + CHUNKS[1] + CHUNKS[2]) * CHUNK;

/// Each use has chunks of its own, so that a peer that reads nothing cannot hold up the others.
#[derive(Clone, Copy)]
pub enum Use {
    Sending,
    Receiving,
    Windows,
}

pub struct Pool {
    pub pages: Pages,
    shelves: [Mutex<Shelf>; 3],
}

struct Shelf {
    /// Offsets. The last one freed is the likeliest to be in the cache.
    free: Vec<usize>,
    waiting: Vec<Weak<Bell>>,
}

/// A chunk, until it is dropped.
pub struct Chunk {
    pool: Arc<Pool>,
    shelf: Use,
    pub offset: usize,
}

impl Pool {
    pub fn new() -> io::Result<Self> {
        let mut offsets = (0..POOL).step_by(CHUNK);
        let shelves = CHUNKS.map(|count| {
            Mutex::new(Shelf { free: offsets.by_ref().take(count).collect(), waiting: Vec::new() })
        });
        Ok(Self { pages: Pages::new(POOL)?, shelves })
    }

    /// Takes a chunk if more than `reserve` are free. If not, `bell` rings when one is given back.
    pub fn take(
        self: &Arc<Self>,
        shelf: Use,
        reserve: usize,
        bell: Option<&Arc<Bell>>,
    ) -> Option<Chunk> {
        let Shelf { free, waiting } = &mut *self.shelves[shelf as usize].lock();
        if free.len() > reserve {
            return free.pop().map(|offset| Chunk { pool: self.clone(), shelf, offset });
        }
        if let Some(bell) = bell
            && !waiting.iter().any(|known| known.as_ptr() == Arc::as_ptr(bell))
        {
            waiting.push(Arc::downgrade(bell));
        }
        None
    }

    /// Whether somebody waits for a chunk.
    pub fn is_awaited(&self, shelf: Use) -> bool {
        !self.shelves[shelf as usize].lock().waiting.is_empty()
    }
}

impl Chunk {
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= CHUNK);
        self.pool.pages.write(self.offset + offset, bytes);
    }

    pub fn span(&self, len: usize) -> Span<'_> {
        self.pool.pages.span(self.offset, CHUNK).take(len)
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        let waiting = {
            let mut shelf = self.pool.shelves[self.shelf as usize].lock();
            shelf.free.push(self.offset);
            mem::take(&mut shelf.waiting)
        };
        waiting.iter().filter_map(Weak::upgrade).for_each(|bell| bell.ring());
    }
}
