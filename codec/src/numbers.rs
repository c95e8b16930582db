//! Recognising numbers and vectors of them behind serde's generic calls, so as to copy them whole.
//!
//! Each test compares constants, so it costs nothing once compiled. `typeid` ignores lifetimes,
//! which is sound here: no number has one, and a reference is never kept longer than it was given.

use std::{any::TypeId, cell::Cell, fmt, mem::ManuallyDrop, ptr};

use bytemuck::Pod;
use half::{bf16, f16};
use serde::{
    Deserialize, Deserializer,
    de::{self, Visitor},
};

use crate::format::{BULK, Tag};

macro_rules! for_each_number {
    (|$number:ident, $tag:ident| $body:block) => {
        for_each_number!(@ $number, $tag, $body,
            f32: F32, f64: F64, f16: F16, bf16: Bf16,
            u8: U8, u16: U16, u32: U32, u64: U64, u128: U128,
            i8: I8, i16: I16, i32: I32, i64: I64, i128: I128);
        #[cfg(target_pointer_width = "64")]
        for_each_number!(@ $number, $tag, $body, usize: U64, isize: I64);
    };
    (@ $number:ident, $tag:ident, $body:block, $($type:ty: $name:ident),*) => {$({
        type $number = $type;
        let $tag = Tag::$name;
        $body
    })*};
}

/// `value` as a `U`, if it is one.
#[inline(always)]
fn downcast<T: ?Sized, U>(value: &T) -> Option<&U> {
    // SAFETY: the two are one type, but for lifetimes, which callers choose no longer than `value`'s.
    (typeid::of::<T>() == typeid::of::<U>()).then(|| unsafe { &*ptr::from_ref(value).cast::<U>() })
}

/// The type and the bytes of a number, or of a reference to one.
#[inline(always)]
pub(crate) fn as_number<T: ?Sized>(value: &T) -> Option<(Tag, &[u8])> {
    for_each_number!(|N, tag| {
        if let Some(number) = downcast::<T, N>(value).or(downcast::<T, &N>(value).copied()) {
            return Some((tag, bytemuck::bytes_of(number)));
        }
    });
    None
}

/// The type and the bytes of what a `Vec` or a slice of numbers passes to `collect_seq`.
#[inline(always)]
pub(crate) fn as_slice<I>(elements: &I) -> Option<(Tag, &[u8])> {
    for_each_number!(|N, tag| {
        let vector = downcast::<I, &Vec<N>>(elements).map(|vector| &vector[..]);
        if let Some(slice) = vector.or(downcast::<I, &[N]>(elements).copied()) {
            return Some((tag, bytemuck::cast_slice(slice)));
        }
    });
    None
}

/// The type of the numbers, if `V` is serde's own visitor for a `Vec` of them.
///
/// Another visitor that makes such a `Vec` may change the numbers, so it has to be run.
#[inline(always)]
pub(crate) fn vector_of<'de, V: Visitor<'de>>() -> Option<Tag> {
    for_each_number!(|N, tag| {
        if typeid::of::<V::Value>() == TypeId::of::<Vec<N>>() {
            let visitor = Cell::new(None);
            let _ = Vec::<N>::deserialize(Probe(&visitor));
            return (visitor.get() == Some(typeid::of::<V>())).then_some(tag);
        }
    });
    None
}

/// Copies `bytes` into a `T`, which is a `Vec` of numbers. `None` if there is no memory for it.
#[inline(always)]
pub(crate) fn to_vector<T>(bytes: &[u8]) -> Option<T> {
    for_each_number!(|N, _tag| {
        if typeid::of::<T>() == TypeId::of::<Vec<N>>() {
            let vector = ManuallyDrop::new(copied::<N>(bytes)?);
            // SAFETY: `T` is `Vec<N>`, and the original is not dropped.
            return Some(unsafe { ptr::from_ref::<Vec<N>>(&vector).cast::<T>().read() });
        }
    });
    None
}

#[inline]
fn copied<N: Pod>(bytes: &[u8]) -> Option<Vec<N>> {
    let count = bytes.len() / size_of::<N>();
    // The fallible way is slower, and only a long vector can fail by its own fault.
    let mut vector = Vec::<N>::with_capacity(if bytes.len() < BULK { count } else { 0 });
    vector.try_reserve_exact(count).ok()?;
    // SAFETY: there is room for `count` numbers, `bytes` holds them, and any bytes are a valid `N`.
    unsafe {
        let room = vector.as_mut_ptr().cast::<u8>();
        room.copy_from_nonoverlapping(bytes.as_ptr(), count * size_of::<N>());
        vector.set_len(count);
    }
    Some(vector)
}

/// Notes the type of the visitor that it is given, and fails.
struct Probe<'a>(&'a Cell<Option<TypeId>>);

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = Probed;

    #[inline(always)]
    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Probed> {
        self.0.set(Some(typeid::of::<V>()));
        Err(Probed)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option
        unit unit_struct newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

#[derive(Debug)]
struct Probed;

impl fmt::Display for Probed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a probe has no value")
    }
}

impl std::error::Error for Probed {}

impl de::Error for Probed {
    fn custom<T: fmt::Display>(_: T) -> Self {
        Self
    }
}
