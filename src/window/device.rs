//! A window's storage in device memory.
//!
//! One task on the progress thread does every access in turn, which makes `accumulate` atomic and
//! leaves nothing to a future that may be forgotten.

use std::{any::type_name, cell::UnsafeCell, io, ops::Range, sync::Arc};

use bytemuck::Pod;
use derive_more::Debug;
use rankwire_transport_api::{
    device::{self, DeviceBuffer, DeviceRange, Tenure, Transfers, Workspace},
    remote::WindowMemory,
};
use rankwire_transport_gpu::{
    CudaBuffer,
    cudarc::driver::{CudaSlice, CudaStream, CudaViewMut},
};
use tokio::sync::{mpsc, oneshot};

use super::{
    Window,
    request::CHUNK,
    storage::{Fold, Step, Storage, Update},
};
use crate::{Comm, Result};

/// Where a [`Window`] from [`window_on`](Comm::window_on) lies: in a CUDA device's memory.
#[derive(Debug)]
#[debug("DeviceMemory {{ .. }}")]
pub struct DeviceMemory {
    memory: Arc<Memory>,
    tasks: mpsc::UnboundedSender<(Task, Reply)>,
}

struct Memory(UnsafeCell<CudaSlice<u8>>);

// SAFETY: the slice is reached only through a `&mut Window`, or by `open`, which consumes the window.
unsafe impl Sync for Memory {}

type Reply = oneshot::Sender<io::Result<Vec<u8>>>;

enum Task {
    Open(CudaBuffer),
    Close,
    Read(Range<usize>),
    Write(usize, Vec<u8>, Option<Fold>),
    Update(usize, Vec<u8>, Update),
}

impl Comm {
    /// Like [`window`](Self::window), in the memory of the device that `stream` belongs to.
    ///
    /// An epoch starts after the work that was queued on `stream` when `open` was first polled. The
    /// ranks need not all have their part on a device. Each rank's progress thread serves its own.
    ///
    /// # Errors
    /// As for `window`, whose cancel safety it has too.
    #[track_caller]
    pub fn window_on<T: Pod + Send + Sync>(
        &self,
        stream: &Arc<CudaStream>,
        len: usize,
    ) -> impl Future<Output = Result<Window<T, DeviceMemory>>> + Send + use<'_, T> {
        let bytes =
            len.checked_mul(size_of::<T>()).ok_or_else(|| io::Error::other("its size overflows"));
        let slice = bytes.and_then(|bytes| rankwire_transport_gpu::zeroed(stream, bytes));
        let storage = slice.map(|slice| {
            let memory = Arc::new(Memory(UnsafeCell::new(slice)));
            let (engine, (tasks, queue)) = (self.group.engine(), mpsc::unbounded_channel());
            engine.runtime().spawn(serve(memory.clone(), queue, engine.roster().verify));
            DeviceMemory { memory, tasks }
        });
        let failure = |error| {
            format!(
                "cannot allocate a window of {len} elements of {} on the device: {error}",
                type_name::<T>()
            )
        };
        self.window_in(storage.map_err(failure), len)
    }
}

impl<T: Pod + Send + Sync> Window<T, DeviceMemory> {
    /// This rank's elements.
    pub fn local(&mut self) -> CudaViewMut<'_, T> {
        // SAFETY: `self` is borrowed exclusively, and the slice holds that many plain elements.
        let view = unsafe { (*self.storage.memory.0.get()).transmute_mut(self.member.len()) };
        view.expect("the slice was allocated for them")
    }
}

impl DeviceMemory {
    /// Has `task` done, and copies the bytes that it gives to `out`.
    fn perform<'a>(&'a self, task: Task, out: &'a mut [u8]) -> Step<'a> {
        Box::pin(async move {
            let (reply, outcome) = oneshot::channel();
            let _ = self.tasks.send((task, reply));
            let outcome = outcome.await.map_err(|_| "this rank has left the job")?;
            outcome.map(|bytes| out.copy_from_slice(&bytes)).map_err(|error| error.to_string())
        })
    }
}

impl Storage for DeviceMemory {
    fn set_open(&self, open: bool) -> Step<'_> {
        // SAFETY: the window is being opened, so no view of it is left, and `serve` keeps the memory.
        let buffer = || unsafe { CudaBuffer::writing(&mut *self.memory.0.get(), Tenure::Owned) };
        self.perform(if open { Task::Open(buffer()) } else { Task::Close }, &mut [])
    }

    fn read<'a>(&'a self, offset: usize, destination: &'a mut [u8]) -> Step<'a> {
        self.perform(Task::Read(offset..offset.saturating_add(destination.len())), destination)
    }

    fn write<'a>(&'a self, offset: usize, bytes: &'a [u8], fold: Option<Fold>) -> Step<'a> {
        self.perform(Task::Write(offset, bytes.to_vec(), fold), &mut [])
    }

    fn update<'a>(
        &'a self,
        offset: usize,
        operand: &'a [u8],
        update: Update,
        before: &'a mut [u8],
    ) -> Step<'a> {
        self.perform(Task::Update(offset, operand.to_vec(), update), before)
    }

    fn exposed(&self) -> Option<Arc<dyn WindowMemory>> {
        None
    }
}

/// An open window.
struct Open {
    workspace: Box<dyn Workspace>,
    window: DeviceRange,
    /// Holds the operand of an `accumulate`.
    operand: DeviceRange,
    verify: bool,
}

/// `_memory` outlives the work on it.
async fn serve(
    _memory: Arc<Memory>,
    mut queue: mpsc::UnboundedReceiver<(Task, Reply)>,
    verify: bool,
) {
    let mut open: Option<Open> = None;
    while let Some((task, reply)) = queue.recv().await {
        let outcome = async {
            match (task, &mut open) {
                (Task::Open(buffer), _) => {
                    let mut workspace = buffer.lease().await?;
                    let (operand, _) = workspace.reserve_bounce_buffer(CHUNK, CHUNK).await?;
                    open = Some(Open { workspace, window: buffer.range(), operand, verify });
                }
                (Task::Close, _) => open = None,
                (_, None) => return Err(io::Error::other("the window is not open")),
                (Task::Read(range), Some(open)) => return open.read(range).await,
                (Task::Update(offset, operand, update), Some(open)) => {
                    return open.update(offset, &operand, update).await;
                }
                (Task::Write(offset, bytes, fold), Some(open)) => {
                    open.write(offset, &bytes, fold).await?
                }
            }
            Ok(Vec::new())
        };
        let _ = reply.send(outcome.await);
    }
}

impl Open {
    fn part(&self, range: Range<usize>) -> io::Result<DeviceRange> {
        if range.end > self.window.len() || range.len() > CHUNK {
            return Err(io::Error::other(format!("the bytes {range:?} are out of range")));
        }
        Ok(self.window.part(range))
    }

    fn transfers(&mut self) -> Transfers<'_> {
        Transfers { workspace: &mut *self.workspace, verify: self.verify }
    }

    async fn read(&mut self, range: Range<usize>) -> io::Result<Vec<u8>> {
        let part = self.part(range)?;
        let mut bytes = vec![0; part.len()];
        self.transfers().read(&mut bytes, part).await.map(|()| bytes)
    }

    async fn update(
        &mut self,
        offset: usize,
        operand: &[u8],
        update: Update,
    ) -> io::Result<Vec<u8>> {
        let before = self.read(offset..offset.saturating_add(update.element_size(operand))).await?;
        match (update, operand.strip_prefix(&before[..])) {
            (Update::Fold(fold), _) => self.write(offset, operand, Some(fold)).await?,
            (Update::CompareExchange, Some(new)) => self.write(offset, new, None).await?,
            (Update::CompareExchange, None) => {}
        }
        Ok(before)
    }

    async fn write(&mut self, offset: usize, bytes: &[u8], fold: Option<Fold>) -> io::Result<()> {
        let out = self.part(offset..offset.saturating_add(bytes.len()))?;
        let Some(Fold { operator, element }) = fold else {
            return self.transfers().write(out, bytes).await;
        };
        if !offset.is_multiple_of(element.size()) || !bytes.len().is_multiple_of(element.size()) {
            return Err(io::Error::other("the bytes are no whole elements"));
        }
        let (operand, count) = (self.operand.part(0..bytes.len()), bytes.len() / element.size());
        self.transfers().write(operand, bytes).await?;
        self.workspace.choose_kernel(operator.name(), element.name()).await?;
        let sources = &[out, operand];
        self.workspace.fold(device::Fold { out, sources, count, resumes: 0, finishes: true })?;
        self.workspace.finish().await
    }
}
