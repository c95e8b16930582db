//! Device memory that a NIC reads and writes in place.

use std::{any::Any, sync::Arc};

use parking_lot::Mutex;

use super::DeviceRange;

/// One allocation of the library's own. It is never freed, so a NIC may keep it registered.
#[derive(Clone, Debug)]
pub struct DeviceBlock {
    /// All of it, in whole pages.
    pub range: DeviceRange,
    /// The random number in its first eight bytes.
    pub proof: u64,
    /// The descriptor of a dma-buf of it, which stays open.
    pub dma_buf: Option<i32>,
    /// The programming interface that it belongs to, such as `cuda`, and its device's number there.
    pub device: (&'static str, usize),
    /// Its device's place on the PCI bus, such as `0000:3b:00.0`.
    pub pci_address: String,
}

/// A bounce buffer for a NIC. No other call gets it while a clone of this lives.
#[derive(Clone)]
pub struct NicBuffer {
    /// The allocation that it lies in.
    pub block: Arc<DeviceBlock>,
    /// The buffer itself.
    pub range: DeviceRange,
    /// Holds it.
    pub lease: Arc<dyn Any + Send + Sync>,
}

static IN_USE: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Says that this process works on the device at a PCI address, so that later links take the NICs nearest to it.
pub fn note_device_in_use(pci_address: String) {
    IN_USE.lock().push(pci_address);
}

/// The PCI addresses of those devices.
pub fn devices_in_use() -> Vec<String> {
    IN_USE.lock().clone()
}
