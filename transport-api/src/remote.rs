//! Reaching a peer's memory in place.
//!
//! The owner *exposes* memory and gets a [`RemoteKey`]. It sends that to the peer, which *opens* it.
//! Messages, collectives and windows all go this way, on the host and on devices.

use std::{io, ops::Range, sync::Arc};

use bytemuck::Pod;

use crate::{BoxFuture, device::NicBuffer, span::Span};

/// Lets a peer reach memory. Only the transport that made it knows what it means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteKey {
    len: u8,
    bytes: [u8; Self::LONGEST],
}

impl RemoteKey {
    /// The most bytes that a key has.
    pub const LONGEST: usize = 120;

    /// A key that holds `contents`.
    pub fn new<T: Pod>(contents: T) -> Self {
        const { assert!(0 < size_of::<T>() && size_of::<T>() < Self::LONGEST) };
        Self::from_bytes(bytemuck::bytes_of(&contents)).expect("the length was checked")
    }

    /// Likewise, for memory [on a device](Self::is_of_device).
    pub fn of_device<T: Pod>(contents: T) -> Self {
        const { assert!(size_of::<T>() == Self::LONGEST) };
        Self::from_bytes(bytemuck::bytes_of(&contents)).expect("the length was checked")
    }

    /// Whether it is for a NIC to [read](RemoteMemory::get_to_device) a device by. Such keys, and no others,
    /// are one word shorter than the longest.
    pub fn is_for_nic(&self) -> bool {
        usize::from(self.len) == Self::LONGEST - 8
    }

    /// What it holds. A key of another length is not for the caller, and is an error.
    pub fn contents<T: Pod>(&self) -> io::Result<T> {
        bytemuck::try_pod_read_unaligned(self.as_bytes()).map_err(|_| {
            io::Error::new(io::ErrorKind::Unsupported, "the key is for another kind of memory")
        })
    }

    /// Whether it is for a [workspace](crate::device::Workspace::open) to open, and not for a link.
    /// Such keys, and no others, have the greatest length.
    pub fn is_of_device(&self) -> bool {
        usize::from(self.len) == Self::LONGEST
    }

    /// The key as it travels.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }

    /// The key that has travelled. No bytes stand for no key.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let mut key = Self { len: bytes.len() as u8, bytes: [0; Self::LONGEST] };
        key.bytes.get_mut(..bytes.len())?.copy_from_slice(bytes);
        (!bytes.is_empty()).then_some(key)
    }
}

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
