//! Keeping out of the way of a program that captures CUDA graphs.

use std::io;

use cudarc::driver::sys::{self, CUstreamCaptureMode, CUstreamCaptureStatus};

use crate::driver::check;

/// Runs `calls` that would otherwise spoil a capture on any thread, such as queries and allocations.
///
/// The thread may be the program's, so its mode is put back. The driver must be ready.
pub(crate) fn relaxed<T>(calls: impl FnOnce() -> T) -> T {
    let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the call only swaps `mode` with the thread's.
    let mut exchange = || unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
    exchange();
    let outcome = calls();
    exchange();
    outcome
}

/// Fails if work on `stream` would go into a graph. The capture stays valid.
///
/// # Safety
/// The stream is live, and its context is bound.
pub(crate) unsafe fn refuse_if_capturing(stream: sys::CUstream) -> io::Result<()> {
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the caller vouches for the stream, and the call only writes `status`.
    let result = unsafe { sys::cuStreamIsCapturing(stream, &mut status) };
    // The legacy stream would wait for a blocking one that is being captured.
    if result != sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
        && status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE
    {
        return check("cuStreamIsCapturing", result);
    }
    let text = "the buffer's stream is being captured in a CUDA graph, which cannot hold Rankwire's calls. \
                End the capture before the call, and begin another after it";
    Err(io::Error::new(io::ErrorKind::InvalidInput, text))
}
