//! The kinds of buffer that can be timed.

use std::borrow::Cow;

use anyhow::{Context, Result};
use rankwire::{Buffer, DataMut};

pub trait Memory: DataMut<Element = f32> + 'static {
    fn on_host(&mut self) -> Result<&mut [f32]>;

    /// Sets each element to the `value` of its index.
    fn set(&mut self, value: impl Fn(usize) -> f32) -> Result<()> {
        self.on_host()?.iter_mut().enumerate().for_each(|(index, element)| *element = value(index));
        Ok(())
    }

    fn contents(&mut self) -> Result<Cow<'_, [f32]>> {
        Ok(Cow::Borrowed(self.on_host()?))
    }
}

impl Memory for Vec<f32> {
    fn on_host(&mut self) -> Result<&mut [f32]> {
        Ok(self)
    }
}

impl Memory for Buffer<f32> {
    fn on_host(&mut self) -> Result<&mut [f32]> {
        Ok(self)
    }
}

pub fn vector(len: usize) -> Result<Vec<f32>> {
    let mut elements = Vec::new();
    elements
        .try_reserve_exact(len)
        .with_context(|| format!("cannot allocate {len} elements; lower -e"))?;
    elements.resize(len, 0.0);
    Ok(elements)
}

#[cfg(feature = "cuda")]
pub mod cuda {
    use anyhow::bail;
    use rankwire::{
        Comm,
        cuda::{self, cudarc::driver::CudaSlice},
    };

    use super::*;

    impl Memory for CudaSlice<f32> {
        fn on_host(&mut self) -> Result<&mut [f32]> {
            bail!("this operation is timed on host buffers only: leave out --device")
        }

        fn set(&mut self, value: impl Fn(usize) -> f32) -> Result<()> {
            let values: Vec<_> = (0..self.len()).map(value).collect();
            Ok(self.stream().clone().memcpy_htod(&values, self)?)
        }

        fn contents(&mut self) -> Result<Cow<'_, [f32]>> {
            Ok(self.stream().clone_dtoh(self)?.into())
        }
    }

    /// The ranks of a host take its devices in turn.
    pub async fn allocator(world: &Comm) -> Result<impl Fn(usize) -> Result<CudaSlice<f32>>> {
        let on_host = world.split_by_host().await?.rank();
        let stream = cuda::context(on_host % cuda::device_count()?)?.default_stream();
        Ok(move |len| {
            let slice = if len == 0 { stream.null() } else { stream.alloc_zeros(len) };
            slice.with_context(|| format!("cannot allocate {len} elements on the device; lower -e"))
        })
    }
}
