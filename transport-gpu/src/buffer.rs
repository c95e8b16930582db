//! Device memory as a call sees it.

use std::{any::Any, io, ptr, sync::Arc};

use cudarc::driver::{CudaContext, CudaEvent, CudaSlice, CudaStream, DevicePtr, DevicePtrMut, sys};
use rankwire_transport_api::device::{DeviceBuffer, DeviceRange, Tenure};

use crate::{
    capture::{refuse_if_capturing, relaxed},
    device::{
        Device,
        pool::{BounceBuffer, Lent},
    },
    driver::{self, check, failed},
};

/// `CU_STREAM_PER_THREAD`
const PER_THREAD: usize = 2;

/// Where memory lies, and how far its stream had come when the call was made.
pub struct CudaBuffer {
    pub(crate) range: DeviceRange,
    tenure: Tenure,
    pub(crate) stream: ProgramStream,
    /// Recorded at the call, because a per-thread stream is another on the next poll's thread.
    /// A call that is enqueued needs none.
    entry: io::Result<Option<Arc<CudaEvent>>>,
    /// The memory, if it is the library's own.
    _block: Option<Arc<Lent<BounceBuffer>>>,
}

impl CudaBuffer {
    /// A slice that a call reads.
    ///
    /// # Safety
    /// Work on the result is enqueued only while `slice` is borrowed or owned, as `tenure` says.
    pub unsafe fn reading<T>(slice: &impl DevicePtr<T>, tenure: Tenure) -> Self {
        let stream = slice.stream().clone();
        // SAFETY: the caller keeps the slice.
        unsafe {
            Self::new(ProgramStream::of(&stream), slice.num_bytes(), tenure, || {
                slice.device_ptr(&stream).0
            })
        }
    }

    /// A slice that a call writes.
    ///
    /// # Safety
    /// As for [`reading`](Self::reading), with an exclusive borrow.
    pub unsafe fn writing<T>(slice: &mut impl DevicePtrMut<T>, tenure: Tenure) -> Self {
        let stream = slice.stream().clone();
        // SAFETY: the caller keeps the slice.
        unsafe {
            Self::new(ProgramStream::of(&stream), slice.num_bytes(), tenure, || {
                slice.device_ptr_mut(&stream).0
            })
        }
    }

    /// `len` bytes at what `address` gives, which may enqueue work on the stream.
    ///
    /// # Safety
    /// Work on the result is enqueued only while that memory is allocated, and is the call's to use.
    pub unsafe fn new(
        stream: ProgramStream,
        len: usize,
        tenure: Tenure,
        address: impl FnOnce() -> u64,
    ) -> Self {
        // The call may be the first to link this rank, which should know its device by then.
        let usable = stream.bind().and_then(|()| Device::of(&stream.context).map(drop));
        // SAFETY: the caller vouches for it. After a failure only the length is used, since there is no entry.
        let range = unsafe { DeviceRange::new(if usable.is_ok() { address() } else { 0 }, len) };
        let entry = usable.and_then(|()| {
            (tenure != Tenure::Enqueued).then(|| stream.record(stream.handle())).transpose()
        });
        Self { range, tenure, stream, entry, _block: None }
    }

    /// Part of a `block`, which may be used after `entry`.
    pub(crate) fn of_block(
        block: Arc<Lent<BounceBuffer>>,
        range: DeviceRange,
        entry: Arc<CudaEvent>,
    ) -> Self {
        let stream = ProgramStream { context: entry.context().clone(), handle: 0, _owner: None };
        Self { range, tenure: Tenure::Owned, stream, entry: Ok(Some(entry)), _block: Some(block) }
    }

    /// Fails unless `buffer` is on `device`.
    pub(crate) fn on<'a>(device: &Device, buffer: &'a dyn DeviceBuffer) -> io::Result<&'a Self> {
        let buffer = (buffer as &dyn Any).downcast_ref::<Self>();
        buffer.filter(|it| it.stream.context.cu_ctx() == device.context.cu_ctx()).ok_or_else(|| {
            let text =
                "the call's buffers are on different devices. Keep them on one, or one on the host";
            io::Error::new(io::ErrorKind::InvalidInput, text)
        })
    }

    /// Fails if its stream could not be used at the call.
    pub(crate) fn check(&self) -> io::Result<Option<&CudaEvent>> {
        self.entry
            .as_ref()
            .map(Option::as_deref)
            .map_err(|error| io::Error::new(error.kind(), error.to_string()))
    }

    pub(crate) fn entry(&self) -> io::Result<&CudaEvent> {
        Ok(self.check()?.expect("the call is not enqueued"))
    }

    /// The stream that must wait for the call's work, so that the program cannot overtake it.
    pub(crate) fn follower(&self) -> Option<ProgramStream> {
        (self.tenure == Tenure::Borrowed).then(|| self.stream.clone())
    }
}

/// A stream that the program has made, through cudarc or another library.
#[derive(Clone, Debug)]
pub struct ProgramStream {
    pub(crate) context: Arc<CudaContext>,
    handle: usize,
    _owner: Option<Arc<CudaStream>>,
}

impl PartialEq for ProgramStream {
    fn eq(&self, other: &Self) -> bool {
        self.handle == other.handle && self.context == other.context
    }
}

impl ProgramStream {
    /// One of cudarc's.
    pub fn of(stream: &Arc<CudaStream>) -> Self {
        Self {
            context: stream.context().clone(),
            handle: stream.cu_stream().expose_provenance(),
            _owner: Some(stream.clone()),
        }
    }

    /// A stream that is never destroyed here.
    ///
    /// # Safety
    /// It belongs to `context`, and is live for as long as a call uses it.
    pub unsafe fn foreign(context: &Arc<CudaContext>, stream: sys::CUstream) -> Self {
        Self { context: context.clone(), handle: stream.expose_provenance(), _owner: None }
    }

    /// The same number on every thread that has this stream. A thread's own default stream has none.
    pub fn shared_handle(&self) -> Option<usize> {
        // The legacy stream is both 0 and 1.
        (self.handle != PER_THREAD).then_some(self.handle.max(1))
    }

    pub(crate) fn handle(&self) -> sys::CUstream {
        ptr::with_exposed_provenance_mut(self.handle)
    }

    /// Work on the result comes before the stream's later work, whichever thread enqueues it.
    pub(crate) fn for_ordering(&self) -> sys::CUstream {
        // Every thread's own stream waits for the legacy one.
        if self.handle == PER_THREAD { ptr::null_mut() } else { self.handle() }
    }

    /// Binds its context, and fails unless work on it would run.
    pub(crate) fn bind(&self) -> io::Result<()> {
        driver::ready()?;
        self.context.bind_to_thread().map_err(failed("binding the context"))?;
        // SAFETY: the stream is live, and of that context.
        unsafe { refuse_if_capturing(self.handle()) }
    }

    /// A new event after the work so far on `stream`, which is one of this one's handles.
    pub(crate) fn record(&self, stream: sys::CUstream) -> io::Result<Arc<CudaEvent>> {
        let event = self.context.new_event(None).map_err(failed("cuEventCreate"))?;
        // SAFETY: both are live, and making the event has bound their context.
        check("cuEventRecord", unsafe { sys::cuEventRecord(event.cu_event(), stream) })?;
        Ok(Arc::new(event))
    }
}

/// `len` zeroed bytes, allocated in the order of `stream`.
pub fn zeroed(stream: &Arc<CudaStream>, len: usize) -> io::Result<CudaSlice<u8>> {
    ProgramStream::of(stream).bind()?;
    // The driver may refuse to allocate nothing.
    relaxed(|| stream.alloc_zeros(len.max(1))).map_err(failed("allocating"))
}
