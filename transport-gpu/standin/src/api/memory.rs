//! Allocating, describing and sharing memory.

use std::{ffi::c_void, os::fd::IntoRawFd, sync::Arc};

use super::{Out, put};
use crate::{
    allocation::{Allocation, Kind},
    counters::count,
    driver::{Handle, driver},
    ipc::{self, PackedHandle},
    memory::PAGE,
    settings::SETTINGS,
    status::{Error, Result, require, violation},
    unattended::may_synchronize,
    work::Work,
};

const LAZY_ENABLE_PEER_ACCESS: u32 = 1;

fn allocate(address: Out<u64>, size: usize, kind: Kind) -> Result {
    may_synchronize()?;
    let mut driver = driver()?;
    let context = driver.current();
    put(address, driver.memory.allocate(context, size, kind)?.address)
}

fn free(address: u64, fits: impl Fn(&Kind) -> bool) -> Result {
    if address != 0 {
        driver()?.memory.remove(address, fits).release();
    }
    Ok(())
}

/// An importer may not see the device that the memory is on.
fn ordinal(allocation: &Allocation) -> usize {
    let Kind::Imported(_, handle) = &allocation.kind else { return allocation.context };
    let visible = SETTINGS.visible.iter().position(|&it| u64::from(it) == handle.physical_device);
    visible.unwrap_or(allocation.context)
}

fn open(handle: ipc::Handle, flags: u32) -> Result<u64> {
    may_synchronize()?;
    let mut driver = driver()?;
    let context = driver.current();
    require(flags <= LAZY_ENABLE_PEER_ACCESS, Error::INVALID_VALUE)?;
    let file = handle.open()?;
    if handle.physical_device != u64::from(SETTINGS.visible[context]) {
        let reaches = SETTINGS.peer_access && flags == LAZY_ENABLE_PEER_ACCESS;
        require(reaches, Error::PEER_ACCESS_UNSUPPORTED)?;
    }
    let earlier = driver.memory.all().find_map(|allocation| match &allocation.kind {
        Kind::Imported(_, other) if allocation.context == context && other.overlaps(&handle) => {
            Some(require(*other == handle, Error::ALREADY_MAPPED).map(|()| allocation.address))
        }
        _ => None,
    });
    let address = match earlier {
        Some(address) => address?,
        None => driver.memory.allocate(context, handle.size, Kind::Imported(file, handle))?.address,
    };
    *driver.opens.entry(address).or_default() += 1;
    count(|counters| counters.ipc_opens += 1);
    Ok(address)
}

export! {
    fn cuMemAlloc_v2(address: Out<u64>, size: usize) {
        allocate(address, size, Kind::Plain(ipc::exportable_file(size)?))
    }

    fn cuMemAllocManaged(address: Out<u64>, size: usize, _flags: u32) {
        allocate(address, size, Kind::Managed)
    }

    fn cuMemHostAlloc(address: Out<u64>, size: usize, _flags: u32) {
        allocate(address, size, Kind::Pinned)
    }

    fn cuMemAllocAsync(address: Out<u64>, size: usize, stream: Handle) {
        let mut driver = driver()?;
        let (context, stream) = (driver.current(), driver.stream(stream));
        require(SETTINGS.pools, Error::NOT_SUPPORTED)?;
        if size == 0 {
            return put(address, 0);
        }
        let allocation = driver.memory.allocate(context, size, Kind::Pool { ready: false.into() })?;
        driver.queues.push(stream, Work::Allocate(Arc::downgrade(&allocation)), None);
        put(address, allocation.address)
    }

    fn cuMemFree_v2(address: u64) {
        free(address, |kind| !matches!(kind, Kind::Pinned | Kind::Imported(..)))
    }

    fn cuMemFreeHost(address: u64) {
        free(address, |kind| matches!(kind, Kind::Pinned))
    }

    fn cuMemFreeAsync(address: u64, stream: Handle) {
        let mut driver = driver()?;
        require(SETTINGS.pools, Error::NOT_SUPPORTED)?;
        if address != 0 {
            let fits = |kind: &Kind| matches!(kind, Kind::Plain(_) | Kind::Pool { .. });
            let allocation = driver.memory.remove(address, fits);
            // cudarc binds no context when it drops a slice, so the memory's own stands in.
            let stream = driver.stream_in(allocation.context, stream);
            driver.queues.push(stream, Work::Free(allocation), None);
        }
        Ok(())
    }

    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) {
        let driver = driver()?;
        put(free, driver.memory.free_bytes(driver.current()))?;
        put(total, SETTINGS.memory_bytes)
    }

    fn cuMemGetAddressRange_v2(base: Out<u64>, size: Out<usize>, address: u64) {
        let driver = driver()?;
        driver.current();
        let allocation = driver.memory.find(address).ok_or(Error::NOT_FOUND)?;
        // Both results are optional.
        let _ = (put(base, allocation.address), put(size, allocation.size));
        Ok(())
    }

    fn cuPointerGetAttribute(out: *mut c_void, attribute: u32, address: u64) {
        let driver = driver()?;
        let allocation = driver.memory.find(address).ok_or(Error::INVALID_VALUE)?;
        require(!out.is_null(), Error::INVALID_VALUE)?;
        let kind = &allocation.kind;
        let (value, width) = match attribute {
            // CONTEXT
            1 if matches!(kind, Kind::Pool { .. }) => (0, 8),
            1 => (driver.contexts[allocation.context].handle as u64, 8),
            // MEMORY_TYPE
            2 => (if matches!(kind, Kind::Pinned) { 1 } else { 2 }, 4),
            3 => (address, 8),                                // DEVICE_POINTER
            7 => (allocation.buffer_id, 8),                   // BUFFER_ID
            8 => (matches!(kind, Kind::Managed).into(), 4),   // IS_MANAGED
            9 => (ordinal(allocation) as u64, 4),             // DEVICE_ORDINAL
            10 => (matches!(kind, Kind::Plain(_)).into(), 4), // IS_LEGACY_CUDA_IPC_CAPABLE
            11 => (allocation.address, 8),                    // RANGE_START_ADDR
            12 => (allocation.size as u64, 8),                // RANGE_SIZE
            _ => violation!("the stand-in does not know pointer attribute {attribute}"),
        };
        // SAFETY: the caller has room for the attribute's type.
        unsafe { out.cast::<u8>().copy_from(u64::to_le_bytes(value).as_ptr(), width) };
        Ok(())
    }

    fn cuMemGetHandleForAddressRange(descriptor: Out<i32>, address: u64, size: usize, kind: u32, flags: u64) {
        let driver = driver()?;
        driver.current();
        require(SETTINGS.dma_buf, Error::NOT_SUPPORTED)?;
        let allocation = driver.memory.find(address).ok_or(Error::INVALID_VALUE)?;
        let Kind::Plain(file) = &allocation.kind else { return Err(Error::INVALID_VALUE) };
        let is_whole = (address, size) == (allocation.address, allocation.size);
        require(is_whole && (address | size as u64).is_multiple_of(PAGE) && (kind, flags) == (1, 0), Error::INVALID_VALUE)?;
        put(descriptor, file.try_clone().map_err(|_| Error::UNKNOWN)?.into_raw_fd())
    }

    fn cuFlushGPUDirectRDMAWrites(target: u32, scope: u32) {
        driver()?.current();
        require(target == 0 && [100, 200].contains(&scope), Error::INVALID_VALUE)?;
        count(|counters| counters.flushes += 1);
        Ok(())
    }

    fn cuIpcGetMemHandle(handle: Out<PackedHandle>, address: u64) {
        let driver = driver()?;
        driver.current();
        let allocation = driver.memory.find(address).ok_or(Error::INVALID_VALUE)?;
        put(handle, PackedHandle(ipc::Handle::export(allocation)?))
    }

    fn cuIpcOpenMemHandle(address: Out<u64>, handle: PackedHandle, flags: u32)
    also cuIpcOpenMemHandle_v2 {
        put(address, open(handle.0, flags)?)
    }

    fn cuIpcCloseMemHandle(address: u64) {
        let mut driver = driver()?;
        let Some(opens) = driver.opens.remove(&address) else {
            violation!("{address:#x} is not the start of an open mapping")
        };
        let mapping = driver.memory.find(address).expect("it is open");
        driver.expect_current("mapping", mapping.context);
        if opens > 1 {
            driver.opens.insert(address, opens - 1);
        } else {
            driver.memory.remove(address, |_| true).release();
        }
        Ok(())
    }
}
