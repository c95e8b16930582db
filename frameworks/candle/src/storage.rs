//! Collectives on a tensor's own memory. candle lends that out only to an in-place operation.

use std::{cell::Cell, mem};

use candle_core::{CpuStorage, InplaceOp1, Layout, Storage, Tensor, WithDType, op::BackpropOp};
#[cfg(feature = "cuda")]
use candle_core::{
    CudaStorage,
    cuda::{CudaStorageSlice, WrapErr},
};
use rankwire::{Avg, Comm, DataMut, Number, Sum, block_on};

use crate::{Result, refusal};

/// Evaluates `$body` with `$it` bound to the elements, if they are of one of the `$types`.
macro_rules! with {
    ($kind:ident [$($types:ident),*], $storage:expr, |$it:ident| $body:expr) => {
        match $storage {
            $($kind::$types($it) => $body,)*
            _ => candle_core::bail!("this takes tensors of {}", stringify!($($types),*)),
        }
    };
}
pub(crate) use with;

/// What to do with a tensor's elements.
trait Call {
    type Output;

    fn on_host(&self, storage: &mut CpuStorage, range: Range) -> candle_core::Result<Self::Output>;

    #[cfg(feature = "cuda")]
    fn on_device(
        &self,
        storage: &mut CudaStorage,
        range: Range,
    ) -> candle_core::Result<Self::Output>;
}

type Range = std::ops::Range<usize>;

pub(crate) fn range_of(layout: &Layout) -> candle_core::Result<Range> {
    let (start, end) = layout
        .contiguous_offsets()
        .ok_or(candle_core::Error::RequiresContiguous { op: "rankwire" })?;
    Ok(start..end)
}

struct Lending<C: Call>(C, Cell<Option<C::Output>>);

impl<C: Call> InplaceOp1 for Lending<C> {
    fn name(&self) -> &'static str {
        "rankwire"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
        self.0.on_host(storage, range_of(layout)?).map(|output| self.1.set(Some(output)))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, storage: &mut CudaStorage, layout: &Layout) -> candle_core::Result<()> {
        self.0.on_device(storage, range_of(layout)?).map(|output| self.1.set(Some(output)))
    }
}

fn lend<C: Call>(tensor: &Tensor, call: C) -> Result<C::Output> {
    if cfg!(not(feature = "cuda")) && tensor.device().is_cuda() {
        return Err(refusal("this tensor is on a GPU: turn on rankwire-candle's `cuda` feature"));
    }
    let lending = Lending(call, Cell::new(None));
    tensor.inplace_op1(&lending)?;
    Ok(lending.1.into_inner().expect("candle has called it"))
}

enum InPlace<'a> {
    Broadcast(&'a Comm, usize),
    Sum(&'a Comm),
}

impl InPlace<'_> {
    fn run<B: DataMut<Element: Number> + ?Sized>(&self, elements: &mut B) -> rankwire::Result<()> {
        match *self {
            Self::Broadcast(comm, root) => block_on(comm.broadcast(elements, root)),
            Self::Sum(comm) => block_on(comm.allreduce(elements, Sum)),
        }
    }
}

impl Call for InPlace<'_> {
    type Output = rankwire::Result<()>;

    fn on_host(&self, storage: &mut CpuStorage, range: Range) -> candle_core::Result<Self::Output> {
        Ok(
            with!(CpuStorage[U8, U32, I16, I32, I64, BF16, F16, F32, F64], storage, |it| self.run(&mut it[range])),
        )
    }

    #[cfg(feature = "cuda")]
    fn on_device(
        &self,
        storage: &mut CudaStorage,
        range: Range,
    ) -> candle_core::Result<Self::Output> {
        Ok(
            with!(CudaStorageSlice[U8, U32, I16, I32, I64, BF16, F16, F32, F64], &mut storage.slice, |it| {
                self.run(&mut it.slice_mut(range))
            }),
        )
    }
}

/// Overwrites a contiguous tensor with the `root`'s.
pub(crate) fn broadcast(comm: &Comm, tensor: &Tensor, root: usize) -> Result<()> {
    Ok(lend(tensor, InPlace::Broadcast(comm, root))??)
}

/// Overwrites a contiguous tensor with the ranks' sum.
pub(crate) fn sum(comm: &Comm, tensor: &Tensor) -> Result<()> {
    Ok(lend(tensor, InPlace::Sum(comm))??)
}

/// Waits for an average, and gives it as a tensor of one dimension.
pub(crate) type Averaging = Box<dyn FnOnce() -> Result<Tensor> + Send>;

struct StartAverage<'a>(&'a Comm);

impl StartAverage<'_> {
    fn run<B: DataMut<Element: Number> + 'static>(
        &self,
        elements: B,
        len: usize,
        wrap: impl FnOnce(B) -> Storage + Send + 'static,
    ) -> Averaging {
        let pending = self.0.start_allreduce(elements, Avg);
        Box::new(move || {
            Ok(Tensor::from_storage(wrap(block_on(pending)?), len, BackpropOp::none(), false))
        })
    }
}

impl Call for StartAverage<'_> {
    type Output = Averaging;

    fn on_host(&self, storage: &mut CpuStorage, range: Range) -> candle_core::Result<Averaging> {
        Ok(with!(CpuStorage[BF16, F16, F32, F64], storage, |it| {
            assert_eq!(range, 0..it.len(), "the tensor is a view");
            self.run(mem::take(it), range.len(), |it| Storage::Cpu(WithDType::to_cpu_storage_owned(it)))
        }))
    }

    #[cfg(feature = "cuda")]
    fn on_device(&self, storage: &mut CudaStorage, range: Range) -> candle_core::Result<Averaging> {
        let device = storage.device.clone();
        Ok(with!(CudaStorageSlice[BF16, F16, F32, F64], &mut storage.slice, |it| {
            assert_eq!(range, 0..it.len(), "the tensor is a view");
            let taken = mem::replace(it, device.cuda_stream().null().w()?);
            self.run(taken, range.len(), |it| Storage::Cuda(CudaStorage::wrap_cuda_slice(it, device)))
        }))
    }
}

/// Starts to average a tensor in its own memory, which it takes away. Nothing else may use that memory.
pub(crate) fn start_average(comm: &Comm, tensor: Tensor) -> Result<Averaging> {
    lend(&tensor, StartAverage(comm))
}
