//! Memory that devices reach.

use std::{io, ptr::NonNull, sync::Arc};

use rankwire_transport_api::{copy::copy, span::Span};

use super::{Device, created, sys};
use crate::os::Mapping;

/// Zeroed pages that are never turned into a slice, since a device may write them.
pub struct Pages(Mapping);

// SAFETY: the memory belongs to no thread, and is reached only through raw pointers.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    pub fn new(len: usize) -> io::Result<Self> {
        Mapping::new(len).map(Self)
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.0.len && len <= self.0.len - offset);
        self.0.start.wrapping_add(offset)
    }

    /// The address by which a device knows `len` bytes at `offset`.
    #[inline]
    pub fn address(&self, offset: usize, len: usize) -> u64 {
        self.at(offset, len).expose_provenance() as u64
    }

    #[inline]
    pub fn span(&self, offset: usize, len: usize) -> Span<'_> {
        // SAFETY: the range stays mapped while `self` lives, and no reference to it is ever made.
        unsafe { Span::from_raw(self.at(offset, len), len) }
    }

    /// Copies `bytes` to `offset`. The protocol must give the caller that range to itself.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the range is mapped and writable, and no reference to it exists.
        unsafe { copy(bytes.as_ptr(), self.at(offset, bytes.len()), bytes.len()) }
    }

    pub fn register(&self, device: &Arc<Device>, access: Access) -> io::Result<Registration> {
        // SAFETY: these pages are reached only through raw pointers.
        unsafe { Registration::new(device, self.0.start, self.0.len, access) }
    }
}

/// What may be done to registered memory, beyond reading it from either end.
#[derive(Clone, Copy)]
pub enum Access {
    ReadOnly,
    LocalWrite,
    RemoteWrite,
}

/// Pinned pages, and the keys to them. A device keeps to those pages even if they are unmapped.
pub struct Registration {
    pub local_key: u32,
    pub remote_key: u32,
    region: NonNull<sys::ibv_mr>,
    _device: Arc<Device>,
}

// SAFETY: libibverbs is thread safe.
unsafe impl Send for Registration {}
// SAFETY: as above.
unsafe impl Sync for Registration {}

impl Registration {
    /// # Safety
    /// Unless `access` is read-only, the range's owner expects writes until this is dropped.
    pub unsafe fn new(
        device: &Arc<Device>,
        start: *mut u8,
        len: usize,
        access: Access,
    ) -> io::Result<Self> {
        use sys::ibv_access_flags as Flags;
        let writes = match access {
            Access::ReadOnly => Flags(0),
            Access::LocalWrite => Flags::IBV_ACCESS_LOCAL_WRITE,
            Access::RemoteWrite => Flags::IBV_ACCESS_LOCAL_WRITE | Flags::IBV_ACCESS_REMOTE_WRITE,
        };
        let flags = (writes | Flags::IBV_ACCESS_REMOTE_READ).0 as i32;
        // SAFETY: the kernel checks the range, and a region that was created is valid.
        unsafe {
            let region = sys::ibv_reg_mr(device.domain.as_ptr(), start.cast(), len, flags);
            let region = created("ibv_reg_mr", region)?;
            let (local_key, remote_key) = (region.as_ref().lkey, region.as_ref().rkey);
            Ok(Self { local_key, remote_key, region, _device: device.clone() })
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the region is valid. Work that still names it fails.
        unsafe { sys::ibv_dereg_mr(self.region.as_ptr()) };
    }
}
