//! Telling a peer where device memory is.

use std::{io, ptr, sync::LazyLock};

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::{self, CUpointer_attribute as Attribute};
use rankwire_transport_api::device::DeviceRange;

use super::Device;
use crate::driver::check;

/// Process ids repeat across PID namespaces.
pub(crate) static PROCESS: LazyLock<u64> =
    LazyLock::new(|| getrandom::u64().unwrap_or(std::process::id().into()));

/// What a remote key holds.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Address {
    pub process: u64,
    pub device: u64,
    pub uuid: [u8; 16],
    /// The driver never gives two allocations of a process the same, though it reuses addresses.
    pub allocation: u64,
    /// The allocation, in the exporter's addresses. A handle always opens at its base.
    pub base: u64,
    pub size: u64,
    /// The exported part of it.
    pub offset: u64,
    pub len: u64,
    /// The number at the start of a bounce buffer. Zero for a program's buffer.
    pub proof: u64,
    /// All zeros if the driver gives none.
    pub handle: [u8; 64],
}

fn attribute<T: Pod>(attribute: Attribute, address: u64) -> io::Result<T> {
    // Wide enough for every attribute that is asked for, and zeroed because some are narrower.
    let mut value = 0u64;
    // SAFETY: the call writes at most eight bytes.
    let result =
        unsafe { sys::cuPointerGetAttribute(ptr::from_mut(&mut value).cast(), attribute, address) };
    check("cuPointerGetAttribute", result)?;
    Ok(bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&value)[..size_of::<T>()]))
}

/// Pool memory cannot be exported, and managed memory only claims to be a device's.
pub(crate) fn is_exportable(range: DeviceRange) -> bool {
    let capable =
        attribute(Attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, range.address());
    capable.is_ok_and(|capable: u32| capable != 0)
}

impl Address {
    /// The device's context must be bound.
    pub fn of(device: &Device, range: DeviceRange) -> io::Result<Self> {
        let (mut base, mut size) = (0, 0);
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the calls only write these three.
        unsafe {
            check(
                "cuMemGetAddressRange",
                sys::cuMemGetAddressRange_v2(&mut base, &mut size, range.address()),
            )?;
            if sys::cuIpcGetMemHandle(&mut handle, base).result().is_err() {
                handle.reserved = [0; 64];
            }
        }
        Ok(Self {
            process: *PROCESS,
            device: device.id(),
            uuid: device.uuid,
            allocation: attribute(Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID, base)?,
            base,
            size: size as u64,
            offset: range.address() - base,
            len: range.len() as u64,
            proof: 0,
            handle: bytemuck::cast(handle.reserved),
        })
    }

    pub fn is_ring(&self) -> bool {
        self.proof != 0
    }

    pub fn is_in_this_process(&self) -> bool {
        self.process == *PROCESS
    }

    /// Whether the two allocations cannot both be live.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.process == other.process
            && self.base < other.base.saturating_add(other.size)
            && other.base < self.base.saturating_add(self.size)
    }
}
