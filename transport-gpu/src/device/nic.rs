//! What a NIC needs in order to reach a bounce buffer: GPUDirect RDMA.

use std::{ffi::CStr, io, ptr};

use cudarc::driver::sys::{self, CUdevice_attribute::*};
use rankwire_transport_api::device::{DeviceBlock, DeviceRange};

use super::{Device, export::Address, pool::BOUNCE_HEADER};
use crate::{
    driver::{check, failed},
    waiting::offload,
};

/// `CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER`
const ORDERED_FOR_OWNER: i32 = 100;
/// `CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST`
const FLUSHED_BY_HOST: i32 = 1;

pub(super) fn pci_address(device: sys::CUdevice) -> io::Result<String> {
    let mut text = [0u8; 32];
    // SAFETY: the call writes no more than it is told that there is room for.
    check("cuDeviceGetPCIBusId", unsafe {
        sys::cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), text.len() as i32 - 1, device)
    })?;
    Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().to_lowercase())
}

impl Device {
    /// It may block.
    pub fn describe_for_nic(&self, bounce: &Address) -> io::Result<DeviceBlock> {
        self.bind()?;
        let attribute =
            |which| self.context.attribute(which).map_err(failed("cuDeviceGetAttribute"));
        if attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED)? == 0 {
            return Err(io::Error::other("this kind of GPU has no GPUDirect RDMA"));
        }
        let needs_flush =
            attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)? < ORDERED_FOR_OWNER;
        if needs_flush
            && attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS)?
                & FLUSHED_BY_HOST
                == 0
        {
            return Err(io::Error::other("the GPU neither orders nor flushes a NIC's writes"));
        }
        self.needs_flush.get_or_init(|| needs_flush);
        let (len, mut descriptor) = (BOUNCE_HEADER + bounce.len as usize, -1);
        let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: the call writes only the descriptor, and the range is a bounce buffer, which is never freed.
        unsafe {
            // Only the open kernel modules have dma-bufs. Without one, the peer-memory module may do.
            let has_dma_buf = attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)? != 0
                && sys::cuMemGetHandleForAddressRange(
                    ptr::from_mut(&mut descriptor).cast(),
                    bounce.base,
                    len,
                    kind,
                    0,
                )
                .result()
                .is_ok();
            Ok(DeviceBlock {
                range: DeviceRange::new(bounce.base, len),
                proof: bounce.proof,
                dma_buf: has_dma_buf.then_some(descriptor),
                device: ("cuda", self.context.ordinal()),
                pci_address: pci_address(self.context.cu_device())?,
            })
        }
    }

    pub async fn flush_nic_writes(&'static self) -> io::Result<()> {
        if self.needs_flush.get() == Some(&false) {
            return Ok(());
        }
        offload(|| {
            self.bind()?;
            let target = sys::CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX;
            let scope = sys::CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER;
            // SAFETY: the call has no preconditions but a context.
            check("cuFlushGPUDirectRDMAWrites", unsafe { sys::cuFlushGPUDirectRDMAWrites(target, scope) })
        })
        .await
    }
}
