//! Shared memory for buffers and windows: many blocks to a file where files can grow, so that they take few descriptors.
//!
//! An offset is never used twice, and a block's pages go back when it is dropped. A forked child
//! gets a private copy of every block, as it does of other memory.

use std::{
    cell::Cell,
    collections::BTreeMap,
    io,
    sync::{Arc, Once, PoisonError, RwLock, RwLockWriteGuard, Weak},
};

use parking_lot::Mutex;
use rankwire_transport_api::{fork::Owner, log};

use crate::{
    mapping::Mapping,
    note::Note,
    os::{self, File, HUGE_PAGE, Snapshot, Socket, all_memory, release_pages},
};

/// The largest page that any processor has.
const ALIGNMENT: u64 = 64 << 10;

static ARENA: RwLock<Arena> = RwLock::new(Arena::new());

thread_local! {
    static FORKING: Cell<Option<(RwLockWriteGuard<'static, Arena>, Vec<Snapshot>)>> =
        const { Cell::new(None) };
}

struct Arena {
    /// By address, so that any slice of one is recognised.
    blocks: BTreeMap<usize, Arc<Export>>,
    /// The last is being filled.
    files: Vec<Weak<File>>,
    end: u64,
    last_id: u64,
}

/// A block as its peers know it.
pub(crate) struct Export {
    /// Never reused, so a peer cannot mistake a new block for an old one at the same address.
    pub id: u64,
    pub is_window: bool,
    file: Arc<File>,
    offset: u64,
    len: usize,
    shared_with: Mutex<Vec<Weak<Socket>>>,
}

/// Zeroed memory whose pages are reserved.
pub(crate) struct Block {
    pub mapping: Mapping,
    export: Arc<Export>,
    owner: Owner,
}

fn arena() -> RwLockWriteGuard<'static, Arena> {
    ARENA.write().unwrap_or_else(PoisonError::into_inner)
}

impl Arena {
    const fn new() -> Self {
        Self { blocks: BTreeMap::new(), files: Vec::new(), end: 0, last_id: 0 }
    }

    fn place(&mut self, len: usize, is_window: bool) -> io::Result<Export> {
        let alignment = if len >= HUGE_PAGE { HUGE_PAGE as u64 } else { ALIGNMENT };
        let mut offset = self.end.next_multiple_of(alignment);
        let capacity = os::room_in_file(self.files.len());
        let last = self.files.last().and_then(Weak::upgrade);
        let file = match last.filter(|_| offset + len as u64 <= capacity) {
            Some(file) => file,
            None => {
                let file = Arc::new(os::new_file("rankwire-buffers", len)?);
                self.files.retain(|file| file.strong_count() > 0);
                self.files.push(Arc::downgrade(&file));
                offset = 0;
                file
            }
        };
        self.end = offset + len as u64;
        self.last_id += 1;
        Ok(Export { id: self.last_id, is_window, file, offset, len, shared_with: Mutex::default() })
    }
}

impl Block {
    pub fn zeroed(len: usize, is_window: bool) -> io::Result<Self> {
        static HANDLERS: Once = Once::new();
        let owner = Owner::current();
        HANDLERS
            .call_once(|| rankwire_transport_api::os::at_fork(before_fork, in_parent, in_child));

        // Reserving more than there is would wake the out-of-memory killer instead of failing.
        if len as u128 > all_memory() {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let export = Arc::new(arena().place(len, is_window)?);
        let Export { file, offset, .. } = &*export;
        let mapping = os::reserve(file, *offset, len)
            .and_then(|()| Mapping::open_at(file, *offset, len, true))
            .inspect_err(|_| export.release())?;
        mapping.prefer_huge_pages();
        arena().blocks.insert(mapping.start().expose_provenance(), export.clone());
        Ok(Self { mapping, export, owner })
    }

    /// Whether `ulimit -f` leaves room for one of `len` bytes. The first refusal is a warning.
    pub fn is_allowed(len: usize) -> bool {
        static WARNING: Once = Once::new();
        let files = || arena().files.iter().filter(|file| file.strong_count() > 0).count();
        let is_allowed = len as u64 <= os::longest_file() && files() < os::MOST_FILES;
        if !is_allowed {
            WARNING.call_once(|| log!(WARN, "a Buffer or window of {len} bytes is ordinary memory, which peers reach more slowly: raise ulimit -f"));
        }
        is_allowed
    }

    /// How many there are.
    pub fn count() -> usize {
        ARENA.read().unwrap_or_else(PoisonError::into_inner).blocks.len()
    }

    /// Gives the pages back now, however long a peer takes to unmap them. They then read as zeros.
    pub fn release(&mut self) {
        if !self.owner.in_forked_child() {
            self.export.release();
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.owner.in_forked_child() {
            return;
        }
        arena().blocks.remove(&self.mapping.start().addr());
        for socket in self.export.shared_with.lock().iter().filter_map(Weak::upgrade) {
            let _ = socket.send(Note::new(Note::FORGET, self.export.id), &[]);
        }
    }
}

impl Export {
    /// The block that holds all of `len` bytes at `address`, and their offset in it.
    pub fn holding(address: usize, len: usize) -> Option<(Arc<Self>, usize)> {
        let arena = ARENA.read().unwrap_or_else(PoisonError::into_inner);
        let (start, export) = arena.blocks.range(..=address).next_back()?;
        (address - start + len <= export.len).then(|| (export.clone(), address - start))
    }

    /// Sends the peer what it needs to map the block, under `id`.
    pub fn send(&self, socket: &Socket, kind: u64, id: u64) -> io::Result<()> {
        let note = Note { kind, id, offset: self.offset, len: self.len as u64 };
        socket.send(note, &[&self.file])
    }

    /// Has the peer map a buffer, unless it has.
    pub fn share(&self, socket: &Arc<Socket>) -> io::Result<()> {
        let mut shared_with = self.shared_with.lock();
        if !shared_with.iter().any(|known| known.as_ptr() == Arc::as_ptr(socket)) {
            self.send(socket, Note::SHARE, self.id)?;
            shared_with.push(Arc::downgrade(socket));
        }
        Ok(())
    }

    fn release(&self) {
        release_pages(&self.file, self.offset, (self.len as u64).next_multiple_of(ALIGNMENT));
    }
}

/// The copies are made here, since the parent may write to its blocks before the child runs.
extern "C" fn before_fork() {
    let arena = arena();
    let copy = |(&start, export): (&usize, &Arc<Export>)| {
        // SAFETY: a block is mapped while it is listed, and the list stays locked over the fork.
        unsafe { Snapshot::of(start, export.len) }
    };
    let snapshots = arena.blocks.iter().map(copy).collect();
    let _ = FORKING.try_with(|forking| forking.set(Some((arena, snapshots))));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(Cell::take);
}

extern "C" fn in_child() {
    if let Ok(Some((mut arena, snapshots))) = FORKING.try_with(Cell::take) {
        snapshots.into_iter().for_each(Snapshot::replace_original);
        *arena = Arena::new();
    }
}
