//! What this process keeps for each context that a call's buffer has come from.

pub(crate) mod export;
pub(crate) mod import;
pub(crate) mod kernels;
mod nic;
pub(crate) mod pool;

use std::{
    collections::{HashMap, hash_map::Entry},
    io,
    sync::{Arc, OnceLock},
};

use cudarc::driver::{CudaContext, sys};
use parking_lot::Mutex;
use rankwire_transport_api::device::note_device_in_use;

use self::{
    import::Imports,
    kernels::Kernels,
    pool::{BounceBuffer, Pinned, Pool},
};
use crate::{
    driver::{self, check, failed},
    stream::Stream,
};

/// Never dropped: peers may have its bounce buffers open, and must close them before they are freed.
static DEVICES: Mutex<Vec<&'static Device>> = Mutex::new(Vec::new());

pub(crate) struct Device {
    pub context: Arc<CudaContext>,
    /// Ordinals differ between processes.
    pub uuid: [u8; 16],
    pub multiprocessors: u32,
    pub bounce_buffers: Pool<BounceBuffer>,
    pub pinned: Pool<Pinned>,
    pub imports: Imports,
    pub kernels: Kernels,
    idle_streams: Mutex<Vec<Stream>>,
    /// By stream, the rank whose unfinished calls are on it, and how many they are.
    occupied: Mutex<HashMap<usize, (usize, usize)>>,
    /// Whether a NIC's writes have to be flushed, once that is known.
    needs_flush: OnceLock<bool>,
}

/// Stands for a call that holds a stream.
pub(crate) struct Occupancy(&'static Device, Option<usize>);

impl Drop for Occupancy {
    fn drop(&mut self) {
        if let Some(stream) = self.1
            && let Entry::Occupied(mut entry) = self.0.occupied.lock().entry(stream)
        {
            entry.get_mut().1 -= 1;
            if entry.get().1 == 0 {
                entry.remove();
            }
        }
    }
}

impl Device {
    pub fn of(context: &Arc<CudaContext>) -> io::Result<&'static Self> {
        driver::ready()?;
        let mut devices = DEVICES.lock();
        if let Some(device) =
            devices.iter().find(|known| known.context.cu_ctx() == context.cu_ctx())
        {
            return Ok(device);
        }
        let count = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        let device = Box::leak(Box::new(Self {
            context: context.clone(),
            uuid: uuid_of(context.cu_device())?,
            multiprocessors: context.attribute(count).map_err(failed("cuDeviceGetAttribute"))?
                as u32,
            bounce_buffers: Pool::default(),
            pinned: Pool::default(),
            imports: Imports::default(),
            kernels: Kernels::default(),
            idle_streams: Mutex::default(),
            occupied: Mutex::default(),
            needs_flush: OnceLock::new(),
        }));
        devices.push(device);
        nic::pci_address(context.cu_device()).into_iter().for_each(note_device_in_use);
        Ok(device)
    }

    /// The device with this [id](Self::id).
    pub fn find(id: u64) -> Option<&'static Self> {
        DEVICES.lock().iter().copied().find(|device| device.id() == id)
    }

    /// Tells it from the others in this process.
    pub fn id(&self) -> u64 {
        self.context.cu_ctx().addr() as u64
    }

    /// Comes before every raw call, since a task changes threads.
    pub fn bind(&self) -> io::Result<()> {
        // SAFETY: this device keeps the context alive.
        check("cuCtxSetCurrent", unsafe { sys::cuCtxSetCurrent(self.context.cu_ctx()) })
    }

    /// Fails if another rank of this process holds the stream, and so may be waiting for this one.
    pub fn occupy(&'static self, stream: Option<usize>, rank: usize) -> io::Result<Occupancy> {
        if let Some(stream) = stream {
            let mut occupied = self.occupied.lock();
            let (holder, calls) = occupied.entry(stream).or_insert((rank, 0));
            if *holder != rank {
                let text = "another rank of this process has a call on the same stream, which this one could never meet. Give each rank a stream of its own";
                return Err(io::Error::new(io::ErrorKind::InvalidInput, text));
            }
            *calls += 1;
        }
        Ok(Occupancy(self, stream))
    }

    pub fn take_stream(&self) -> io::Result<Stream> {
        self.bind()?;
        let idle = self.idle_streams.lock().pop();
        idle.map_or_else(Stream::new, Ok)
    }

    /// Blocks until the stream has finished, and keeps it for another call.
    pub fn give_back(&self, mut stream: Stream) -> io::Result<()> {
        if !stream.is_idle() {
            self.bind()?;
            stream.drain()?;
        }
        self.idle_streams.lock().push(stream);
        Ok(())
    }

    /// Copies, and blocks until that is done.
    ///
    /// # Safety
    /// Both ranges are allocated, on the host or on a device, and `to` may be written.
    pub unsafe fn copy_now(&self, to: u64, from: u64, len: usize) -> io::Result<()> {
        let mut stream = self.take_stream()?;
        // SAFETY: the caller vouches for the ranges, and giving the stream back waits for the copy.
        let copied = unsafe { stream.copy(to, from, len) };
        self.give_back(stream).and(copied)
    }

    /// Whether this device can read the memory of the one with `uuid`, if this process sees that one.
    pub fn can_access(&self, uuid: [u8; 16]) -> io::Result<Option<bool>> {
        for ordinal in 0..driver::device_count()? {
            let other = cudarc::driver::result::device::get(ordinal as i32)
                .map_err(failed("cuDeviceGet"))?;
            if uuid_of(other)? == uuid {
                return can_access(self.context.cu_device(), other).map(Some);
            }
        }
        Ok(None)
    }
}

pub(crate) fn uuid_of(device: sys::CUdevice) -> io::Result<[u8; 16]> {
    let mut uuid = sys::CUuuid { bytes: [0; 16] };
    // SAFETY: the call only writes `uuid`.
    check("cuDeviceGetUuid", unsafe { sys::cuDeviceGetUuid_v2(&mut uuid, device) })?;
    Ok(bytemuck::cast(uuid.bytes))
}

pub(crate) fn can_access(device: sys::CUdevice, peer: sys::CUdevice) -> io::Result<bool> {
    let mut can = 0;
    // SAFETY: the call only writes `can`.
    check("cuDeviceCanAccessPeer", unsafe { sys::cuDeviceCanAccessPeer(&mut can, device, peer) })?;
    Ok(can != 0)
}
