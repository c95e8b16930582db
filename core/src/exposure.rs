//! Memory that peers read and write without its owner's program taking part.

use std::io;

use crate::link::BoxFuture;

/// The memory of a window on this rank. It stays mapped for as long as the value lives.
pub trait Exposed: Send + Sync {
    /// Its first byte, at the start of a page.
    fn start(&self) -> *mut u8;

    /// Its length in bytes.
    fn size(&self) -> usize;
}

/// A window of a peer, reached in place. The caller has checked every range.
///
/// The slices are touched only while the future that borrows them is polled. After an error, the
/// caller has the peer's library thread serve the access instead.
pub trait PeerWindow: Send + Sync {
    /// Ends once `bytes` are in the peer's memory.
    fn put<'a>(&'a self, offset: usize, bytes: &'a [u8]) -> BoxFuture<'a, io::Result<()>>;

    /// Fills `destination` from `offset` on.
    fn get<'a>(&'a self, offset: usize, destination: &'a mut [u8])
    -> BoxFuture<'a, io::Result<()>>;
}
