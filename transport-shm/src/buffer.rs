//! Memory that peers on this host can map and read in place.

use std::{
    io,
    ops::{Deref, DerefMut},
    slice,
    sync::Arc,
};

use crate::arena::{Block, Export};

/// Linux allows a process 65,530 mappings by default, and the program needs some too.
const MOST_BLOCKS: usize = 16_384;

/// The buffer that holds all of `bytes`, and their offset in it.
pub(crate) fn holding(bytes: &[u8]) -> Option<(Arc<Export>, usize)> {
    Export::holding(bytes.as_ptr().addr(), bytes.len()).filter(|(export, _)| !export.is_window)
}

/// Zeroed, page-aligned bytes. Peers map them read-only.
pub struct SharedBytes(Block);

impl SharedBytes {
    /// Allocates `len` bytes, with their pages reserved.
    pub fn zeroed(len: usize) -> io::Result<Self> {
        Block::zeroed(len, false).map(Self)
    }

    /// Whether the process can have one more, of `len` bytes.
    pub fn has_room(len: usize) -> bool {
        Block::count() < MOST_BLOCKS && Block::is_allowed(len)
    }

    /// Whether `bytes` lie in one of these.
    pub fn holds(bytes: &[u8]) -> bool {
        holding(bytes).is_some()
    }
}

impl Deref for SharedBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is initialised, and only this value can write it.
        unsafe { slice::from_raw_parts(self.0.mapping.start(), self.0.mapping.len()) }
    }
}

impl DerefMut for SharedBytes {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`. Peers read through mappings of their own, and discard what they
        // read unless a future that borrows these bytes confirms it.
        unsafe { slice::from_raw_parts_mut(self.0.mapping.start(), self.0.mapping.len()) }
    }
}

impl Drop for SharedBytes {
    fn drop(&mut self) {
        self.0.release();
    }
}
