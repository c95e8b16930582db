//! Telling a peer where a bounce buffer is.

use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys;

use super::Device;

/// Process ids repeat across PID namespaces.
static PROCESS: LazyLock<u64> =
    LazyLock::new(|| getrandom::u64().unwrap_or(std::process::id().into()));

/// What a remote key holds. A bounce buffer is never freed, so its process and base identify it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Address {
    pub process: u64,
    pub device: u64,
    pub uuid: [u8; 16],
    /// The allocation, in the exporter's addresses.
    pub base: u64,
    /// The length after its header.
    pub len: u64,
    /// The number in its header.
    pub proof: u64,
    /// All zeros if the driver gives none.
    pub handle: [u8; 64],
}

impl Address {
    /// The device's context must be bound.
    pub fn of(device: &Device, base: u64, len: usize, proof: u64) -> Self {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the call only writes `handle`.
        if unsafe { sys::cuIpcGetMemHandle(&mut handle, base) }.result().is_err() {
            handle.reserved = [0; 64];
        }
        Self {
            process: *PROCESS,
            device: device.id(),
            uuid: device.uuid,
            base,
            len: len as u64,
            proof,
            handle: bytemuck::cast(handle.reserved),
        }
    }

    pub fn is_in_this_process(&self) -> bool {
        self.process == *PROCESS
    }
}
