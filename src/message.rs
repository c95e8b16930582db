//! What a channel may carry, and where each kind is received.

use std::{any::type_name, sync::Arc};

use bytemuck::Pod;
use rankwire_core::{
    channel::Destination,
    codec::{Codec, CodecError, Encoded, Signature},
    error::invalid,
    group::Group,
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Error, Result, actor};

/// What a channel carries: any serde type, or `[T]` for plain elements, which skip serde.
///
/// This trait is sealed, and the items of its private supertraits are not a stable interface.
pub trait Message: sealed::Carried<<Self as Message>::Owned> + 'static {
    /// What a receive returns: the type itself, or `Vec<T>` for `[T]`.
    type Owned;
}

pub(crate) mod sealed {
    use super::{Arc, Destination, Group, Result, Signature};

    pub trait Carried<Owned> {
        type Coding: Clone + Send + Sync;

        fn coding() -> Result<(Self::Coding, Signature)>;

        fn destination<'a>(
            coding: &'a Self::Coding,
            group: &'a Arc<Group>,
        ) -> impl Destination<Output = Owned> + 'a;
    }
}

pub(crate) fn refused(error: CodecError) -> Error {
    invalid(error.0)
}

/// Decodes a message that came through `group`, to which any actor references in it then belong.
pub(crate) fn decode<T: Serialize + DeserializeOwned + 'static>(
    codec: &Codec<T>,
    group: &Arc<Group>,
    bytes: &[u8],
) -> Result<T> {
    actor::decoding_in(group, || codec.decode(bytes)).map_err(refused)
}

pub(crate) fn no_empty_elements<T>() -> Result<(), String> {
    match size_of::<T>() {
        0 => Err(format!(
            "elements of type {} take no space, so there is nothing to send",
            type_name::<T>()
        )),
        _ => Ok(()),
    }
}

fn out_of_memory(len: usize) -> String {
    format!("there is no memory for its {len} bytes")
}

impl<T: Serialize + DeserializeOwned + 'static> Message for T {
    type Owned = T;
}

impl<T: Serialize + DeserializeOwned + 'static> sealed::Carried<T> for T {
    type Coding = Codec<T>;

    fn coding() -> Result<(Codec<T>, Signature)> {
        let codec = Codec::new().map_err(refused)?;
        Ok((codec.clone(), codec.signature().clone()))
    }

    #[inline]
    fn destination<'a>(
        codec: &'a Codec<T>,
        group: &'a Arc<Group>,
    ) -> impl Destination<Output = T> + 'a {
        Decoded { raw: Raw::default(), codec, group }
    }
}

impl<T: Pod + Send + Sync> Message for [T] {
    type Owned = Vec<T>;
}

impl<T: Pod + Send + Sync> sealed::Carried<Vec<T>> for [T] {
    type Coding = ();

    fn coding() -> Result<((), Signature)> {
        no_empty_elements::<T>().map_err(invalid)?;
        Ok(((), Signature::of_slice::<T>()))
    }

    #[inline]
    fn destination<'a>((): &'a (), _: &'a Arc<Group>) -> impl Destination<Output = Vec<T>> + 'a {
        Fresh(Vec::new())
    }
}

/// Receives bytes as they are.
#[derive(Default)]
pub(crate) struct Raw(Encoded);

impl Destination for Raw {
    type Output = Encoded;

    #[inline]
    fn prepare(&mut self, len: usize) -> Result<(), String> {
        if len <= self.0.capacity() {
            self.0.resize(len, 0);
        } else {
            self.0 = bytemuck::try_zeroed_vec(len).map_err(|()| out_of_memory(len))?.into();
        }
        Ok(())
    }

    #[inline]
    fn bytes(&mut self) -> &mut [u8] {
        &mut self.0
    }

    fn finish(&mut self, _: usize) -> Result<Encoded> {
        Ok(std::mem::take(&mut self.0))
    }
}

struct Decoded<'a, T> {
    raw: Raw,
    codec: &'a Codec<T>,
    group: &'a Arc<Group>,
}

impl<T: Serialize + DeserializeOwned + 'static> Destination for Decoded<'_, T> {
    type Output = T;

    #[inline]
    fn prepare(&mut self, len: usize) -> Result<(), String> {
        self.raw.prepare(len)
    }

    #[inline]
    fn bytes(&mut self) -> &mut [u8] {
        self.raw.bytes()
    }

    fn finish(&mut self, _: usize) -> Result<T> {
        decode(self.codec, self.group, self.raw.bytes())
    }
}

/// Receives into a new `Vec`.
struct Fresh<T>(Vec<T>);

impl<T: Pod + Send> Destination for Fresh<T> {
    type Output = Vec<T>;

    fn prepare(&mut self, len: usize) -> Result<(), String> {
        self.0 = bytemuck::try_zeroed_vec(len.div_ceil(size_of::<T>()))
            .map_err(|()| out_of_memory(len))?;
        Ok(())
    }

    fn bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }

    fn finish(&mut self, _: usize) -> Result<Vec<T>> {
        Ok(std::mem::take(&mut self.0))
    }
}

/// Whether a message of `len` bytes fits in `room` bytes.
#[inline]
pub(crate) fn check_fit(len: usize, room: usize, element: usize) -> Result<(), String> {
    if len <= room {
        return Ok(());
    }
    let (has, holds) = (len / element, room / element);
    Err(format!(
        "it has {has} elements and the buffer holds {holds}. Pass a longer one, or use `recv_from`"
    ))
}

/// Receives into the caller's memory, and returns the number of elements.
pub(crate) struct Borrowed<'a> {
    pub bytes: &'a mut [u8],
    pub element: usize,
}

impl Destination for Borrowed<'_> {
    type Output = usize;

    #[inline]
    fn prepare(&mut self, len: usize) -> Result<(), String> {
        check_fit(len, self.bytes.len(), self.element)
    }

    #[inline]
    fn bytes(&mut self) -> &mut [u8] {
        self.bytes
    }

    #[inline]
    fn finish(&mut self, len: usize) -> Result<usize> {
        Ok(len / self.element)
    }
}
