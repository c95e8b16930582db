//! Running code in the backward pass. candle has no hooks, so that takes an operation, and with it a copy.

use candle_core::{CpuStorage, CustomOp2, Layout, Result, Shape, Tensor, WithDType};
#[cfg(feature = "cuda")]
use candle_core::{
    CudaStorage,
    cuda::{CudaStorageSlice, WrapErr},
};

use crate::storage::{range_of, with};

/// A copy of `value`, whose gradient goes to `backward`. What that returns is the gradient of `tracked`.
pub(crate) fn with_backward(
    value: &Tensor,
    tracked: &Tensor,
    backward: impl Fn(&Tensor) -> Result<Option<Tensor>> + Send + Sync + 'static,
) -> Result<Tensor> {
    value.detach().contiguous()?.apply_op2(tracked, Identity(backward))
}

struct Identity<F>(F);

impl<F: Fn(&Tensor) -> Result<Option<Tensor>>> CustomOp2 for Identity<F> {
    fn name(&self) -> &'static str {
        "rankwire"
    }

    fn cpu_fwd(
        &self,
        value: &CpuStorage,
        layout: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let range = range_of(layout)?;
        let copy = with!(CpuStorage[BF16, F16, F32, F64], value, |it| WithDType::to_cpu_storage(&it[range]));
        Ok((copy, layout.shape().clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        value: &CudaStorage,
        layout: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        let (range, device) = (range_of(layout)?, value.device.clone());
        let copy = with!(CudaStorageSlice[BF16, F16, F32, F64], &value.slice, |it| {
            CudaStorage::wrap_cuda_slice(device.cuda_stream().clone_dtod(&it.slice(range)).w()?, device)
        });
        Ok((copy, layout.shape().clone()))
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        Ok((None, self.0(&gradient.detach())?))
    }
}
