//! Reaching a peer's memory in place.
//!
//! The owner *exposes* memory and gets a [`RemoteKey`]. It sends that to the peer, which *opens* it.
//! Messages, collectives and windows all go this way, on the host and on devices.

use std::{io, ops::Range, sync::Arc};

pub use crate::key::RemoteKey;
use crate::{BoxFuture, device::NicBuffer, span::Span};

/// Host memory for a link to [expose](crate::link::Link::expose).
#[derive(Clone, Copy)]
pub enum Exposed<'a> {
    /// For the peer to read. It may be freed at any time, so a read counts only once this rank has
    /// confirmed that it was not.
    Bytes(&'a [u8]),
    /// For the peer to read and write. The link keeps it alive until the key is revoked.
    Window(&'a Arc<dyn WindowMemory>),
}

/// The memory of a window on this rank. It stays mapped for as long as the value lives.
pub trait WindowMemory: Send + Sync {
    /// Its first byte, at the start of a page.
    fn start(&self) -> *mut u8;
    /// Its length in bytes.
    fn size(&self) -> usize;
}

/// Host memory of a peer, opened by its key. The caller has checked every range.
///
/// [Bytes](Exposed::Bytes) support `read`, and a [window](Exposed::Window) `put`, `get` and
/// `settle`. After an error, the caller has the bytes sent in frames instead. A slice is touched only
/// while the future that borrows it is polled.
pub trait RemoteMemory: Send + Sync {
    /// The bytes themselves, if they are mapped into this process.
    fn mapped(&self) -> Option<Span<'_>> {
        None
    }

    /// Fills `destination` from `offset` on, at once.
    fn read(&self, _offset: usize, _destination: &mut [u8]) -> io::Result<()> {
        unsupported()
    }

    /// Fills `destination` from `offset` on.
    fn get<'a>(
        &'a self,
        offset: usize,
        destination: &'a mut [u8],
    ) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async move { self.read(offset, destination) })
    }

    /// Has NICs fill the bytes `to` of `landing`, from `offset` on in the peer's device. They may go on after the
    /// future is dropped or has failed, and hold `landing` meanwhile.
    fn get_to_device<'a>(
        &'a self,
        _offset: usize,
        _landing: &'a NicBuffer,
        _to: Range<usize>,
    ) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async { unsupported() })
    }

    /// Likewise reads the random number of the peer's allocation over each NIC, to the first words of `landing`.
    /// Returns what those must now hold.
    fn get_proofs<'a>(&'a self, _landing: &'a NicBuffer) -> BoxFuture<'a, io::Result<Vec<u64>>> {
        Box::pin(async { unsupported().map(|()| Vec::new()) })
    }

    /// Ends once `bytes` are in the peer's memory.
    fn put<'a>(&'a self, _offset: usize, _bytes: &'a [u8]) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async { unsupported() })
    }

    /// Ends once no access whose future was dropped or forgotten can still reach the peer's memory.
    ///
    /// After an error here or in an access, the caller has the peer
    /// [revoke](crate::link::Link::revoke) the key, which must then make that so.
    fn settle(&self) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(async { unsupported() })
    }
}

fn unsupported() -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
