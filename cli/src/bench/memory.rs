//! The kinds of buffer that can be timed.

use std::borrow::Cow;

use anyhow::{Context, Result};
use rankwire::{Buffer, DataMut};

use super::element::Element;

pub trait Memory<T: Element>: DataMut<Element = T> + 'static {
    fn on_host(&mut self) -> Result<&mut [T]>;

    /// Sets each element to the `value` of its index.
    fn set(&mut self, value: &dyn Fn(usize) -> f64) -> Result<()> {
        self.on_host()?
            .iter_mut()
            .enumerate()
            .for_each(|(index, element)| *element = T::of(value(index)));
        Ok(())
    }

    fn contents(&mut self) -> Result<Cow<'_, [T]>> {
        Ok(Cow::Borrowed(self.on_host()?))
    }
}

impl<T: Element> Memory<T> for Vec<T> {
    fn on_host(&mut self) -> Result<&mut [T]> {
        Ok(self)
    }
}

impl<T: Element> Memory<T> for Buffer<T> {
    fn on_host(&mut self) -> Result<&mut [T]> {
        Ok(self)
    }
}

pub fn vector<T: Element>(len: usize) -> Result<Vec<T>> {
    let mut elements = Vec::new();
    elements
        .try_reserve_exact(len)
        .with_context(|| format!("cannot allocate {len} elements; lower -e"))?;
    elements.resize(len, T::of(0.0));
    Ok(elements)
}

#[cfg(feature = "cuda")]
pub mod cuda {
    use std::sync::Arc;

    use anyhow::bail;
    use rankwire::{
        Comm,
        cuda::{
            self,
            cudarc::driver::{CudaSlice, CudaStream, DeviceRepr, ValidAsZeroBits},
        },
    };

    use super::*;

    impl<T: Element + DeviceRepr> Memory<T> for CudaSlice<T> {
        fn on_host(&mut self) -> Result<&mut [T]> {
            bail!("this operation is timed on host buffers only: leave out --device")
        }

        fn set(&mut self, value: &dyn Fn(usize) -> f64) -> Result<()> {
            let values: Vec<_> = (0..self.len()).map(value).map(T::of).collect();
            Ok(self.stream().clone().memcpy_htod(&values, self)?)
        }

        fn contents(&mut self) -> Result<Cow<'_, [T]>> {
            Ok(self.stream().clone_dtoh(self)?.into())
        }
    }

    /// The ranks of a host take its devices in turn.
    pub async fn stream(world: &Comm) -> Result<Arc<CudaStream>> {
        let on_host = world.split_by_host().await?.rank();
        Ok(cuda::context(on_host % cuda::device_count()?)?.default_stream())
    }

    pub fn slice<T: DeviceRepr + ValidAsZeroBits>(
        stream: &Arc<CudaStream>,
        len: usize,
    ) -> Result<CudaSlice<T>> {
        let slice = if len == 0 { stream.null() } else { stream.alloc_zeros(len) };
        slice.with_context(|| format!("cannot allocate {len} elements on the device; lower -e"))
    }
}
