//! What a channel may carry, and where each kind is received.

use std::{any::type_name, marker::PhantomData, sync::Arc};

use bytemuck::Pod;
use rankwire_core::{
    channel::{Destination, check_covers},
    codec::{self, Encoded, Signature},
    error::invalid,
    group::Group,
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Result, actor};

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
        fn signature() -> Result<Signature>;
        fn destination(group: &Arc<Group>) -> impl Destination<Output = Owned> + '_;
    }
}

/// Appends `value` to `out`, or says why it cannot be sent.
#[inline]
pub(crate) fn encode<T: Serialize + DeserializeOwned>(
    value: &T,
    out: &mut Encoded,
) -> Result<(), String> {
    codec::encode(value, out)
        .map_err(|error| format!("cannot encode `{}`: {error}", type_name::<T>()))
}

/// Decodes a message that came through `group`, to which any actor references in it then belong.
#[inline]
pub(crate) fn decode<T: Serialize + DeserializeOwned>(
    group: &Arc<Group>,
    bytes: &[u8],
) -> Result<T, String> {
    actor::decoding_in(group, || codec::decode(bytes)).map_err(|error| error.to_string())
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
    fn signature() -> Result<Signature> {
        Ok(Signature::of_serde::<T>())
    }

    #[inline]
    fn destination(group: &Arc<Group>) -> impl Destination<Output = T> + '_ {
        Decoded { raw: Raw::default(), group, value: PhantomData }
    }
}

impl<T: Pod + Send + Sync> Message for [T] {
    type Owned = Vec<T>;
}

impl<T: Pod + Send + Sync> sealed::Carried<Vec<T>> for [T] {
    fn signature() -> Result<Signature> {
        no_empty_elements::<T>().map_err(invalid)?;
        Ok(Signature::of_slice::<T>())
    }

    #[inline]
    fn destination(_: &Arc<Group>) -> impl Destination<Output = Vec<T>> + '_ {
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
        self.0 = Encoded::to_fill(len).ok_or_else(|| out_of_memory(len))?;
        Ok(())
    }

    #[inline]
    fn bytes(&mut self) -> &mut [u8] {
        &mut self.0
    }

    fn finish(&mut self, _: usize) -> Result<Encoded, String> {
        Ok(std::mem::take(&mut self.0))
    }
}

struct Decoded<'a, T> {
    raw: Raw,
    group: &'a Arc<Group>,
    value: PhantomData<fn() -> T>,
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

    #[inline(always)]
    fn finish(&mut self, _: usize) -> Result<T, String> {
        decode(self.group, self.raw.bytes())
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

    fn finish(&mut self, _: usize) -> Result<Vec<T>, String> {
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
    bytes: &'a mut [u8],
    element: usize,
    spoiled: usize,
}

impl<'a> Borrowed<'a> {
    #[inline]
    pub fn new(bytes: &'a mut [u8], element: usize) -> Self {
        Self { bytes, element, spoiled: 0 }
    }
}

impl Destination for Borrowed<'_> {
    type Output = usize;

    #[inline]
    fn prepare(&mut self, len: usize) -> Result<(), String> {
        check_fit(len, self.bytes.len(), self.element)
            .and_then(|()| check_covers(len, self.spoiled))
    }

    fn spoil(&mut self, len: usize) {
        self.spoiled = self.spoiled.max(len);
    }

    #[inline]
    fn bytes(&mut self) -> &mut [u8] {
        self.bytes
    }

    #[inline]
    fn finish(&mut self, len: usize) -> Result<usize, String> {
        Ok(len / self.element)
    }
}
