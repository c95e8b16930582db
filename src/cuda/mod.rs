//! CUDA device memory, with the `cuda` feature.
//!
//! Slice channels, halos, windows and the fixed-length collectives take cudarc's `CudaSlice`, `CudaView` and
//! `CudaViewMut` wherever they take a host slice, in any mix. A [`ForeignSlice`] passes another library's memory.
//!
//! ```no_run
//! use rankwire::{Error, cuda, prelude::*};
//!
//! # async fn train() -> rankwire::Result<()> {
//! let world = rankwire::init().await?;
//! let stream = cuda::context(rankwire::local_rank() % cuda::device_count()?)?.default_stream();
//! let mut gradient = stream.alloc_zeros::<f32>(1 << 20).map_err(Error::other)?;
//! world.allreduce(&mut gradient, Sum).await?;
//! # Ok(()) }
//! ```
//!
//! A call is ordered after the work that was queued on its buffers' streams when it was made, and
//! work that is queued after it has ended sees its result. Its buffers are on one device, or on the
//! host. If the device fails, the call gives `Transport`. Through [`OnStream`], a call is enqueued and not awaited.
//!
//! The feature `cuda` will always mean cudarc 0.19. A later cudarc would get a feature of its own.

mod enqueued;
mod foreign;
mod on_stream;

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaContext, CudaSlice, CudaView, CudaViewMut};
use rankwire_base::error::error;

use rankwire_transport_api::device::DeviceBuffer;
use rankwire_transport_gpu::CudaBuffer;

use crate::{
    Data, DataMut, Error, ErrorKind, Result,
    data::sealed::{Readable, Writable},
    place::{Locate, Tenure},
};

/// The release of cudarc whose types the calls take.
pub use rankwire_transport_gpu::cudarc;

pub use self::{foreign::ForeignSlice, on_stream::OnStream};
pub use crate::window::device::DeviceMemory;

/// The number of devices that this process sees. It is never zero.
///
/// # Errors
/// `Transport` if there is no driver, if it lacks a function, or if it does not start.
pub fn device_count() -> Result<usize> {
    rankwire_transport_gpu::device_count().map_err(unavailable)
}

/// The primary context of a device. Unlike `CudaContext::new`, it never panics.
///
/// # Errors
/// As [`device_count`], and `InvalidArgument` if there is no such device.
pub fn context(ordinal: usize) -> Result<Arc<CudaContext>> {
    rankwire_transport_gpu::context(ordinal).map_err(unavailable)
}

fn unavailable(cause: std::io::Error) -> Error {
    let is_refusal = cause.kind() == std::io::ErrorKind::InvalidInput;
    let kind = if is_refusal { ErrorKind::InvalidArgument } else { ErrorKind::Transport };
    error(kind, cause.to_string())
}

impl Locate for CudaBuffer {
    fn device(&self) -> Option<&dyn DeviceBuffer> {
        Some(self)
    }

    fn into_device(self) -> Option<Box<dyn DeviceBuffer>> {
        Some(Box::new(self))
    }
}

macro_rules! readable {
    ($($type:ty),*) => {$(
        impl<T: Pod + Send + Sync> Data for $type {
            type Element = T;
        }

        impl<T: Pod> Readable for $type {
            type Place = CudaBuffer;

            fn place(this: &Self, tenure: Tenure) -> CudaBuffer {
                // SAFETY: every call's future borrows or owns the slice, as it says in `tenure`.
                unsafe { CudaBuffer::reading(this, tenure) }
            }
        }
    )*};
}

macro_rules! writable {
    ($($type:ty),*) => {$(
        impl<T: Pod + Send + Sync> DataMut for $type {}

        impl<T: Pod> Writable for $type {
            fn place_mut(this: &mut Self, tenure: Tenure) -> CudaBuffer {
                // SAFETY: as for `place`, and any bytes are a valid `T`.
                unsafe { CudaBuffer::writing(this, tenure) }
            }
        }
    )*};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
writable!(CudaSlice<T>, CudaViewMut<'_, T>);
