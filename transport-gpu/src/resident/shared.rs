//! The memory that a group's resident kernels work with.

use std::{
    io, mem,
    ops::Range,
    ptr,
    sync::{Arc, OnceLock, atomic::Ordering::Release},
};

use cudarc::driver::CudaEvent;

use super::layout::{Control, RING, RING_HEADER};
use crate::{
    device::{
        Device,
        import::Mapping,
        pool::{Block, BounceBuffer, Lent, Pinned},
    },
    driver::failed,
    waiting::detach,
};

/// Covers the most that one call stages.
const PINNED: usize = 32 << 20;

pub(super) struct Shared {
    pub device: &'static Device,
    /// Taken only by the drop.
    memory: Option<(Lent<BounceBuffer>, Lent<Pinned>)>,
    /// Follows the latest kernel.
    pub last: Arc<CudaEvent>,
    /// The peers' rings, once every rank has them all.
    pub mappings: OnceLock<Vec<Arc<Mapping>>>,
    failure: OnceLock<String>,
}

impl Shared {
    /// It may block. The context is bound.
    pub fn new(device: &'static Device) -> io::Result<Self> {
        let ring = device.bounce_buffers.take_blocking(device, RING)?;
        let pinned = device.pinned.take_blocking(device, PINNED)?;
        // SAFETY: both blocks are this value's alone, and are longer than what is zeroed.
        unsafe {
            ptr::with_exposed_provenance_mut::<u8>(pinned.start)
                .write_bytes(0, size_of::<Control>().max(RING_HEADER));
            device.copy_now(ring.range.address(), pinned.start as u64, RING_HEADER)?;
        }
        let last = Arc::new(device.context.new_event(None).map_err(failed("cuEventCreate"))?);
        Ok(Self {
            device,
            memory: Some((ring, pinned)),
            last,
            mappings: OnceLock::new(),
            failure: OnceLock::new(),
        })
    }

    fn memory(&self) -> &(Lent<BounceBuffer>, Lent<Pinned>) {
        self.memory.as_ref().expect("only the drop takes it")
    }

    pub fn ring(&self) -> &BounceBuffer {
        &self.memory().0
    }

    pub fn control(&self) -> &Control {
        // SAFETY: the block starts with one, on a page. What the device writes of it is atomic.
        unsafe { &*ptr::with_exposed_provenance(self.memory().1.start) }
    }

    /// The addresses of the pinned memory that calls take turns with.
    pub fn staging(&self) -> Range<usize> {
        let pinned = &self.memory().1;
        pinned.start + size_of::<Control>().next_multiple_of(4096)..pinned.start + pinned.capacity()
    }

    /// Releases every kernel, and fails every call from now on.
    pub fn fail(&self, error: &io::Error) {
        self.failure.get_or_init(|| error.to_string());
        self.control().posted.store(u64::MAX, Release);
    }

    pub fn check(&self) -> io::Result<()> {
        self.failure.get().map_or(Ok(()), |text| Err(io::Error::other(text.clone())))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // The kernel of a call that has failed may not even have begun.
        let (held, last) =
            (mem::ManuallyDrop::new((self.memory.take(), self.mappings.take())), self.last.clone());
        detach(move || {
            if last.synchronize().is_ok() {
                drop(mem::ManuallyDrop::into_inner(held));
            }
        });
    }
}
