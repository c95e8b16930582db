//! Working memory that is kept between calls, since fresh pages cost more than a reduction.

use std::{
    mem,
    ops::{Deref, DerefMut},
};

use parking_lot::Mutex;
use rankwire_transport_api::copy::FillFrom;

const INLINE: usize = 64;
/// What the process keeps when no collective runs.
const KEPT_BYTES: usize = 8 << 20;
const KEPT_BUFFERS: usize = 16;

static SPARE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// Bytes with unspecified contents. A few need no allocation and no lock.
pub(crate) struct Scratch {
    inline: [u8; INLINE],
    heap: Vec<u8>,
    len: usize,
}

impl Scratch {
    #[inline]
    pub fn new(len: usize) -> Self {
        Self { inline: [0; INLINE], heap: if len > INLINE { take(len) } else { Vec::new() }, len }
    }

    pub fn copy_of(bytes: &[u8]) -> Self {
        let mut copy = Self::new(bytes.len());
        copy.fill_from(bytes);
        copy
    }
}

fn take(len: usize) -> Vec<u8> {
    let mut spare = SPARE.lock();
    let best = (0..spare.len())
        .filter(|&index| spare[index].len() >= len)
        .min_by_key(|&index| spare[index].len());
    let kept = best.map(|index| spare.remove(index));
    drop(spare);
    kept.unwrap_or_else(|| vec![0; len])
}

fn give_back(bytes: Vec<u8>) {
    let mut spare = SPARE.lock();
    spare.push(bytes);
    while spare.len() > KEPT_BUFFERS || spare.iter().map(Vec::len).sum::<usize>() > KEPT_BYTES {
        spare.remove(0);
    }
}

impl Drop for Scratch {
    #[inline]
    fn drop(&mut self) {
        if self.len > INLINE {
            give_back(mem::take(&mut self.heap));
        }
    }
}

impl Deref for Scratch {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        if self.len > INLINE { &self.heap[..self.len] } else { &self.inline[..self.len] }
    }
}

impl DerefMut for Scratch {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        if self.len > INLINE { &mut self.heap[..self.len] } else { &mut self.inline[..self.len] }
    }
}
