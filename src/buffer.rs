//! Memory that peers read in place.

use std::{
    any::type_name,
    fmt,
    ops::{Deref, DerefMut},
};

use bytemuck::Pod;
use rankwire_base::error::invalid;
use rankwire_transport_api::registry::Listed;
use rankwire_transport_shm::SharedBytes;

use crate::Result;

/// Less than this is quicker to send than to lend, and is not worth a mapping.
const SHARED_FROM: usize = 16 << 10;
const PAGE: usize = 4096;

/// A fixed-length array that ranks on the same host, and RDMA devices, read in place, which saves a copy.
///
/// [`Comm::alloc`](crate::Comm::alloc) makes one. It dereferences to `[T]`. Any group takes it, and
/// any slice of it has the same advantage. A process has up to 16,384 such buffers at once, and
/// further ones are ordinary memory, as are those that exceed `ulimit -f`.
///
/// A forked child gets a copy of its own, as of a `Vec`. That copy is made at the fork, and takes
/// time and memory.
pub struct Buffer<T>(Storage<T>);

enum Storage<T> {
    Private(Vec<T>),
    Shared(Listed<SharedBytes>),
}

impl<T: Pod> Buffer<T> {
    pub(crate) fn zeroed(len: usize) -> Result<Self> {
        let failure = |reason: &dyn fmt::Display| {
            invalid(format!(
                "cannot allocate a Buffer of {len} elements of {}: {reason}",
                type_name::<T>()
            ))
        };
        let bytes =
            len.checked_mul(size_of::<T>()).ok_or_else(|| failure(&"its size overflows"))?;
        if bytes < SHARED_FROM || align_of::<T>() > PAGE || !SharedBytes::has_room(bytes) {
            let elements = bytemuck::try_zeroed_vec(len).map_err(|()| failure(&"out of memory"))?;
            return Ok(Self(Storage::Private(elements)));
        }
        let shared = SharedBytes::zeroed(bytes)
            .map_err(|error| failure(&format_args!("{error}. It takes that much memory at once")));
        let shared = shared?;
        // SAFETY: the bytes are a mapping, which stays where it is.
        Ok(Self(Storage::Shared(unsafe { Listed::new(shared) })))
    }
}

/// Whether peers on this host can map `bytes`.
#[inline]
pub(crate) fn is_shared(bytes: &[u8]) -> bool {
    bytes.len() >= SHARED_FROM && SharedBytes::holds(bytes)
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match &self.0 {
            Storage::Private(elements) => elements,
            Storage::Shared(bytes) => bytemuck::cast_slice(bytes),
        }
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        match &mut self.0 {
            Storage::Private(elements) => elements,
            Storage::Shared(bytes) => bytemuck::cast_slice_mut(bytes),
        }
    }
}

impl<T: Pod> AsRef<[T]> for Buffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Pod> AsMut<[T]> for Buffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<'a, T: Pod> IntoIterator for &'a Buffer<T> {
    type Item = &'a T;
    type IntoIter = std::slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a, T: Pod> IntoIterator for &'a mut Buffer<T> {
    type Item = &'a mut T;
    type IntoIter = std::slice::IterMut<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for Buffer<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(formatter)
    }
}
