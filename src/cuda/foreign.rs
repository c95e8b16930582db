//! Device memory and a stream that another library owns.

use std::{marker::PhantomData, sync::Arc};

use bytemuck::Pod;
use rankwire_transport_gpu::{
    CudaBuffer, ProgramStream,
    cudarc::driver::{CudaContext, sys},
};

use crate::{
    Data, DataMut,
    data::sealed::{Readable, Writable},
    place::Tenure,
};

/// Elements on a device that another library has allocated. Calls take it as they take a `CudaViewMut`.
///
/// It owns nothing: neither a drop nor an error frees the memory or destroys the stream.
#[derive(Debug)]
pub struct ForeignSlice<'a, T> {
    stream: ProgramStream,
    address: u64,
    bytes: usize,
    elements: PhantomData<&'a mut [T]>,
}

impl<T: Pod> ForeignSlice<'_, T> {
    /// The `len` elements at `address`. A call is ordered after the work that was queued on `stream`.
    ///
    /// ```no_run
    /// # use rankwire::{cuda::{self, ForeignSlice, cudarc::driver::sys::CUstream}, prelude::*};
    /// # async fn average(world: &Comm, address: u64, len: usize, stream: CUstream) -> rankwire::Result<()> {
    /// // SAFETY: the framework keeps the tensor and its stream, and leaves the tensor alone meanwhile.
    /// let mut gradient = unsafe { ForeignSlice::<f32>::new(&cuda::context(0)?, address, len, stream) };
    /// world.allreduce(&mut gradient, Avg).await
    /// # }
    /// ```
    ///
    /// # Safety
    /// - The memory and the stream belong to `context`, and the address is aligned for `T`.
    /// - Both outlive the result. A `start_*` call that is given the result keeps it until the call has ended.
    /// - Until then, work that is enqueued during a call does not write the memory, nor read it if the call writes.
    /// - The memory is freed or reused only in the order of `stream`, or after that has been synchronised.
    pub unsafe fn new(
        context: &Arc<CudaContext>,
        address: u64,
        len: usize,
        stream: sys::CUstream,
    ) -> Self {
        // SAFETY: the caller vouches for the stream.
        let stream = unsafe { ProgramStream::foreign(context, stream) };
        Self { stream, address, bytes: len * size_of::<T>(), elements: PhantomData }
    }
}

impl<T: Pod + Send + Sync> Data for ForeignSlice<'_, T> {
    type Element = T;
}

impl<T: Pod + Send + Sync> DataMut for ForeignSlice<'_, T> {}

impl<T: Pod> Readable for ForeignSlice<'_, T> {
    type Place = CudaBuffer;

    fn place(this: &Self, tenure: Tenure) -> CudaBuffer {
        // SAFETY: every call's future borrows or owns the slice, whose maker has vouched for the memory.
        unsafe { CudaBuffer::new(this.stream.clone(), this.bytes, tenure, || this.address) }
    }
}

impl<T: Pod> Writable for ForeignSlice<'_, T> {
    fn place_mut(this: &mut Self, tenure: Tenure) -> CudaBuffer {
        Self::place(this, tenure)
    }
}
