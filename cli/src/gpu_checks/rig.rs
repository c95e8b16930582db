//! A rank's device, and buffers of every kind with known contents.

use std::{fmt::Debug, mem::ManuallyDrop, sync::Arc};

use anyhow::{Result, bail, ensure};
use bytemuck::Pod;
use rankwire::{
    Comm,
    cuda::{
        self,
        cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut, DeviceRepr, result, sys},
    },
};

/// Elements on either side of a buffer on a device, which no call may touch.
const MARGIN: usize = 64;

pub struct Rig {
    pub world: Comm,
    pub stream: Arc<CudaStream>,
    /// The most elements that a collective reduces.
    pub longest: usize,
    /// Whether [`call`] enqueues on the stream.
    pub enqueues: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Host,
    /// What `CudaStream::alloc` gives.
    Pool,
    /// From `cuMemAlloc`.
    Exportable,
    Managed,
    /// Like `Exportable`, and aligned only to an element.
    Offset,
}

pub trait Element: Pod + DeviceRepr + Send + Sync + Debug {}
impl<T: Pod + DeviceRepr + Send + Sync + Debug> Element for T {}

pub enum Memory<T> {
    Host(Vec<T>),
    Device(Slab<T>),
}

pub struct Slab<T> {
    slice: ManuallyDrop<CudaSlice<T>>,
    kind: Kind,
    start: usize,
    len: usize,
}

/// `with!(name in memory => expression)`, for whichever buffer that is.
#[macro_export]
macro_rules! with {
    ($name:ident in &mut $memory:expr => $body:expr) => {
        match &mut $memory {
            Memory::Host($name) => $body,
            Memory::Device(slab) => {
                let $name = &mut slab.view_mut();
                $body
            }
        }
    };
    ($name:ident in &$memory:expr => $body:expr) => {
        match &$memory {
            Memory::Host($name) => $body,
            Memory::Device(slab) => {
                let $name = &slab.view();
                $body
            }
        }
    };
}
pub use with;

/// `call!(rig.collective(arguments))` gives its outcome, whether it is awaited or enqueued.
#[macro_export]
macro_rules! call {
    ($rig:ident.$name:ident $arguments:tt) => {
        match $rig.enqueues {
            false => $rig.world.$name $arguments.await,
            true => match $rig.world.on_stream(&$rig.stream).and_then(|queued| queued.$name $arguments.map(|()| queued)) {
                Ok(queued) => queued.finished().await,
                Err(error) => Err(error),
            },
        }
    };
}
pub use call;

impl Rig {
    /// The ranks of a host take its devices in turn.
    pub async fn new(world: Comm, longest: usize) -> Result<Self> {
        let on_host = world.split_by_host().await?.rank();
        let stream = cuda::context(on_host % cuda::device_count()?)?.default_stream();
        Ok(Self { world, stream, longest, enqueues: false })
    }

    /// The same, whose calls are enqueued.
    pub fn enqueueing(&self) -> Self {
        Self { enqueues: true, ..self.on(self.world.clone()) }
    }

    pub fn on(&self, world: Comm) -> Self {
        Self { world, stream: self.stream.clone(), ..*self }
    }

    pub fn place(&self) -> (usize, usize) {
        (self.world.rank(), self.world.size())
    }

    pub fn hold<T: Element>(&self, kind: Kind, elements: &[T]) -> Result<Memory<T>> {
        let (start, len) = (MARGIN + usize::from(kind == Kind::Offset), elements.len());
        let (total, stream) = (start + len + MARGIN, &self.stream);
        let (bytes, global) =
            (total * size_of::<T>(), sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL);
        stream.context().bind_to_thread()?;
        // SAFETY: each allocation holds `total` plain elements, which are all written below.
        let slice = unsafe {
            match kind {
                Kind::Host => return Ok(Memory::Host(elements.to_vec())),
                Kind::Pool => stream.alloc(total)?,
                Kind::Exportable | Kind::Offset => {
                    stream.upgrade_device_ptr(result::malloc_sync(bytes)?, total)
                }
                Kind::Managed => {
                    stream.upgrade_device_ptr(result::malloc_managed(bytes, global)?, total)
                }
            }
        };
        let mut slab = Slab { slice: ManuallyDrop::new(slice), kind, start, len };
        let padded = [&margin(start)[..], elements, &margin(MARGIN)].concat();
        stream.memcpy_htod(&padded, &mut *slab.slice)?;
        Ok(Memory::Device(slab))
    }

    /// Fails unless the buffer holds exactly these bits, and its margins are intact.
    pub fn expect<T: Element>(
        &self,
        memory: &Memory<T>,
        expected: &[T],
        case: impl Debug,
    ) -> Result<()> {
        let slab = match memory {
            Memory::Host(elements) => return same(elements, expected, case),
            Memory::Device(slab) => slab,
        };
        let all = self.stream.clone_dtoh(&*slab.slice)?;
        self.stream.synchronize()?;
        same(&all[..slab.start], &margin(slab.start), ("before", &case))?;
        same(&all[slab.start + slab.len..], &margin(MARGIN), ("after", &case))?;
        same(&all[slab.start..][..slab.len], expected, case)
    }
}

fn margin<T: Element>(len: usize) -> Vec<T> {
    bytemuck::pod_collect_to_vec(&vec![0xA5u8; len * size_of::<T>()])
}

pub fn same<T: Element>(found: &[T], expected: &[T], case: impl Debug) -> Result<()> {
    let (has, wants) = (found.len(), expected.len());
    ensure!(has == wants, "{case:?}: {has} elements, not {wants}");
    if bytemuck::cast_slice::<T, u8>(found) == bytemuck::cast_slice::<T, u8>(expected) {
        return Ok(());
    }
    let differs = |&at: &usize| bytemuck::bytes_of(&found[at]) != bytemuck::bytes_of(&expected[at]);
    let at = (0..found.len()).find(differs).unwrap_or(0);
    bail!("{case:?}: element {at} is {:?}, not {:?}", found[at], expected[at])
}

/// Random bits that every rank can work out.
pub fn noise<T: Element>(seed: usize, len: usize) -> Vec<T> {
    let mut elements = bytemuck::zeroed_vec(len);
    fastrand::Rng::with_seed(seed as u64).fill(bytemuck::cast_slice_mut(&mut elements));
    elements
}

impl<T> Slab<T> {
    pub fn view(&self) -> CudaView<'_, T> {
        self.slice.slice(self.start..self.start + self.len)
    }

    pub fn view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.slice.slice_mut(self.start..self.start + self.len)
    }
}

impl<T> Drop for Slab<T> {
    fn drop(&mut self) {
        // SAFETY: the slice is not used again.
        let slice = unsafe { ManuallyDrop::take(&mut self.slice) };
        if self.kind != Kind::Pool && slice.stream().synchronize().is_ok() {
            // SAFETY: its stream is idle, and cudarc would free it as pool memory.
            let _ = unsafe { result::free_sync(slice.leak()) };
        }
    }
}
