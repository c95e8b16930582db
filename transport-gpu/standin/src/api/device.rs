//! The driver itself and its devices.

use std::ffi::c_char;

use super::{Out, put};
use crate::{
    driver::{driver, initialize},
    settings::{SETTINGS, uuid},
    status::{Error, Result, require, violation},
};

fn physical(device: i32) -> Result<u8> {
    Ok(SETTINGS.visible[driver()?.ordinal(device)?])
}

fn attribute(attribute: u32, physical: u8) -> i32 {
    match attribute {
        1..=3 => 1024,                  // MAX_THREADS_PER_BLOCK, MAX_BLOCK_DIM_X and _Y
        5 => i32::MAX,                  // MAX_GRID_DIM_X
        10 => 32,                       // WARP_SIZE
        16 => 4,                        // MULTIPROCESSOR_COUNT
        18 | 20 | 88 => 0,              // INTEGRATED, COMPUTE_MODE, PAGEABLE_MEMORY_ACCESS
        19 | 41 => 1,                   // CAN_MAP_HOST_MEMORY, UNIFIED_ADDRESSING
        33 => i32::from(physical) + 1,  // PCI_BUS_ID
        34 | 50 => 0,                   // PCI_DEVICE_ID, PCI_DOMAIN_ID
        39 => 2048,                     // MAX_THREADS_PER_MULTIPROCESSOR
        40 => 2,                        // ASYNC_ENGINE_COUNT
        75 => 7,                        // COMPUTE_CAPABILITY_MAJOR
        76 => 0,                        // COMPUTE_CAPABILITY_MINOR
        83 | 89 => 1,                   // MANAGED_MEMORY, CONCURRENT_MANAGED_ACCESS
        115 => SETTINGS.pools.into(),   // MEMORY_POOLS_SUPPORTED
        116 | 117 => 1,                 // GPU_DIRECT_RDMA_SUPPORTED, and a flush by the host
        118 => 0,                       // GPU_DIRECT_RDMA_WRITES_ORDERING: none
        124 => SETTINGS.dma_buf.into(), // DMA_BUF_SUPPORTED
        _ => violation!("the stand-in does not know device attribute {attribute}"),
    }
}

export! {
    fn cuInit(flags: u32) {
        require(flags == 0, Error::INVALID_VALUE)?;
        initialize()
    }

    fn cuDriverGetVersion(version: Out<i32>) {
        put(version, 13000)
    }

    fn cuGetErrorName(code: u32, text: Out<*const c_char>) also cuGetErrorString {
        let name = Error(code).name();
        put(text, name.map_or(std::ptr::null(), |name| name.as_ptr()))?;
        require(name.is_some(), Error::INVALID_VALUE)
    }

    fn cuDeviceGetCount(count: Out<i32>) {
        put(count, driver()?.contexts.len() as i32)
    }

    fn cuDeviceGet(device: Out<i32>, ordinal: i32) {
        physical(ordinal)?;
        put(device, ordinal)
    }

    fn cuDeviceGetName(name: *mut u8, room: i32, device: i32) {
        physical(device)?;
        require(!name.is_null() && room > 0, Error::INVALID_VALUE)?;
        let text = b"Stand-in GPU";
        let length = text.len().min(room as usize - 1);
        // SAFETY: the caller has room for `length` bytes and one more.
        unsafe {
            name.copy_from(text.as_ptr(), length);
            name.add(length).write(0);
        }
        Ok(())
    }

    fn cuDeviceGetUuid(out: Out<[u8; 16]>, device: i32) also cuDeviceGetUuid_v2 {
        put(out, uuid(physical(device)?))
    }

    fn cuDeviceGetAttribute(value: Out<i32>, which: u32, device: i32) {
        put(value, attribute(which, physical(device)?))
    }

    fn cuDeviceGetPCIBusId(id: *mut u8, room: i32, device: i32) {
        let text = format!("0000:{:02X}:00.0\0", physical(device)? + 1);
        require(!id.is_null() && room as usize >= text.len(), Error::INVALID_VALUE)?;
        // SAFETY: the caller has room for it.
        unsafe { id.copy_from(text.as_ptr(), text.len()) };
        Ok(())
    }

    fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: i32) {
        physical(device)?;
        put(bytes, SETTINGS.memory_bytes)
    }

    fn cuDeviceCanAccessPeer(can: Out<i32>, device: i32, peer: i32) {
        put(can, (physical(device)? != physical(peer)? && SETTINGS.peer_access).into())
    }
}
