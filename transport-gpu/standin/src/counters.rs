//! What the driver has done in this process.

use std::sync::{LazyLock, Mutex};

/// Totals for one process. Work counts once it has run, and managed memory counts as the device's.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Bytes copied from the host to a device.
    pub host_to_device_bytes: u64,
    /// Bytes copied from a device to the host.
    pub device_to_host_bytes: u64,
    /// Bytes copied within a device or between two.
    pub device_to_device_bytes: u64,
    /// Copies that have run. What a kernel stores on the host counts among the bytes, and not here.
    pub copies: u64,
    /// Queries and synchronisations that have found a stream's work done.
    pub host_waits: u64,
    /// Calls of `cuFlushGPUDirectRDMAWrites`.
    pub flushes: u64,
    /// Kernels that have run.
    pub kernel_launches: u64,
    /// Calls of `cuCtxSynchronize`.
    pub context_syncs: u64,
    /// Calls of `cuIpcOpenMemHandle` that succeeded.
    pub ipc_opens: u64,
    /// Other processes' allocations that are open now.
    pub open_mappings: u64,
    /// This process's device, pool, managed and pinned allocations that have not been freed.
    pub live_allocations: u64,
}

static COUNTERS: LazyLock<Mutex<Counters>> = LazyLock::new(Mutex::default);

pub(crate) fn count(change: impl FnOnce(&mut Counters)) {
    change(&mut COUNTERS.lock().expect("a panic aborts"));
}

#[unsafe(no_mangle)]
extern "C" fn rankwire_standin_counters(out: &mut Counters) {
    count(|counters| *out = *counters);
}
