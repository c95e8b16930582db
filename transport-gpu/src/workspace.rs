//! The memory of one call.
//!
//! Every copy and launch here is sound for one reason: what it touches is held by the workspace or
//! by the call that has it, and a workspace drains its executor when it is dropped. If it is forgotten,
//! its own memory leaks, and a borrowed buffer is freed on a stream that waits for its work.

use std::{io, mem, ops::Range, ptr, slice, sync::Arc};

use rankwire_transport_api::{
    BoxFuture,
    device::{DeviceBuffer, DeviceRange, DeviceStream, Fold, NicBuffer, Workspace},
    remote::RemoteKey,
};

use crate::{
    device::{
        Device,
        export::Address,
        import::Mapping,
        pool::{BounceBuffer, Lent},
    },
    executor::Executor,
    waiting::{offload, within},
};

/// Once calls hold this much of a device's memory in bounce buffers, further ones make do with the least.
const AMPLE_BOUNCE_BYTES: usize = 256 << 20;
const BOUNCE: usize = 2 << 20;

pub(crate) struct CudaWorkspace<E: Executor> {
    device: &'static Device,
    executor: E,
    /// Pinned addresses.
    staging: Range<usize>,
    bounce: Option<usize>,
    bounce_buffers: Vec<Arc<Lent<BounceBuffer>>>,
    mappings: Vec<Arc<Mapping>>,
}

impl<E: Executor> CudaWorkspace<E> {
    pub fn new(device: &'static Device, executor: E) -> Self {
        Self {
            device,
            executor,
            staging: 0..0,
            bounce: None,
            bounce_buffers: Vec::new(),
            mappings: Vec::new(),
        }
    }

    fn enqueue(&mut self, stream: DeviceStream, to: u64, from: u64, len: usize) -> io::Result<()> {
        // SAFETY: see the top of this file.
        unsafe { self.executor.copy(stream, to, from, len) }
    }

    fn staged_at(&self, range: Range<usize>) -> usize {
        assert!(
            range.is_empty() || range.end <= self.staging.len(),
            "{range:?} of the staging memory was not reserved"
        );
        if range.is_empty() {
            ptr::dangling::<u8>().addr()
        } else {
            self.staging.start + range.start
        }
    }

    /// The start of pinned memory for `read` and `write`, once nothing uses it.
    async fn bounce(&mut self) -> io::Result<usize> {
        self.finish().await?;
        match self.bounce {
            Some(start) => Ok(start),
            None => Ok(*self.bounce.insert(self.executor.reserve_pinned(BOUNCE).await?)),
        }
    }
}

impl<E: Executor> Workspace for CudaWorkspace<E> {
    fn adopt<'a>(&'a mut self, buffer: &'a dyn DeviceBuffer) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(self.executor.adopt(buffer))
    }

    fn reserve_bounce_buffer(
        &mut self,
        wanted: usize,
        least: usize,
    ) -> BoxFuture<'_, io::Result<(DeviceRange, RemoteKey)>> {
        Box::pin(within(E::PATIENCE, async move {
            let (device, bounce_buffers) = (self.device, &self.device.bounce_buffers);
            let len = if bounce_buffers.lent_bytes() < AMPLE_BOUNCE_BYTES { wanted } else { least };
            let bounce = match bounce_buffers.take(device, len).await {
                Err(_) if len > least => bounce_buffers.take(device, least).await?,
                bounce => bounce?,
            };
            let reserved = (bounce.range, RemoteKey::of_device(bounce.address));
            self.bounce_buffers.push(Arc::new(bounce));
            Ok(reserved)
        }))
    }

    fn for_nic(&mut self, range: DeviceRange) -> BoxFuture<'_, io::Result<NicBuffer>> {
        let reserved = self.bounce_buffers.iter().find(|it| it.range == range);
        let (device, bounce) = (self.device, reserved.expect("it was reserved").clone());
        Box::pin(within(E::PATIENCE, async move {
            let block = match bounce.for_nic.get() {
                Some(block) => block.clone(),
                None => {
                    let (bounce, address) = (bounce.clone(), bounce.address);
                    let describe = move || {
                        device.describe_for_nic(&address).map(Arc::new).map_err(|it| it.to_string())
                    };
                    offload(move || Ok(bounce.for_nic.get_or_init(describe).clone())).await?
                }
            };
            Ok(NicBuffer { block: block.map_err(io::Error::other)?, range, lease: bounce })
        }))
    }

    fn flush(&mut self) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(within(E::PATIENCE, self.device.flush_nic_writes()))
    }

    fn reserve_staging(&mut self, len: usize) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(async move {
            let start = self.executor.reserve_pinned(len).await?;
            self.staging = start..start + len;
            Ok(())
        })
    }

    fn staging(&mut self, range: Range<usize>) -> &mut [u8] {
        let start = ptr::with_exposed_provenance_mut(self.staged_at(range.clone()));
        // SAFETY: the range lies in initialised memory that only this workspace uses.
        unsafe { slice::from_raw_parts_mut(start, range.len()) }
    }

    fn open(&mut self, key: RemoteKey) -> BoxFuture<'_, io::Result<(DeviceRange, &'static str)>> {
        Box::pin(within(E::PATIENCE, async move {
            let address: Address = key.contents()?;
            let mapping = self.device.imports.open(self.device, address).await?;
            let opened = (mapping.range(), mapping.path);
            self.mappings.push(mapping);
            Ok(opened)
        }))
    }

    fn choose_kernel(
        &mut self,
        operator: &'static str,
        element: &'static str,
    ) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(self.executor.choose_kernel(operator, element))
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

    fn most_sources(&self) -> usize {
        E::MOST_SOURCES
    }

    fn fold(&mut self, fold: Fold<'_>) -> io::Result<()> {
        assert!((1..=E::MOST_SOURCES).contains(&fold.sources.len()));
        // SAFETY: see the top of this file.
        unsafe { self.executor.fold(fold) }
    }

    fn has_overflowed(&self) -> bool {
        self.executor.has_overflowed()
    }

    fn submit(&mut self) -> io::Result<()> {
        self.executor.submit()
    }

    fn finish(&mut self) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(self.executor.finish())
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

impl<E: Executor> Drop for CudaWorkspace<E> {
    fn drop(&mut self) {
        if !self.executor.drain() {
            mem::forget((mem::take(&mut self.bounce_buffers), mem::take(&mut self.mappings)));
        }
    }
}
