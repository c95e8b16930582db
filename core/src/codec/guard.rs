//! Stands between the format and a type's `Deserialize`, and enforces the limits.

use std::cell::Cell;
use std::fmt;

use serde::de::{
    DeserializeSeed, Deserializer, EnumAccess, Error, MapAccess, SeqAccess, VariantAccess, Visitor,
};

use super::limits::{self, MAX_DEPTH, MAX_EMPTY_ELEMENTS, MAX_STACK_BYTES};

/// Down to here the stack goes unchecked: a large value that is not recursive may use what it likes.
const SHALLOW_DEPTH: usize = 16;

/// What one message may still use.
pub(super) struct Budget {
    elements: Cell<usize>,
    stack_start: usize,
}

impl Budget {
    #[inline]
    pub(super) fn new(message_bytes: usize) -> Self {
        let elements = Cell::new(limits::max_elements(message_bytes));
        Self { elements, stack_start: stack_position() }
    }

    pub(super) fn guard<T>(&self, inner: T) -> Guard<'_, T> {
        Guard { inner, place: Place { budget: self, depth: 0 } }
    }
}

#[inline]
fn stack_position() -> usize {
    let local = 0u8;
    (&raw const local).addr()
}

#[derive(Clone, Copy)]
struct Place<'a> {
    budget: &'a Budget,
    depth: usize,
}

impl<'a> Place<'a> {
    fn guard<T>(self, inner: T) -> Guard<'a, T> {
        Guard { inner, place: self }
    }

    fn deeper<E: Error>(self) -> Result<Self, E> {
        if self.depth >= SHALLOW_DEPTH {
            if self.depth == MAX_DEPTH {
                return Err(E::custom(limits::too_deep()));
            }
            if self.budget.stack_start.abs_diff(stack_position()) > MAX_STACK_BYTES {
                return Err(E::custom("it nests too deeply for the stack; box its large fields"));
            }
        }
        Ok(Self { depth: self.depth + 1, ..self })
    }

    /// Accepts a length prefix, and returns how many elements are safe to allocate in advance.
    fn claim<E: Error>(self, length: Option<usize>) -> Result<usize, E> {
        let (length, available) = (length.unwrap_or(0), self.budget.elements.get());
        let Some(left) = available.checked_sub(length) else {
            return Err(E::custom(format_args!("{length} elements cannot fit in the message")));
        };
        self.budget.elements.set(left);
        Ok(length.min(available.saturating_sub(MAX_EMPTY_ELEMENTS)))
    }
}

/// Wraps a seed, deserializer, visitor or enum access, and whatever that hands on.
pub(super) struct Guard<'a, T> {
    inner: T,
    place: Place<'a>,
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Guard<'_, S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<S::Value, D::Error> {
        self.inner.deserialize(self.place.guard(deserializer))
    }
}

macro_rules! leaves {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
            self.inner.$method(visitor)
        }
    )*};
}

macro_rules! containers {
    ($($method:ident($($argument:ident: $type:ty),*);)*) => {$(
        fn $method<V: Visitor<'de>>(self, $($argument: $type,)* visitor: V) -> Result<V::Value, Self::Error> {
            self.inner.$method($($argument,)* self.place.guard(visitor))
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Guard<'_, D> {
    type Error = D::Error;

    leaves! {
        deserialize_bool deserialize_char deserialize_f32 deserialize_f64 deserialize_unit
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128
        deserialize_str deserialize_bytes
        deserialize_any deserialize_identifier deserialize_ignored_any
    }

    containers! {
        deserialize_option();
        deserialize_newtype_struct(name: &'static str);
        deserialize_tuple(length: usize);
        deserialize_tuple_struct(name: &'static str, length: usize);
        deserialize_struct(name: &'static str, fields: &'static [&'static str]);
        deserialize_enum(name: &'static str, variants: &'static [&'static str]);
    }

    /// The owning form would allocate the claimed length before it looks at the input.
    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_str(visitor)
    }

    /// The owning form would allocate the claimed length before it looks at the input.
    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_bytes(visitor)
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        self.inner.deserialize_unit_struct(name, visitor)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_seq(Prefixed(self.place.guard(visitor)))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_map(Prefixed(self.place.guard(visitor)))
    }

    fn is_human_readable(&self) -> bool {
        self.inner.is_human_readable()
    }
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Guard<'_, V> {
    type Value = V::Value;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(formatter)
    }

    fn visit_none<E: Error>(self) -> Result<V::Value, E> {
        self.inner.visit_none()
    }

    fn visit_some<D: Deserializer<'de>>(self, content: D) -> Result<V::Value, D::Error> {
        self.inner.visit_some(self.place.deeper()?.guard(content))
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, content: D) -> Result<V::Value, D::Error> {
        self.inner.visit_newtype_struct(self.place.deeper()?.guard(content))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, access: A) -> Result<V::Value, A::Error> {
        self.inner.visit_seq(Elements { access, place: self.place.deeper()?, max_hint: usize::MAX })
    }

    fn visit_enum<A: EnumAccess<'de>>(self, access: A) -> Result<V::Value, A::Error> {
        self.inner.visit_enum(self.place.guard(access))
    }
}

impl<'a, 'de, A: EnumAccess<'de>> EnumAccess<'de> for Guard<'a, A> {
    type Error = A::Error;
    type Variant = Guard<'a, A::Variant>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Self::Variant), A::Error> {
        let (tag, variant) = self.inner.variant_seed(seed)?;
        Ok((tag, self.place.guard(variant)))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for Guard<'_, A> {
    type Error = A::Error;

    containers! {
        tuple_variant(length: usize);
        struct_variant(fields: &'static [&'static str]);
    }

    fn unit_variant(self) -> Result<(), A::Error> {
        self.inner.unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.newtype_variant_seed(self.place.deeper()?.guard(seed))
    }
}

/// The visitor of a sequence or map, whose length comes from the message and not from the type.
struct Prefixed<'a, V>(Guard<'a, V>);

impl<'de, V: Visitor<'de>> Visitor<'de> for Prefixed<'_, V> {
    type Value = V::Value;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(formatter)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, access: A) -> Result<V::Value, A::Error> {
        let place = self.0.place.deeper()?;
        let max_hint = place.claim(access.size_hint())?;
        self.0.inner.visit_seq(Elements { access, place, max_hint })
    }

    fn visit_map<A: MapAccess<'de>>(self, access: A) -> Result<V::Value, A::Error> {
        let place = self.0.place.deeper()?;
        let max_hint = place.claim(access.size_hint())?;
        self.0.inner.visit_map(Elements { access, place, max_hint })
    }
}

struct Elements<'a, A> {
    access: A,
    place: Place<'a>,
    max_hint: usize,
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Elements<'_, A> {
    type Error = A::Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.access.next_element_seed(self.place.guard(seed))
    }

    fn size_hint(&self) -> Option<usize> {
        self.access.size_hint().map(|hint| hint.min(self.max_hint))
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Elements<'_, A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.access.next_key_seed(self.place.guard(seed))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.access.next_value_seed(self.place.guard(seed))
    }

    fn size_hint(&self) -> Option<usize> {
        self.access.size_hint().map(|hint| hint.min(self.max_hint))
    }
}
