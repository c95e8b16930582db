//! Opening peers' bounce buffers, and a bounded cache of those that are open.
//!
//! A mapping is closed only while no call holds it.

use std::{collections::HashMap, io, ptr, sync::Arc};

use cudarc::driver::sys;
use parking_lot::Mutex;
use rankwire_transport_api::device::DeviceRange;

use super::{Device, export::Address, pool::BOUNCE_HEADER};
use crate::{driver::check, waiting::offload};

const MOST_OPEN: usize = 256;

pub(crate) struct Mapping {
    of: Address,
    /// The allocation's base, in this process's addresses.
    base: u64,
    pub path: &'static str,
}

impl Mapping {
    pub fn range(&self) -> DeviceRange {
        // SAFETY: the range is in the allocation, which stays open while a workspace holds this.
        unsafe { DeviceRange::new(self.base + BOUNCE_HEADER as u64, self.of.len as usize) }
    }

    fn close(&self) {
        if !self.of.is_in_this_process() {
            // SAFETY: this base was opened here, and no call holds it. A dead peer's may fail.
            let _ = unsafe { sys::cuIpcCloseMemHandle(self.base) };
        }
    }
}

#[derive(Default)]
pub(crate) struct Imports {
    /// The least recently used first.
    open: Mutex<Vec<Arc<Mapping>>>,
    /// Why a bounce buffer on that process's device could not be read. It is not tried again.
    refusals: Mutex<HashMap<(u64, u64), String>>,
    /// Held while the driver opens and closes, so that `open` never is.
    changing: Mutex<()>,
}

impl Imports {
    fn cached(&self, address: &Address) -> Option<Arc<Mapping>> {
        let mut open = self.open.lock();
        let identity = |of: &Address| (of.process, of.base);
        let index = open.iter().position(|mapping| identity(&mapping.of) == identity(address))?;
        open[index..].rotate_left(1);
        open.last().cloned()
    }

    /// The open mapping whose range starts at `address`.
    pub fn at(&self, address: u64) -> Option<Arc<Mapping>> {
        self.open.lock().iter().find(|mapping| mapping.range().address() == address).cloned()
    }

    pub async fn open(
        &'static self,
        device: &'static Device,
        address: Address,
    ) -> io::Result<Arc<Mapping>> {
        if let Some(mapping) = self.cached(&address) {
            return Ok(mapping);
        }
        let peer = (address.process, address.device);
        if let Some(reason) = self.refusals.lock().get(&peer) {
            return Err(io::Error::other(reason.clone()));
        }
        offload(move || {
            let _changing = self.changing.lock();
            self.cached(&address)
                .map_or_else(|| self.add(device, address), Ok)
                .inspect_err(|error| drop(self.refusals.lock().insert(peer, error.to_string())))
        })
        .await
    }

    fn add(&self, device: &Device, address: Address) -> io::Result<Arc<Mapping>> {
        device.bind()?;
        self.make_room().iter().for_each(|mapping| mapping.close());
        let mapping = map(device, address)?;
        prove(device, &mapping).inspect_err(|_| mapping.close())?;
        let mapping = Arc::new(mapping);
        self.open.lock().push(mapping.clone());
        Ok(mapping)
    }

    /// Takes out the mappings that would be too many.
    fn make_room(&self) -> Vec<Arc<Mapping>> {
        let mut open = self.open.lock();
        let excess = (open.len() + 1).saturating_sub(MOST_OPEN);
        open.extract_if(.., |mapping| Arc::strong_count(mapping) == 1).take(excess).collect()
    }
}

fn map(device: &Device, of: Address) -> io::Result<Mapping> {
    let is_same_device = of.uuid == device.uuid;
    if !is_same_device && device.can_access(of.uuid)? == Some(false) {
        return Err(io::Error::other(
            "the two devices have no peer access. See nvidia-smi topo -p2p r",
        ));
    }
    if of.is_in_this_process() {
        // A process cannot open its own handle.
        if of.device == device.id() {
            return Ok(Mapping { of, base: of.base, path: "direct" });
        }
        let owner =
            Device::find(of.device).ok_or_else(|| io::Error::other("its context is unknown"))?;
        // SAFETY: both contexts are alive.
        match unsafe { sys::cuCtxEnablePeerAccess(owner.context.cu_ctx(), 0) } {
            sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => {}
            result => check("cuCtxEnablePeerAccess", result)?,
        }
        return Ok(Mapping { of, base: of.base, path: "peer" });
    }
    if of.handle == [0; 64] {
        return Err(io::Error::other("the peer's driver gives no IPC handle"));
    }
    let (mut base, handle) = (0, sys::CUipcMemHandle { reserved: bytemuck::cast(of.handle) });
    let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
    // SAFETY: the call only writes `base`, and checks the handle.
    check("cuIpcOpenMemHandle", unsafe { sys::cuIpcOpenMemHandle_v2(&mut base, handle, flags) })
        .map_err(|error| {
            io::Error::other(format!(
                "{error}. Ranks in containers need one PID namespace, and each other's devices"
            ))
        })?;
    Ok(Mapping { of, base, path: if is_same_device { "ipc" } else { "peer" } })
}

fn prove(device: &Device, bounce: &Mapping) -> io::Result<()> {
    let mut found = 0u64;
    let to = ptr::from_mut(&mut found).expose_provenance() as u64;
    // SAFETY: a bounce buffer starts with its proof, and `found` outlives the copy.
    unsafe { device.copy_now(to, bounce.base, size_of::<u64>()) }?;
    if found == bounce.of.proof {
        return Ok(());
    }
    Err(io::Error::other(
        "its bounce buffer opens, but reads back wrong. Check the IOMMU and PCIe ACS settings",
    ))
}
