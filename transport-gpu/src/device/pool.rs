//! Memory that is allocated once and lent to one call after another.

use std::{
    io,
    ops::Deref,
    ptr,
    sync::{Arc, OnceLock},
};

use cudarc::driver::sys;
use parking_lot::Mutex;
use rankwire_transport_api::device::{DeviceBlock, DeviceRange};

use super::{Device, export::Address};
use crate::{capture::relaxed, driver::check, waiting::offload};

/// A bounce buffer starts with a random number, by which an importer proves its mapping.
pub(crate) const BOUNCE_HEADER: usize = 256;
/// The driver's granule. Less would share its pages, and so its handle, with the program's memory.
const GRANULE: usize = 2 << 20;

pub(crate) trait Block: Sized + Send + Sync + 'static {
    /// At least `len` bytes. It may block. The context is bound.
    fn allocate(device: &Device, len: usize) -> io::Result<Self>;

    fn capacity(&self) -> usize;
}

/// It grows to what was in use at once, and never shrinks.
pub(crate) struct Pool<B>(Mutex<Stock<B>>);

struct Stock<B> {
    free: Vec<B>,
    lent_bytes: usize,
}

impl<B> Default for Pool<B> {
    fn default() -> Self {
        Self(Mutex::new(Stock { free: Vec::new(), lent_bytes: 0 }))
    }
}

/// A block that goes back to its pool when dropped.
pub(crate) struct Lent<B: Block> {
    block: Option<B>,
    pool: &'static Pool<B>,
}

impl<B: Block> Pool<B> {
    pub fn lent_bytes(&self) -> usize {
        self.0.lock().lent_bytes
    }

    pub async fn take(&'static self, device: &'static Device, len: usize) -> io::Result<Lent<B>> {
        if let Some(block) = self.take_free(len) {
            return Ok(block);
        }
        // It counts as lent while it is being allocated, so that a burst of calls sees its own weight.
        self.0.lock().lent_bytes += len;
        let pledge = scopeguard::guard(len, |len| self.0.lock().lent_bytes -= len);
        offload(move || {
            let _pledge = pledge;
            self.take_blocking(device, len)
        })
        .await
    }

    pub fn take_blocking(&'static self, device: &Device, len: usize) -> io::Result<Lent<B>> {
        let allocate =
            || Ok(self.lend(relaxed(|| device.bind().and_then(|()| B::allocate(device, len)))?));
        self.take_free(len).map_or_else(allocate, Ok)
    }

    fn take_free(&'static self, len: usize) -> Option<Lent<B>> {
        let mut stock = self.0.lock();
        let fitting = (0..stock.free.len()).filter(|&index| stock.free[index].capacity() >= len);
        let index = fitting.min_by_key(|&index| stock.free[index].capacity())?;
        let block = stock.free.remove(index);
        drop(stock);
        Some(self.lend(block))
    }

    fn lend(&'static self, block: B) -> Lent<B> {
        self.0.lock().lent_bytes += block.capacity();
        Lent { block: Some(block), pool: self }
    }
}

impl<B: Block> Deref for Lent<B> {
    type Target = B;

    fn deref(&self) -> &B {
        self.block.as_ref().expect("only `drop` takes the block")
    }
}

impl<B: Block> Drop for Lent<B> {
    fn drop(&mut self) {
        let mut stock = self.pool.0.lock();
        stock.lent_bytes -= self.capacity();
        stock.free.extend(self.block.take());
    }
}

/// Few sizes, so that blocks fit later calls.
fn rounded(len: usize) -> usize {
    len.max(GRANULE).next_power_of_two().min(len.max(1).next_multiple_of(8 * GRANULE))
}

/// Device memory that peers read. Pool memory cannot be exported, so this is `cuMemAlloc`'s.
pub(crate) struct BounceBuffer {
    pub range: DeviceRange,
    pub address: Address,
    /// Found out when a NIC first needs it.
    pub for_nic: OnceLock<Result<Arc<DeviceBlock>, String>>,
}

impl Block for BounceBuffer {
    fn allocate(device: &Device, len: usize) -> io::Result<Self> {
        let (mut base, len) = (0, rounded(len + BOUNCE_HEADER) - BOUNCE_HEADER);
        let proof = getrandom::u64().map_err(io::Error::other)? | 1;
        // SAFETY: the call only writes `base`. The memory is never freed, and holds the proof.
        let range = unsafe {
            check("cuMemAlloc", sys::cuMemAlloc_v2(&mut base, BOUNCE_HEADER + len))?;
            device.copy_now(
                base,
                ptr::from_ref(&proof).expose_provenance() as u64,
                size_of::<u64>(),
            )?;
            DeviceRange::new(base + BOUNCE_HEADER as u64, len)
        };
        Ok(Self { range, address: Address::of(device, base, len, proof), for_nic: OnceLock::new() })
    }

    fn capacity(&self) -> usize {
        self.range.len()
    }
}

/// Pinned host memory. cudarc's own is write-combined, and slow to read.
pub(crate) struct Pinned {
    pub start: usize,
    len: usize,
}

impl Block for Pinned {
    fn allocate(_: &Device, len: usize) -> io::Result<Self> {
        let (mut start, len) = (ptr::null_mut(), rounded(len));
        // SAFETY: the call only writes `start`, and gives `len` bytes there.
        unsafe {
            check("cuMemHostAlloc", sys::cuMemHostAlloc(&mut start, len, 0))?;
            start.cast::<u8>().write_bytes(0, len);
        }
        Ok(Self { start: start.expose_provenance(), len })
    }

    fn capacity(&self) -> usize {
        self.len
    }
}
