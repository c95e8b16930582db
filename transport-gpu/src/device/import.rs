//! Opening peers' memory, and a bounded cache of what is open, keyed by allocation identity.
//!
//! Invariants:
//! - A mapping is closed only while no call holds it.
//! - A stale mapping is closed before one that overlaps it is opened.

use std::{collections::HashMap, io, ptr, sync::Arc};

use cudarc::driver::sys;
use parking_lot::Mutex;
use rankwire_transport_api::device::DeviceRange;

use super::{Device, export::Address};
use crate::{driver::check, waiting::offload};

const MOST_BOUNCE_BUFFERS: usize = 256;
/// An open mapping keeps its memory from being reused, also after its owner has freed it.
const MOST_BUFFERS: usize = 32;
const MOST_BUFFER_BYTES: u64 = 4 << 30;

pub(crate) struct Mapping {
    of: Address,
    /// The allocation's base, in this process's addresses.
    base: u64,
    pub path: &'static str,
}

impl Mapping {
    /// The part that `address`, of the same allocation, names.
    pub fn range(&self, address: &Address) -> io::Result<DeviceRange> {
        if address.offset.saturating_add(address.len) > self.of.size {
            return Err(io::Error::other("the exported range lies outside its allocation"));
        }
        // SAFETY: the range is in the allocation, which stays open while a workspace holds this.
        Ok(unsafe { DeviceRange::new(self.base + address.offset, address.len as usize) })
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
        let identity = |of: &Address| (of.process, of.allocation);
        let index = open.iter().position(|mapping| identity(&mapping.of) == identity(address))?;
        open[index..].rotate_left(1);
        open.last().cloned()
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
        if address.is_in_this_process() && !address.is_ring() {
            // Only a mapping keeps the memory there when its owner drops the call and frees it.
            return Err(io::ErrorKind::Unsupported.into());
        }
        offload(move || {
            let _changing = self.changing.lock();
            self.cached(&address).map_or_else(|| self.add(device, address), Ok).inspect_err(
                |error| {
                    if address.is_ring() {
                        self.refusals.lock().insert(peer, error.to_string());
                    }
                },
            )
        })
        .await
    }

    fn add(&self, device: &Device, address: Address) -> io::Result<Arc<Mapping>> {
        device.bind()?;
        self.make_room(&address)?.iter().for_each(|mapping| mapping.close());
        let mapping = map(device, address)?;
        if address.is_ring() {
            prove(device, &mapping).inspect_err(|_| mapping.close())?;
        }
        let mapping = Arc::new(mapping);
        self.open.lock().push(mapping.clone());
        Ok(mapping)
    }

    /// Takes out the mappings that are stale, and those of its kind that are too many.
    fn make_room(&self, new: &Address) -> io::Result<Vec<Arc<Mapping>>> {
        let is_held = |mapping: &Arc<Mapping>| Arc::strong_count(mapping) > 1;
        let mut open = self.open.lock();
        if !new.is_ring() && open.iter().any(|old| old.of.overlaps(new) && is_held(old)) {
            return Err(io::Error::other("a stale mapping of that address is still in use"));
        }
        let alike = |old: &Arc<Mapping>| old.of.is_ring() == new.is_ring();
        let sizes = || open.iter().filter(|old| alike(old)).map(|old| old.of.size);
        let (mut count, mut bytes) =
            (sizes().count() + 1, sizes().fold(new.size, u64::saturating_add));
        let leaving = open.extract_if(.., |old| {
            let is_full = if new.is_ring() {
                count > MOST_BOUNCE_BUFFERS
            } else {
                count > MOST_BUFFERS || bytes > MOST_BUFFER_BYTES
            };
            let leaves = !is_held(old) && (old.of.overlaps(new) || alike(old) && is_full);
            if leaves && alike(old) {
                (count, bytes) = (count - 1, bytes.saturating_sub(old.of.size));
            }
            leaves
        });
        Ok(leaving.collect())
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
