//! Bytes that another process may be able to change.

use std::marker::PhantomData;

use crate::copy::copy;

/// A readable range of memory that is never turned into a `&[u8]`.
///
/// A ring or a peer's buffer stays mapped for `'a`, but a faulty peer could write to it meanwhile.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    start: *const u8,
    len: usize,
    memory: PhantomData<&'a [u8]>,
}

// SAFETY: a span only reads, like the shared slice that it stands for.
unsafe impl Send for Span<'_> {}
// SAFETY: as above.
unsafe impl Sync for Span<'_> {}

impl<'a> From<&'a [u8]> for Span<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), memory: PhantomData }
    }
}

impl Span<'_> {
    /// A span over `len` bytes at `start`.
    ///
    /// # Safety
    /// The bytes stay mapped and readable for the span's lifetime, and no `&mut` covers them.
    #[inline]
    pub unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    /// The first byte's address.
    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        self.start
    }

    /// The length in bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The first `len` bytes, or all if there are fewer.
    #[inline]
    pub fn take(self, len: usize) -> Self {
        Self { len: self.len.min(len), ..self }
    }

    /// What follows the first `len` bytes.
    #[inline]
    pub fn skip(self, len: usize) -> Self {
        let len = self.len.min(len);
        Self { start: self.start.wrapping_add(len), len: self.len - len, ..self }
    }

    /// Copies the whole span to the start of `destination`, which must be long enough.
    #[inline]
    pub fn copy_to(self, destination: &mut [u8]) {
        let destination = &mut destination[..self.len];
        // SAFETY: both ranges hold `len` bytes, and no `&mut` covers a span.
        unsafe { copy(self.start, destination.as_mut_ptr(), self.len) }
    }

    /// Copies the span to the end of `bytes`.
    pub fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len);
        // SAFETY: the reserved room holds `len` bytes, which are written before they are counted.
        unsafe {
            copy(self.start, bytes.as_mut_ptr().add(bytes.len()), self.len);
            bytes.set_len(bytes.len() + self.len);
        }
    }

    /// A copy of the span.
    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.append_to(&mut bytes);
        bytes
    }
}
