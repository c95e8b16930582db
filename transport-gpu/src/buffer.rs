//! A cudarc slice, as a call sees it.

use std::{io, ptr, sync::Arc};

use cudarc::driver::{CudaEvent, CudaStream, DevicePtr, DevicePtrMut, sys};
use rankwire_transport_api::device::{DeviceRange, Tenure};

use crate::driver::{self, failed};

/// `CU_STREAM_PER_THREAD`
const PER_THREAD: usize = 2;

/// Where a slice lies, and how far its stream had come when the call was made.
pub struct CudaBuffer {
    pub(crate) range: DeviceRange,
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
