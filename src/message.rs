//! What a channel may carry, and where each kind is received.

use std::{any::type_name, marker::PhantomData, sync::Arc};

use bytemuck::Pod;
use rankwire_base::error::invalid;
use rankwire_codec as codec;
use rankwire_codec::{Encoded, Signature};
use rankwire_core::{
    channel::{Destination, ReceiveBuffer},
    group::Group,
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{DataMut, Result, pending::Lent};

/// What a channel carries: any serde type, or `[T]` for plain elements, which skip serde.
///
/// This trait is sealed, and the items of its private supertraits are not a stable interface.
#[diagnostic::on_unimplemented(
    message = "a channel cannot carry `{Self}`",
    note = "derive serde's `Serialize` and `Deserialize` for it, and let it own its data, as `String` does",
    note = "for numbers or a `bytemuck::Pod` struct, `channel::<[T]>` sends slices without serde"
)]
pub trait Message: sealed::Carried<<Self as Message>::Owned> + 'static {
    /// What a receive returns: the type itself, or `Vec<T>` for `[T]`.
    type Owned;
}

pub(crate) mod sealed {
    use super::{Arc, Destination, Group, Result, Signature};

    pub trait Carried<Owned> {
        /// The bytes that count as one in a message's length.
        const UNIT: usize;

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

scoped_tls::scoped_thread_local!(pub(crate) static DECODING_IN: Arc<Group>);

/// Decodes a message that came through `group`, to which any actor references in it then belong.
#[inline]
pub(crate) fn decode<T: Serialize + DeserializeOwned>(
    group: &Arc<Group>,
    bytes: &[u8],
) -> Result<T, String> {
    DECODING_IN.set(group, || codec::decode(bytes)).map_err(|error| error.to_string())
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

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned + 'static> Message for T {
    type Owned = T;
}

impl<T: Serialize + DeserializeOwned + 'static> sealed::Carried<T> for T {
    const UNIT: usize = 1;

    fn signature() -> Result<Signature> {
        Ok(Signature::of_serde::<T>())
    }

    #[inline]
    fn destination(group: &Arc<Group>) -> impl Destination<Output = T> + '_ {
        Decoded { raw: Raw::default(), group, value: PhantomData }
    }
}

#[diagnostic::do_not_recommend]
impl<T: Pod + Send + Sync> Message for [T] {
    type Owned = Vec<T>;
}

impl<T: Pod + Send + Sync> sealed::Carried<Vec<T>> for [T] {
    const UNIT: usize = size_of::<T>();

    fn signature() -> Result<Signature> {
        no_empty_elements::<T>().map_err(invalid)?;
        Ok(Signature::of_slice::<T>())
    }

    #[inline]
    fn destination(_: &Arc<Group>) -> impl Destination<Output = Vec<T>> + '_ {
        Fresh(Vec::new())
    }
}

/// Receives into new memory, such as a `Vec`.
#[derive(Default)]
pub(crate) struct Fresh<S>(S);

/// Receives bytes as they are.
pub(crate) type Raw = Fresh<Encoded>;

impl<S: ReceiveBuffer + Default + Send> Destination for Fresh<S> {
    type Output = S;

    #[inline]
    fn room(&mut self) -> &mut impl ReceiveBuffer {
        &mut self.0
    }

    fn finish(&mut self, _: usize) -> Result<S, String> {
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
    fn room(&mut self) -> &mut impl ReceiveBuffer {
        self.raw.room()
    }

    #[inline(always)]
    fn finish(&mut self, _: usize) -> Result<T, String> {
        decode(self.group, &self.raw.0)
    }
}

/// Receives into the caller's memory, and returns the number of elements.
pub(crate) struct Borrowed<'a> {
    bytes: &'a mut [u8],
    /// The buffer's length. On a device, it has no such bytes.
    len: usize,
    element: usize,
    overwritten: usize,
}

impl<'a> Borrowed<'a> {
    #[inline]
    pub fn new(len: usize, bytes: &'a mut [u8], element: usize) -> Self {
        Self { len, bytes, element, overwritten: 0 }
    }

    pub fn on_device(len: usize, element: usize) -> Self {
        Self::new(len, &mut [], element)
    }
}

impl ReceiveBuffer for Borrowed<'_> {
    #[inline]
    fn prepare(&mut self, len: usize) -> Result<(), String> {
        if len > self.len {
            let (has, holds) = (len / self.element, self.len / self.element);
            return Err(format!(
                "it has {has} elements and the buffer holds {holds}. Pass a longer one, or use `recv_from`"
            ));
        }
        // A sender that gives up a message sends it again if it can, so this follows only its own error.
        if len < self.overwritten {
            return Err("the sender's longer one before it failed halfway, and has overwritten more of the buffer. Receive again".into());
        }
        Ok(())
    }

    fn mark_overwritten(&mut self, len: usize) {
        self.overwritten = self.overwritten.max(len);
    }

    #[inline]
    fn bytes(&mut self) -> &mut [u8] {
        self.bytes
    }
}

impl Destination for Borrowed<'_> {
    type Output = usize;

    #[inline]
    fn room(&mut self) -> &mut impl ReceiveBuffer {
        self
    }

    #[inline]
    fn finish(&mut self, len: usize) -> Result<usize, String> {
        Ok(len / self.element)
    }
}

/// Receives into a buffer that it holds, and notes the number of elements beside that.
pub(crate) struct Posted<B> {
    pub lent: Lent<(B, usize)>,
    /// Judges the lengths.
    pub fit: Borrowed<'static>,
}

impl<B: DataMut> ReceiveBuffer for Posted<B> {
    fn prepare(&mut self, len: usize) -> Result<(), String> {
        self.fit.prepare(len)
    }

    fn mark_overwritten(&mut self, len: usize) {
        self.fit.mark_overwritten(len);
    }

    fn bytes(&mut self) -> &mut [u8] {
        B::bytes_mut(&mut self.lent.0)
    }
}

impl<B: DataMut> Destination for Posted<B> {
    type Output = ();

    fn room(&mut self) -> &mut impl ReceiveBuffer {
        self
    }

    fn finish(&mut self, len: usize) -> Result<(), String> {
        self.lent.1 = len / size_of::<B::Element>();
        Ok(())
    }
}
