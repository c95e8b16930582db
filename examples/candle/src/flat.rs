//! Between a tensor of one dimension and a buffer that `start_allreduce` can own.

#[cfg(feature = "cuda")]
pub use on_device::*;
#[cfg(not(feature = "cuda"))]
pub use on_host::*;

#[cfg(not(feature = "cuda"))]
mod on_host {
    use candle_core::{Device, Result, Tensor, WithDType};

    pub trait Element: WithDType + rankwire::Number {}
    impl<T: WithDType + rankwire::Number> Element for T {}

    pub type Flat<T> = Vec<T>;

    pub fn from_tensor<T: Element>(tensor: &Tensor) -> Result<Flat<T>> {
        tensor.to_vec1()
    }

    pub fn into_tensor<T: Element>(flat: Flat<T>, device: &Device) -> Result<Tensor> {
        let len = flat.len();
        Tensor::from_vec(flat, len, device)
    }
}

/// The elements never leave the device.
#[cfg(feature = "cuda")]
mod on_device {
    use candle_core::{
        CudaStorage, Device, Result, Storage, Tensor, WithDType, bail,
        cuda::{CudaDType, WrapErr},
        op::BackpropOp,
    };
    use rankwire::cuda::cudarc::driver::{CudaSlice, DeviceRepr};

    pub trait Element: WithDType + CudaDType + DeviceRepr + rankwire::Number {}
    impl<T: WithDType + CudaDType + DeviceRepr + rankwire::Number> Element for T {}

    pub type Flat<T> = CudaSlice<T>;

    pub fn from_tensor<T: Element>(tensor: &Tensor) -> Result<Flat<T>> {
        let (storage, layout) = tensor.storage_and_layout();
        let (Storage::Cuda(storage), Some((start, end))) = (&*storage, layout.contiguous_offsets())
        else {
            bail!("expected a contiguous tensor on a CUDA device")
        };
        storage
            .device
            .cuda_stream()
            .clone_dtod(&storage.as_cuda_slice::<T>()?.slice(start..end))
            .w()
    }

    pub fn into_tensor<T: Element>(flat: Flat<T>, device: &Device) -> Result<Tensor> {
        let len = flat.len();
        let storage = CudaStorage::wrap_cuda_slice(flat, device.as_cuda_device()?.clone());
        Ok(Tensor::from_storage(Storage::Cuda(storage), len, BackpropOp::none(), false))
    }
}
