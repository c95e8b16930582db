//! Device memory that a NIC reads and writes in place.

use std::{any::Any, sync::Arc};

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
