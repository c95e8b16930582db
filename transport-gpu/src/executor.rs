//! What does a workspace's copies and reductions: streams of its own, or a resident kernel.

use std::{
    io, mem, ptr,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use rankwire_transport_api::device::{DeviceBuffer, DeviceStream, Fold};

use crate::{
    buffer::{CudaBuffer, ProgramStream},
    device::{
        Device,
        kernels::{self, Kernel},
        pool::{Lent, Pinned},
    },
    driver::failed,
    stream::Stream,
    waiting::until,
};

/// Methods that a workspace has too mean the same here.
pub(crate) trait Executor: Send + Sync {
    /// How long to wait for a call into the driver, if not for ever.
    const PATIENCE: Option<Duration>;
    const MOST_SOURCES: usize;

    fn adopt(&mut self, buffer: &dyn DeviceBuffer) -> impl Future<Output = io::Result<()>> + Send;

    fn choose_kernel(
        &mut self,
        operator: &'static str,
        element: &'static str,
    ) -> impl Future<Output = io::Result<()>> + Send;

    /// The address of `len` initialised bytes, which are the caller's while this lives.
    fn reserve_pinned(&mut self, len: usize) -> impl Future<Output = io::Result<usize>> + Send;

    /// # Safety
    /// Both ranges stay allocated until it has finished, or been drained.
    unsafe fn copy(
        &mut self,
        stream: DeviceStream,
        to: u64,
        from: u64,
        len: usize,
    ) -> io::Result<()>;

    /// # Safety
    /// As for `copy`.
    unsafe fn fold(&mut self, fold: Fold<'_>) -> io::Result<()>;

    fn has_overflowed(&self) -> bool;

    fn submit(&mut self) -> io::Result<()>;

    fn finish(&mut self) -> impl Future<Output = io::Result<()>> + Send;

    /// Blocks until its work is done. Returns false if nobody knows what the device still does.
    fn drain(&mut self) -> bool;
}

pub(crate) struct Streams {
    device: &'static Device,
    /// By [`DeviceStream`].
    streams: Vec<Stream>,
    followers: Vec<ProgramStream>,
    kernel: Option<Kernel>,
    pinned: Vec<Lent<Pinned>>,
    /// The address of the pinned word that the kernels set if they overflow.
    overflow: Option<usize>,
}

impl Streams {
    pub fn new(device: &'static Device) -> io::Result<Self> {
        let streams = (0..=DeviceStream::In as usize)
            .map(|_| device.take_stream())
            .collect::<Result<_, _>>()?;
        Ok(Self {
            device,
            streams,
            followers: Vec::new(),
            kernel: None,
            pinned: Vec::new(),
            overflow: None,
        })
    }

    fn overflow(&self) -> Option<&AtomicU32> {
        // SAFETY: the word starts a block that `pinned` holds.
        self.overflow.map(|address| unsafe {
            AtomicU32::from_ptr(ptr::with_exposed_provenance_mut(address))
        })
    }
}

impl Executor for Streams {
    const PATIENCE: Option<Duration> = None;
    const MOST_SOURCES: usize = kernels::MOST_SOURCES;

    async fn adopt(&mut self, buffer: &dyn DeviceBuffer) -> io::Result<()> {
        let buffer = CudaBuffer::on(self.device, buffer)?;
        let entry = buffer.entry()?;
        until(|| {
            self.device.bind()?;
            entry.try_is_complete().map_err(failed("the work queued before the call"))
        })
        .await?;
        self.followers.extend(buffer.follower().filter(|new| !self.followers.contains(new)));
        Ok(())
    }

    async fn choose_kernel(
        &mut self,
        operator: &'static str,
        element: &'static str,
    ) -> io::Result<()> {
        let kernel = self.device.kernels.get(self.device, operator, element).await?;
        if kernel.can_overflow && self.overflow.is_none() {
            self.overflow = Some(self.reserve_pinned(size_of::<u32>()).await?);
            self.overflow().inspect(|word| word.store(0, Relaxed));
        }
        self.kernel = Some(kernel);
        Ok(())
    }

    async fn reserve_pinned(&mut self, len: usize) -> io::Result<usize> {
        let block = self.device.pinned.take(self.device, len).await?;
        let start = block.start;
        self.pinned.push(block);
        Ok(start)
    }

    unsafe fn copy(
        &mut self,
        stream: DeviceStream,
        to: u64,
        from: u64,
        len: usize,
    ) -> io::Result<()> {
        self.device.bind()?;
        // SAFETY: the caller vouches for the ranges.
        unsafe { self.streams[stream as usize].copy(to, from, len) }
    }

    unsafe fn fold(&mut self, fold: Fold<'_>) -> io::Result<()> {
        let (kernel, overflow) =
            (self.kernel.expect("a kernel was chosen"), self.overflow.unwrap_or(0) as u64);
        self.device.bind()?;
        let stream = &mut self.streams[DeviceStream::Work as usize];
        // SAFETY: the caller vouches for the ranges, and a kernel that can overflow has its word.
        unsafe { kernel.launch(self.device, stream, fold, overflow) }
    }

    fn has_overflowed(&self) -> bool {
        self.overflow().is_some_and(|word| word.load(Relaxed) != 0)
    }

    fn submit(&mut self) -> io::Result<()> {
        for stream in self.streams.iter_mut().filter(|stream| !stream.is_idle()) {
            self.device.bind()?;
            stream.mark(self.followers.iter().map(ProgramStream::for_ordering))?;
        }
        Ok(())
    }

    async fn finish(&mut self) -> io::Result<()> {
        self.submit()?;
        for stream in self.streams.iter_mut().filter(|stream| !stream.is_idle()) {
            until(|| self.device.bind().and_then(|()| stream.has_finished())).await?;
        }
        Ok(())
    }

    fn drain(&mut self) -> bool {
        let failures =
            self.streams.drain(..).filter_map(|stream| self.device.give_back(stream).err()).count();
        if failures > 0 {
            mem::forget(mem::take(&mut self.pinned));
        }
        failures == 0
    }
}
