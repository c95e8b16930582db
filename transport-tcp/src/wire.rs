//! What precedes each payload on the stream.

use std::io;

use bytemuck::{Pod, Zeroable};
use rankwire_transport_api::frame::{Header, WHOLE_FRAME};

/// Bounds what a full socket can leave the writer holding, and how long one frame blocks the rest.
pub const LARGEST_PAYLOAD: usize = 256 << 10;
pub const PREAMBLE: usize = size_of::<Preamble>();

/// A preamble, and the padding that follows that of a long payload.
pub const PADDED: usize = PREAMBLE + 64;

/// The bytes before a payload of `len` on a socket of its own.
///
/// The kernel begins a message on a fresh page, and a long `Vec` begins just inside one. Unpadded, the
/// two would lie a few bytes apart within their pages, where some processors copy several times slower.
#[inline]
pub fn lead(len: usize) -> usize {
    if len > 4 * WHOLE_FRAME { PADDED } else { PREAMBLE }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Preamble {
    pub header: Header,
    len: u32,
    /// Tells a preamble from stray bytes.
    check: u32,
}

const MARK: u32 = u32::from_le_bytes(*b"rkwr");

/// Beside the length: later frames may wait for this one's acknowledgement.
const IN_BURST: u32 = 1 << 31;

impl Preamble {
    #[inline]
    pub fn in_burst(self, is_in_burst: bool) -> Self {
        let bit = if is_in_burst { IN_BURST } else { 0 };
        Self { len: self.len ^ bit, check: self.check ^ bit, ..self }
    }

    #[inline]
    pub fn is_in_burst(&self) -> bool {
        self.len & IN_BURST != 0
    }

    #[inline]
    pub fn new(header: Header, len: usize) -> Self {
        Self { header, len: len as u32, check: len as u32 ^ MARK }
    }

    /// The payload's length, if this is a preamble.
    #[inline]
    pub fn len(&self) -> Option<usize> {
        Some((self.len & !IN_BURST) as usize)
            .filter(|&len| self.len ^ MARK == self.check && len <= LARGEST_PAYLOAD)
    }
}

pub fn no_frame() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "bytes that are no frame")
}
