//! A stream of the library's own. Its device's context must be bound for every method.
//!
//! cudarc's streams will not do: making the first one synchronises the whole device.

use std::io;

use cudarc::driver::{
    result::{event, stream},
    sys,
};

use crate::{
    capture::relaxed,
    driver::{check, failed},
};

/// Streams are kept for as long as the process lives.
pub(crate) struct Stream {
    handle: sys::CUstream,
    /// Recorded after the last work that was marked.
    event: sys::CUevent,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Idle,
    Unmarked,
    Marked,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    pub fn new() -> io::Result<Self> {
        let untimed = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING;
        let handle =
            stream::create(stream::StreamKind::NonBlocking).map_err(failed("cuStreamCreate"))?;
        let event = event::create(untimed).map_err(failed("cuEventCreate"))?;
        Ok(Self { handle, event, state: State::Idle })
    }

    /// The handle, for work that is about to be enqueued.
    pub fn for_work(&mut self) -> sys::CUstream {
        self.state = State::Unmarked;
        self.handle
    }

    /// Enqueues a copy between any two of host, device and peer.
    ///
    /// # Safety
    /// Both ranges stay allocated until this stream has finished.
    pub unsafe fn copy(&mut self, to: u64, from: u64, len: usize) -> io::Result<()> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the caller vouches for the ranges, and addresses are unified.
        check("cuMemcpyAsync", unsafe { sys::cuMemcpyAsync(to, from, len, self.for_work()) })
    }

    /// Marks the end of the work so far, and has the `followers` wait for it.
    pub fn mark(&mut self, followers: impl Iterator<Item = sys::CUstream>) -> io::Result<()> {
        if self.state != State::Unmarked {
            return Ok(());
        }
        // SAFETY: the handles are live, and of the bound context.
        unsafe {
            check("cuEventRecord", sys::cuEventRecord(self.event, self.handle))?;
            for follower in followers {
                check("cuStreamWaitEvent", sys::cuStreamWaitEvent(follower, self.event, 0))?;
            }
        }
        self.state = State::Marked;
        Ok(())
    }

    /// Whether all the work, which must have been marked, is done.
    pub fn has_finished(&mut self) -> io::Result<bool> {
        if self.state == State::Marked {
            // SAFETY: the event is live.
            match unsafe { sys::cuEventQuery(self.event) } {
                sys::CUresult::CUDA_ERROR_NOT_READY => return Ok(false),
                result => check("work on the device", result)?,
            }
            self.state = State::Idle;
        }
        Ok(self.state == State::Idle)
    }

    /// Blocks until all the work is done.
    pub fn drain(&mut self) -> io::Result<()> {
        // SAFETY: the stream is live.
        check("work on the device", relaxed(|| unsafe { sys::cuStreamSynchronize(self.handle) }))?;
        self.state = State::Idle;
        Ok(())
    }

    pub fn is_idle(&self) -> bool {
        self.state == State::Idle
    }
}
