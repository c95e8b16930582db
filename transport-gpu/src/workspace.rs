//! The streams and memory of one call.
//!
//! Every copy and launch here is sound for one reason: what it touches is held by the workspace or
//! by the call that has it, and a workspace drains its streams when it is dropped. If it is forgotten,
//! its own memory leaks, and a borrowed buffer is freed on a stream that waits for its work.

use std::{io, mem, ops::Range, ptr, slice, sync::Arc};

use rankwire_transport_api::{
    BoxFuture,
    device::{DeviceBuffer, DeviceRange, DeviceStream, Fold, Workspace},
    remote::RemoteKey,
};

use crate::{
    buffer::{CudaBuffer, ProgramStream},
    device::{
        Device,
        export::Address,
        import::Mapping,
        kernels::Kernel,
        pool::{Block, BounceBuffer, Lent, Pinned},
    },
    driver::failed,
    stream::Stream,
    waiting::until,
};

/// Once calls hold this much of a device's memory in bounce buffers, further ones make do with the least.
const AMPLE_BOUNCE_BYTES: usize = 256 << 20;
const BOUNCE: usize = 2 << 20;

pub(crate) struct CudaWorkspace {
    device: &'static Device,
    /// By [`DeviceStream`].
    streams: Vec<Stream>,
    followers: Vec<ProgramStream>,
    kernel: Option<Kernel>,
    held: Held,
}

/// What unfinished work may be using.
#[derive(Default)]
struct Held {
    bounce_buffers: Vec<Lent<BounceBuffer>>,
    /// The last is the one in use.
    staging: Vec<Lent<Pinned>>,
    bounce: Option<Lent<Pinned>>,
    mappings: Vec<Arc<Mapping>>,
}

impl CudaWorkspace {
    pub fn new(device: &'static Device) -> io::Result<Self> {
        let streams = (0..=DeviceStream::In as usize)
            .map(|_| device.take_stream())
            .collect::<Result<_, _>>()?;
        Ok(Self { device, streams, followers: Vec::new(), kernel: None, held: Held::default() })
    }

    fn enqueue(&mut self, stream: DeviceStream, to: u64, from: u64, len: usize) -> io::Result<()> {
        self.device.bind()?;
        // SAFETY: see the top of this file.
        unsafe { self.streams[stream as usize].copy(to, from, len) }
    }

    fn staged_at(&self, range: Range<usize>) -> usize {
        match self.held.staging.last() {
            _ if range.is_empty() => ptr::dangling::<u8>().addr(),
            Some(block) if range.end <= block.capacity() => block.start + range.start,
            _ => panic!("{range:?} of the staging memory was not reserved"),
        }
    }

    /// The start of pinned memory for `read` and `write`, once nothing uses it.
    async fn bounce(&mut self) -> io::Result<usize> {
        self.finish().await?;
        if let Some(block) = &self.held.bounce {
            return Ok(block.start);
        }
        Ok(self.held.bounce.insert(self.device.pinned.take(self.device, BOUNCE).await?).start)
    }
}

impl Workspace for CudaWorkspace {
    fn adopt<'a>(&'a mut self, buffer: &'a dyn DeviceBuffer) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async move {
            let buffer = CudaBuffer::on(self.device, buffer)?;
            let entry = buffer.entry()?;
            until(|| {
                self.device.bind()?;
                entry.try_is_complete().map_err(failed("the work queued before the call"))
            })
            .await?;
            self.followers.extend(buffer.follower().filter(|new| !self.followers.contains(new)));
            Ok(())
        })
    }

    fn reserve_bounce_buffer(
        &mut self,
        wanted: usize,
        least: usize,
    ) -> BoxFuture<'_, io::Result<(DeviceRange, RemoteKey)>> {
        Box::pin(async move {
            let (device, bounce_buffers) = (self.device, &self.device.bounce_buffers);
            let len = if bounce_buffers.lent_bytes() < AMPLE_BOUNCE_BYTES { wanted } else { least };
            let bounce = match bounce_buffers.take(device, len).await {
                Err(_) if len > least => bounce_buffers.take(device, least).await?,
                bounce => bounce?,
            };
            let reserved = (bounce.range, RemoteKey::of_device(bounce.address));
            self.held.bounce_buffers.push(bounce);
            Ok(reserved)
        })
    }

    fn reserve_staging(&mut self, len: usize) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(async move {
            self.held.staging.push(self.device.pinned.take(self.device, len).await?);
            Ok(())
        })
    }

    fn staging(&mut self, range: Range<usize>) -> &mut [u8] {
        let start = ptr::with_exposed_provenance_mut(self.staged_at(range.clone()));
        // SAFETY: the range lies in an initialised block that only this workspace uses.
        unsafe { slice::from_raw_parts_mut(start, range.len()) }
    }

    fn open(&mut self, key: RemoteKey) -> BoxFuture<'_, io::Result<(DeviceRange, &'static str)>> {
        Box::pin(async move {
            let address: Address = key.contents()?;
            let mapping = self.device.imports.open(self.device, address).await?;
            let opened = (mapping.range(), mapping.path);
            self.held.mappings.push(mapping);
            Ok(opened)
        })
    }

    fn choose_kernel(
        &mut self,
        operator: &'static str,
        element: &'static str,
    ) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(async move {
            self.kernel = Some(self.device.kernels.get(self.device, operator, element).await?);
            Ok(())
        })
    }

    fn copy(&mut self, stream: DeviceStream, to: DeviceRange, from: DeviceRange) -> io::Result<()> {
        assert_eq!(to.len(), from.len());
        self.enqueue(stream, to.address(), from.address(), to.len())
    }

    fn download(&mut self, stream: DeviceStream, at: usize, from: DeviceRange) -> io::Result<()> {
        self.enqueue(stream, self.staged_at(at..at + from.len()) as u64, from.address(), from.len())
    }

    fn upload(&mut self, stream: DeviceStream, to: DeviceRange, at: usize) -> io::Result<()> {
        self.enqueue(stream, to.address(), self.staged_at(at..at + to.len()) as u64, to.len())
    }

    fn fold(&mut self, fold: Fold<'_>) -> io::Result<()> {
        let kernel = self.kernel.expect("a kernel was chosen");
        self.device.bind()?;
        // SAFETY: see the top of this file.
        unsafe { kernel.launch(self.device, &mut self.streams[DeviceStream::Work as usize], fold) }
    }

    fn submit(&mut self) -> io::Result<()> {
        for stream in self.streams.iter_mut().filter(|stream| !stream.is_idle()) {
            self.device.bind()?;
            stream.mark(self.followers.iter().map(ProgramStream::for_ordering))?;
        }
        Ok(())
    }

    fn finish(&mut self) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(async move {
            self.submit()?;
            for stream in self.streams.iter_mut().filter(|stream| !stream.is_idle()) {
                until(|| self.device.bind().and_then(|()| stream.has_finished())).await?;
            }
            Ok(())
        })
    }

    fn read<'a>(
        &'a mut self,
        to: &'a mut [u8],
        from: DeviceRange,
    ) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async move {
            for (part, at) in to.chunks_mut(BOUNCE).zip((0..).step_by(BOUNCE)) {
                let (bounce, from) = (self.bounce().await?, from.part(at..at + part.len()));
                self.enqueue(DeviceStream::Out, bounce as u64, from.address(), part.len())?;
                self.finish().await?;
                // SAFETY: the block holds `BOUNCE` bytes, and the copy into it is done.
                part.copy_from_slice(unsafe {
                    slice::from_raw_parts(ptr::with_exposed_provenance(bounce), part.len())
                });
            }
            Ok(())
        })
    }

    fn write<'a>(&'a mut self, to: DeviceRange, from: &'a [u8]) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async move {
            for (part, at) in from.chunks(BOUNCE).zip((0..).step_by(BOUNCE)) {
                let (bounce, to) = (self.bounce().await?, to.part(at..at + part.len()));
                // SAFETY: the block holds `BOUNCE` bytes, and no work is using it.
                unsafe {
                    ptr::with_exposed_provenance_mut::<u8>(bounce)
                        .copy_from(part.as_ptr(), part.len())
                };
                self.enqueue(DeviceStream::In, to.address(), bounce as u64, part.len())?;
            }
            self.finish().await
        })
    }
}

impl Drop for CudaWorkspace {
    fn drop(&mut self) {
        let failures =
            self.streams.drain(..).filter_map(|stream| self.device.give_back(stream).err());
        if failures.count() > 0 {
            // Nobody knows what the device still does with it.
            mem::forget(mem::take(&mut self.held));
        }
    }
}
