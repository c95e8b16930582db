//! Beginning and ending a capture.

use std::thread;

use super::{Out, put};
use crate::{
    capture::{Capture, MODE, RELAXED, captures},
    driver::{Handle, LEGACY_STREAM, driver},
    queues::StreamKind,
    status::{Error, require},
};

export! {
    fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) {
        let mode = mode.filter(|mode| **mode <= RELAXED).ok_or(Error::INVALID_VALUE)?;
        *mode = MODE.replace(*mode);
        Ok(())
    }

    fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) {
        require(stream > LEGACY_STREAM, Error::STREAM_CAPTURE_UNSUPPORTED)?;
        let stream = driver()?.stream(stream);
        captures().push(Capture { stream, mode, thread: thread::current().id(), is_spoilt: false });
        Ok(())
    }

    fn cuStreamIsCapturing(handle: Handle, status: Out<u32>) {
        let mut driver = driver()?;
        let (stream, captures) = (driver.stream(handle), captures());
        let is_implied = |it: &Capture| driver.queues.kind(it.stream) != StreamKind::NonBlocking;
        require(handle > LEGACY_STREAM || !captures.iter().any(is_implied), Error::STREAM_CAPTURE_IMPLICIT)?;
        let capture = captures.iter().find(|it| it.stream == stream);
        put(status, capture.map_or(0, |it| 1 + u32::from(it.is_spoilt)))
    }

    fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) {
        let stream = driver()?.stream(stream);
        let capture = captures().extract_if(.., |it| it.stream == stream).next();
        put(graph, 0)?;
        require(!capture.ok_or(Error::INVALID_VALUE)?.is_spoilt, Error::STREAM_CAPTURE_INVALIDATED)
    }
}
