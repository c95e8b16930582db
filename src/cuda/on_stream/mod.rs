//! Calls that are enqueued on a stream.

mod collectives;
mod messages;

use std::sync::Arc;

use derive_more::Debug;
use rankwire_transport_gpu::{
    ProgramStream,
    cudarc::driver::{CudaContext, CudaStream, sys},
};

use super::enqueued::Calls;
use crate::{Comm, Result};

/// A group whose calls are enqueued on a CUDA stream, from [`Comm::on_stream`]. Clones are cheap.
///
/// # Calls
///
/// A call returns at once. It runs behind the stream's earlier work, and ahead of its later work. A buffer that has
/// another stream is ordered likewise on that one, so it may be used or dropped as soon as the call returns.
/// Every buffer that a call uses must be on the stream's device.
///
/// **Order.** A group's enqueued calls run one after the other, on whichever streams they are. A collective takes
/// its place among the group's when it is called, and every rank must enqueue it.
///
/// **Errors.** A call gives those that it can tell at once, as for its arguments or a group that is broken. Any
/// other failure releases the stream, and leaves the buffer unspecified. [`finished`](Self::finished) gives it,
/// and otherwise [`close`](Comm::close).
#[derive(Clone, Debug)]
#[debug("OnStream({comm:?})")]
pub struct OnStream {
    comm: Comm,
    stream: ProgramStream,
    calls: Arc<Calls>,
}

impl Comm {
    /// A handle whose calls are enqueued on `stream`. This is local.
    ///
    /// ```no_run
    /// # use rankwire::{Error, cuda, prelude::*};
    /// # async fn train(world: &Comm) -> rankwire::Result<()> {
    /// let stream = cuda::context(0)?.default_stream();
    /// let queued = world.on_stream(&stream)?;
    /// let mut gradient = stream.alloc_zeros::<f32>(1 << 20).map_err(Error::other)?;
    /// queued.allreduce(&mut gradient, Avg)?;
    /// // Enqueue the optimizer's kernels here.
    /// queued.finished().await
    /// # }
    /// ```
    ///
    /// A group's first call of this allocates, and a process's first compiles the kernels. Those block.
    ///
    /// # Errors
    /// `InvalidArgument` if the group has been given a stream of another device. `Transport` if the device fails.
    pub fn on_stream(&self, stream: &Arc<CudaStream>) -> Result<OnStream> {
        self.on(ProgramStream::of(stream))
    }

    /// Like [`on_stream`](Self::on_stream), for a stream that another library owns.
    ///
    /// # Errors
    /// As for `on_stream`.
    ///
    /// # Safety
    /// The stream belongs to `context`, and is live whenever a call is enqueued.
    pub unsafe fn on_foreign_stream(
        &self,
        context: &Arc<CudaContext>,
        stream: sys::CUstream,
    ) -> Result<OnStream> {
        // SAFETY: the caller vouches for it.
        self.on(unsafe { ProgramStream::foreign(context, stream) })
    }

    fn on(&self, stream: ProgramStream) -> Result<OnStream> {
        self.group.check_process()?;
        let calls = Calls::of(&self.group, &stream).map_err(|error| self.device_failure(&error))?;
        Ok(OnStream { comm: self.clone(), stream, calls })
    }
}

impl OnStream {
    /// Waits until the group's calls so far have ended. After `Ok`, those on this stream have all succeeded.
    ///
    /// # Errors
    /// That of the first call on this stream that has failed since the last `finished`.
    ///
    /// # Cancel safety
    /// Dropping the future only ends the wait.
    pub fn finished(&self) -> impl Future<Output = Result<()>> + Send {
        let waiting = self
            .comm
            .group
            .check_process()
            .map(|()| self.calls.finished(self.stream.shared_handle()));
        async { waiting?.await }
    }
}
