//! Memory that peers on this host map for writing too.

use std::{
    future::poll_fn,
    io, mem,
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
    task::Poll,
};

use rankwire_transport_api::{
    BoxFuture,
    remote::{RemoteMemory, WindowMemory},
};

use crate::{
    arena::{Block, Export},
    mapping::Mapping,
    note::Note,
    os::Socket,
};

/// Other tasks get a turn after a copy of this length.
const BYTES_PER_POLL: usize = 4 << 20;

/// The zeroed memory of a window.
pub struct SharedWindow {
    memory: Memory,
    is_unreachable: AtomicBool,
}

enum Memory {
    Shared(Block),
    /// Its owner serves the peers' accesses.
    Private(Mapping),
}

impl SharedWindow {
    /// Allocates `len` bytes, and at least one, with their pages reserved.
    pub fn zeroed(len: usize) -> io::Result<Self> {
        let memory = match len.max(1) {
            len if Block::is_allowed(len) => Memory::Shared(Block::zeroed(len, true)?),
            len => Memory::Private(Mapping::private(len)?),
        };
        Ok(Self { memory, is_unreachable: false.into() })
    }

    fn mapping(&self) -> &Mapping {
        match &self.memory {
            Memory::Shared(block) => &block.mapping,
            Memory::Private(mapping) => mapping,
        }
    }

    /// Says that no peer can be reading it, so that its pages go back when it is dropped.
    ///
    /// Otherwise they stay as long as their file, since a `get` would take zeros for the contents.
    pub fn mark_unreachable(&self) {
        self.is_unreachable.store(true, Ordering::Relaxed);
    }
}

impl WindowMemory for SharedWindow {
    fn start(&self) -> *mut u8 {
        self.mapping().start()
    }

    fn size(&self) -> usize {
        self.mapping().len()
    }
}

impl Drop for SharedWindow {
    fn drop(&mut self) {
        if let (Memory::Shared(block), true) = (&mut self.memory, *self.is_unreachable.get_mut()) {
            block.release();
        }
    }
}

/// Lets the peer map `memory`, if that is a [`SharedWindow`], under a new id.
pub(crate) fn expose(memory: &dyn WindowMemory, socket: &Socket) -> Option<u64> {
    static LAST_ID: AtomicU64 = AtomicU64::new(0);
    let (export, _) = Export::holding(memory.start().addr(), memory.size())?;
    let id = LAST_ID.fetch_add(1, Ordering::Relaxed) + 1;
    (export.is_window && export.send(socket, Note::EXPOSE, id).is_ok()).then_some(id)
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

impl RemoteMemory for Attached {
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
