//! Memory, streams and graph captures that cudarc knows nothing of.

use std::{sync::mpsc, thread};

use anyhow::{Result, ensure};
use rankwire::{
    cuda::{
        ForeignSlice,
        cudarc::driver::{
            result::{self, stream::StreamKind},
            sys::{CUstream, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL},
        },
    },
    prelude::*,
};

use super::rig::{Kind, Memory, Rig, same, with};

const LEN: usize = 100_000;

/// What another library would own.
struct Tensor {
    address: u64,
    stream: CUstream,
}

impl Tensor {
    /// Every byte is 1, once the stream gets to it.
    fn new(rig: &Rig) -> Result<Self> {
        rig.stream.context().bind_to_thread()?;
        let stream = result::stream::create(StreamKind::NonBlocking)?;
        // SAFETY: the fill covers just the allocation.
        unsafe {
            let address = result::malloc_sync(LEN)?;
            result::memset_d8_async(address, 1, LEN, stream)?;
            Ok(Self { address, stream })
        }
    }

    fn slice(&self, rig: &Rig) -> ForeignSlice<'static, u8> {
        // SAFETY: the checks finish each call before they free the tensor.
        unsafe { ForeignSlice::new(rig.stream.context(), self.address, LEN, self.stream) }
    }

    fn expect_and_free(self, rig: &Rig, byte: u8) -> Result<()> {
        let mut found = vec![0u8; LEN];
        rig.stream.context().bind_to_thread()?;
        // SAFETY: the memory and the stream are still this tensor's, and the copy is waited for.
        unsafe {
            result::memcpy_dtoh_async(&mut found, self.address, self.stream)?;
            result::stream::synchronize(self.stream)?;
            result::free_sync(self.address)?;
            result::stream::destroy(self.stream)?;
        }
        same(&found, &[byte; LEN], "the tensor")
    }
}

pub async fn memory_and_stream(rig: &Rig) -> Result<()> {
    let (tensor, size) = (Tensor::new(rig)?, rig.world.size() as u8);
    rig.world.allreduce(&mut tensor.slice(rig), WrappingSum).await?;
    rig.world.start_allreduce(tensor.slice(rig), WrappingSum).await?;
    let refused = rig.world.duplicate().await?.start_broadcast(tensor.slice(rig), usize::MAX).await;
    ensure!(refused.is_err(), "a root that is no rank was taken");
    tensor.expect_and_free(rig, size.wrapping_mul(size))
}

pub async fn captures(rig: &Rig) -> Result<()> {
    let (tensor, mut memory) = (Tensor::new(rig)?, rig.hold(Kind::Pool, &[1u16; LEN])?);
    let (group, context, stream) =
        (rig.world.duplicate().await?, rig.stream.context().clone(), tensor.stream as usize);
    let ((begun, has_begun), (end, must_end)) = (mpsc::channel(), mpsc::channel::<()>());
    let capturing = thread::spawn(move || {
        context.bind_to_thread()?;
        // SAFETY: the stream outlives this thread, and the graph is this thread's own.
        unsafe {
            result::stream::begin_capture(stream as _, CU_STREAM_CAPTURE_MODE_GLOBAL)?;
            let _ = (begun.send(()), must_end.recv());
            let graph = result::stream::end_capture(stream as _)?;
            if graph.is_null() { Ok(()) } else { result::graph::destroy(graph) }
        }
    });
    let _ = has_begun.recv();
    let beside = with!(buf in &mut memory => rig.world.allreduce(buf, Sum).await);
    let within = group.allreduce(&mut tensor.slice(rig), WrappingSum).await;
    drop(end);
    capturing.join().expect("it does not panic")?;
    beside?;
    ensure!(
        within.as_ref().is_err_and(|it| it.to_string().contains("CUDA graph")),
        "a captured call gave {within:?}"
    );
    rig.expect(&memory, &[rig.world.size() as u16; LEN], "beside a capture")?;
    tensor.expect_and_free(rig, 1)
}
