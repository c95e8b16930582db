//! Memory that peers on this host map for writing too.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    io, mem,
    os::fd::{AsFd, OwnedFd},
    sync::atomic::{AtomicU64, Ordering},
    task::Poll,
};

use parking_lot::RwLock;
use rankwire_core::{
    exposure::{Exposed, PeerWindow},
    link::BoxFuture,
};

use crate::{
    mapping::Mapping,
    socket::{Note, Socket},
};

/// Other tasks get a turn after a copy of this length.
const BYTES_PER_POLL: usize = 4 << 20;

/// The files of the live windows by address. No buffer is among them, so none is ever written.
static FILES: RwLock<BTreeMap<usize, OwnedFd>> = RwLock::new(BTreeMap::new());

/// The zeroed memory of a window. Its pages go back once the peers have unmapped it too.
pub struct SharedWindow(Mapping);

impl SharedWindow {
    /// Allocates `len` bytes, and at least one, with their pages reserved.
    pub fn zeroed(len: usize) -> io::Result<Self> {
        let (mapping, file) = Mapping::create_large("rankwire-window", len.max(1))?;
        FILES.write().insert(mapping.start().addr(), file);
        Ok(Self(mapping))
    }
}

impl Exposed for SharedWindow {
    fn start(&self) -> *mut u8 {
        self.0.start()
    }

    fn size(&self) -> usize {
        self.0.len()
    }
}

impl Drop for SharedWindow {
    fn drop(&mut self) {
        // No hole is punched: a peer's `get` that is under way would take zeros for the contents.
        FILES.write().remove(&self.0.start().addr());
    }
}

/// Gives the peer the descriptor of `memory`, if that is a [`SharedWindow`], under a new id.
pub(crate) fn expose(memory: &dyn Exposed, socket: &Socket) -> Option<u64> {
    static LAST_ID: AtomicU64 = AtomicU64::new(0);
    let files = FILES.read();
    let file = files.get(&memory.start().addr())?;
    let id = LAST_ID.fetch_add(1, Ordering::Relaxed) + 1;
    socket.send(Note::new(Note::EXPOSE, id, memory.size()), Some(file.as_fd())).ok()?;
    Some(id)
}

/// A peer's window, mapped for writing.
pub(crate) struct Attached(pub Mapping);

async fn yield_now() {
    let mut yielded = false;
    let yielding = poll_fn(|context| {
        if mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    });
    yielding.await;
}

impl PeerWindow for Attached {
    fn put<'a>(&'a self, offset: usize, bytes: &'a [u8]) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async move {
            for (index, part) in bytes.chunks(BYTES_PER_POLL).enumerate() {
                if index > 0 {
                    yield_now().await;
                }
                self.0.write(offset + index * BYTES_PER_POLL, part);
            }
            Ok(())
        })
    }

    fn get<'a>(
        &'a self,
        offset: usize,
        destination: &'a mut [u8],
    ) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async move {
            for (index, part) in destination.chunks_mut(BYTES_PER_POLL).enumerate() {
                if index > 0 {
                    yield_now().await;
                }
                self.0.span().skip(offset + index * BYTES_PER_POLL).take(part.len()).copy_to(part);
            }
            Ok(())
        })
    }

    fn settle(&self) -> BoxFuture<'_, io::Result<()>> {
        // Bytes move only inside a poll.
        Box::pin(async { Ok(()) })
    }
}
