//! A rank's registered chunks, which all its links share.

use std::{
    io, mem,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use rankwire_transport_api::span::Span;

use crate::{
    bell::Bell,
    nic::{Access, Hold, Memory, Nic, Registration},
    pages::Pages,
};

pub const CHUNK: usize = 128 << 10;
const CHUNKS: [usize; 3] = [24, 24, 15];
/// One more chunk takes what is read only to try a rail.
pub const SINK: usize = (CHUNKS[0] + CHUNKS[1] + CHUNKS[2]) * CHUNK;
pub const POOL: usize = SINK + CHUNK;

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
    /// The last one freed is the likeliest to be in the cache.
    free: Vec<Place>,
    waiting: Vec<Weak<Bell>>,
}

enum Place {
    Offset(usize),
    /// Stands in for a chunk that work on a closed rail still holds.
    Spare(Box<Spare>),
}

struct Spare {
    // Declared first, so that they end before the pages do. Each has the number of its domain.
    registrations: Mutex<Vec<(usize, Registration)>>,
    pages: Pages,
}

/// A chunk, until it is dropped.
pub struct Chunk {
    pool: Arc<Pool>,
    shelf: Use,
    place: Place,
    is_abandoned: AtomicBool,
}

impl Pool {
    pub fn new() -> io::Result<Self> {
        let mut places = (0..SINK).step_by(CHUNK).map(Place::Offset);
        let shelves = CHUNKS.map(|count| {
            Mutex::new(Shelf { free: places.by_ref().take(count).collect(), waiting: Vec::new() })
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
            return free.pop().map(|place| Chunk {
                pool: self.clone(),
                shelf,
                place,
                is_abandoned: false.into(),
            });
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

    fn add(&self, shelf: Use, place: Place) {
        let waiting = {
            let mut shelf = self.shelves[shelf as usize].lock();
            shelf.free.push(place);
            mem::take(&mut shelf.waiting)
        };
        waiting.iter().filter_map(Weak::upgrade).for_each(|bell| bell.ring());
    }
}

impl Hold for Pool {}

impl Chunk {
    fn locate(&self) -> (&Pages, usize) {
        match &self.place {
            Place::Offset(offset) => (&self.pool.pages, *offset),
            Place::Spare(spare) => (&spare.pages, 0),
        }
    }

    pub fn address(&self) -> u64 {
        let (pages, offset) = self.locate();
        pages.address(offset, CHUNK)
    }

    /// Its local key for `nic`, with which the pool has the registration `of_pool`.
    pub fn key(&self, nic: &dyn Nic, of_pool: &Registration) -> io::Result<u64> {
        let Place::Spare(spare) = &self.place else { return Ok(of_pool.local_key) };
        let registrations = &mut *spare.registrations.lock();
        if let Some((_, known)) = registrations.iter().find(|(domain, _)| *domain == nic.domain()) {
            return Ok(known.local_key);
        }
        // SAFETY: pages are reached only through raw pointers.
        let registration = unsafe { nic.register(Memory::of(&spare.pages), Access::LocalWrite) }?;
        let key = registration.local_key;
        registrations.push((nic.domain(), registration));
        Ok(key)
    }

    pub fn write(&self, at: usize, bytes: &[u8]) {
        assert!(at + bytes.len() <= CHUNK);
        let (pages, offset) = self.locate();
        pages.write(offset + at, bytes);
    }

    pub fn span(&self, len: usize) -> Span<'_> {
        let (pages, offset) = self.locate();
        pages.span(offset, CHUNK).take(len)
    }

    pub fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Relaxed)
    }
}

impl Hold for Chunk {
    fn abandon(&self) {
        if !self.is_abandoned()
            && let Ok(pages) = Pages::new(CHUNK)
        {
            self.pool.add(
                self.shelf,
                Place::Spare(Box::new(Spare { registrations: Mutex::default(), pages })),
            );
        }
        self.is_abandoned.store(true, Relaxed);
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        // One that was abandoned has been made up for.
        if !self.is_abandoned() {
            self.pool.add(self.shelf, mem::replace(&mut self.place, Place::Offset(SINK)));
        }
    }
}
