//! A cudarc slice, as a call sees it.

use std::{io, ptr, sync::Arc};

use cudarc::driver::{CudaEvent, CudaStream, DevicePtr, DevicePtrMut, sys};
use rankwire_core::{
    device::{DeviceBuffer, DeviceRange, Export, Tenure, Workspace},
    link::BoxFuture,
};

use crate::{
    device::Device,
    driver::{self, failed},
    export::{self, Address},
    workspace::CudaWorkspace,
};

/// Below this, copying to the ring is quicker than opening a mapping that may be used only once.
const IN_PLACE_FROM: usize = 1 << 20;
/// `CU_STREAM_PER_THREAD`
const PER_THREAD: usize = 2;

/// Where a slice lies, and how far its stream had come when the call was made.
pub struct CudaBuffer {
    range: DeviceRange,
    tenure: Tenure,
    pub(crate) stream: Arc<CudaStream>,
    /// Recorded at the call, because a per-thread stream is another on the next poll's thread.
    entry: io::Result<CudaEvent>,
}

impl CudaBuffer {
    /// A slice that a call reads.
    ///
    /// # Safety
    /// Work on the result is enqueued only while `slice` is borrowed or owned, as `tenure` says.
    pub unsafe fn reading<T>(slice: &impl DevicePtr<T>, tenure: Tenure) -> Self {
        let stream = slice.stream().clone();
        let address = slice.device_ptr(&stream).0;
        // SAFETY: the caller keeps the slice.
        Self::new(unsafe { DeviceRange::new(address, slice.num_bytes()) }, stream, tenure)
    }

    /// A slice that a call writes.
    ///
    /// # Safety
    /// As for [`reading`](Self::reading), with an exclusive borrow.
    pub unsafe fn writing<T>(slice: &mut impl DevicePtrMut<T>, tenure: Tenure) -> Self {
        let stream = slice.stream().clone();
        let address = slice.device_ptr_mut(&stream).0;
        // SAFETY: the caller keeps the slice.
        Self::new(unsafe { DeviceRange::new(address, slice.num_bytes()) }, stream, tenure)
    }

    fn new(range: DeviceRange, stream: Arc<CudaStream>, tenure: Tenure) -> Self {
        let entry = driver::ready()
            .and_then(|()| stream.record_event(None).map_err(failed("cuEventRecord")));
        Self { range, tenure, stream, entry }
    }

    pub(crate) fn entry(&self) -> io::Result<&CudaEvent> {
        self.entry.as_ref().map_err(|error| io::Error::other(error.to_string()))
    }

    /// The stream that must wait for the call's work, so that the program cannot overtake it.
    pub(crate) fn follower(&self) -> Option<Follower> {
        (self.tenure == Tenure::Borrowed).then(|| Follower(self.stream.clone()))
    }
}

#[derive(PartialEq)]
pub(crate) struct Follower(Arc<CudaStream>);

impl Follower {
    pub fn handle(&self) -> sys::CUstream {
        // Every thread's own stream waits for the legacy one.
        if self.0.cu_stream().addr() == PER_THREAD { ptr::null_mut() } else { self.0.cu_stream() }
    }
}

impl DeviceBuffer for CudaBuffer {
    fn range(&self) -> DeviceRange {
        self.range
    }

    fn export(&self) -> Export {
        let export = || {
            let device = Device::of(self.stream.context()).ok()?;
            device.bind().ok()?;
            export::is_exportable(self.range).then(|| Address::of(device, self.range).ok())?
        };
        (self.range.len() >= IN_PLACE_FROM)
            .then(export)
            .flatten()
            .map_or(Export::NONE, Export::from)
    }

    fn lease(&self) -> BoxFuture<'_, io::Result<Box<dyn Workspace>>> {
        Box::pin(async {
            let mut workspace = Box::new(CudaWorkspace::new(Device::of(self.stream.context())?)?);
            workspace.adopt(self).await?;
            Ok(workspace as _)
        })
    }
}
