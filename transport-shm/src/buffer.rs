//! Memory that peers on this host can map and read in place.

use std::{
    collections::BTreeMap,
    io,
    ops::{Deref, DerefMut},
    os::fd::{AsFd, OwnedFd},
    slice,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::{Mutex, RwLock};
use rustix::fs::{self, FallocateFlags};

use crate::{
    mapping::Mapping,
    socket::{Note, Socket},
};

/// The live buffers by address, so that any slice of one is recognised.
static EXPORTS: RwLock<BTreeMap<usize, Arc<Export>>> = RwLock::new(BTreeMap::new());

/// A buffer as its peers know it.
pub(crate) struct Export {
    /// Never reused, so a peer cannot mistake a new buffer for an old one at the same address.
    pub id: u64,
    file: OwnedFd,
    len: usize,
    shared_with: Mutex<Vec<Weak<Socket>>>,
}

impl Export {
    /// The buffer that holds all of `bytes`, and their offset in it.
    pub fn holding(bytes: &[u8]) -> Option<(Arc<Self>, usize)> {
        let exports = EXPORTS.read();
        let (start, export) = exports.range(..=bytes.as_ptr().addr()).next_back()?;
        let offset = bytes.as_ptr().addr() - start;
        (offset + bytes.len() <= export.len).then(|| (export.clone(), offset))
    }

    /// Gives the peer the buffer's descriptor, unless it has it.
    pub fn share(&self, socket: &Arc<Socket>) -> io::Result<()> {
        let mut shared_with = self.shared_with.lock();
        if !shared_with.iter().any(|known| known.as_ptr() == Arc::as_ptr(socket)) {
            socket.send(Note::new(Note::SHARE, self.id, self.len), Some(self.file.as_fd()))?;
            shared_with.push(Arc::downgrade(socket));
        }
        Ok(())
    }
}

/// Zeroed, page-aligned bytes. Peers map them read-only.
pub struct SharedBytes {
    mapping: Mapping,
}

impl SharedBytes {
    /// Allocates `len` bytes, with their pages reserved.
    pub fn zeroed(len: usize) -> io::Result<Self> {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        let (mapping, file) = Mapping::create_large("rankwire-buffer", len)?;
        let id = LAST_ID.fetch_add(1, Ordering::Relaxed) + 1;
        let export = Export { id, file, len, shared_with: Mutex::default() };
        EXPORTS.write().insert(mapping.start().addr(), Arc::new(export));
        Ok(Self { mapping })
    }

    /// Whether `bytes` lie in one of these.
    pub fn holds(bytes: &[u8]) -> bool {
        Export::holding(bytes).is_some()
    }
}

impl Deref for SharedBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is initialised, and only this value can write it.
        unsafe { slice::from_raw_parts(self.mapping.start(), self.mapping.len()) }
    }
}

impl DerefMut for SharedBytes {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`. Peers read through mappings of their own, and discard what they
        // read unless a future that borrows these bytes confirms it.
        unsafe { slice::from_raw_parts_mut(self.mapping.start(), self.mapping.len()) }
    }
}

impl Drop for SharedBytes {
    fn drop(&mut self) {
        let Some(export) = EXPORTS.write().remove(&self.mapping.start().addr()) else { return };
        // The pages go back now, however long a peer takes to unmap them.
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fs::fallocate(&export.file, punch, 0, export.len as u64);
        for socket in export.shared_with.lock().iter().filter_map(Weak::upgrade) {
            let _ = socket.send(Note::new(Note::FORGET, export.id, 0), None);
        }
    }
}
