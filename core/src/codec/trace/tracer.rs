//! The deserializer that makes up a value and records what it was asked for.

use std::any::type_name;

use serde::de::value::{Error, U32Deserializer};
use serde::de::{
    DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor,
};

use super::graph::{Graph, Key, Slot, Stop};
use crate::codec::limits::MAX_DEPTH;
use crate::codec::schema::{Kind, NodeId};

type Names = &'static [&'static str];

pub(super) struct Tracer<'a> {
    graph: &'a mut Graph,
    slot: Option<Slot>,
    /// The rest of the route. It is empty at the goal and beside the route.
    route: &'a [usize],
    depth: usize,
    /// The innermost struct, for error messages.
    within: &'static str,
}

impl<'a> Tracer<'a> {
    pub(super) fn new(graph: &'a mut Graph, route: &'a [usize]) -> Self {
        Self { graph, slot: None, route, depth: 0, within: "" }
    }

    fn leaf(self, kind: Kind) -> Result<(), Error> {
        self.graph.enter(self.slot, Key { visitor: None, kind, names: &[], slots: 0 }).map(drop)
    }

    fn enter<V>(mut self, kind: Kind, names: Names, slots: usize) -> Result<Inside<'a>, Error> {
        self.descend()?;
        let key = Key { visitor: Some(typeid::of::<V>()), kind, names, slots };
        let id = self.graph.enter(self.slot, key)?;
        // Optional content is left out unless the route leads through it.
        let is_optional = matches!(kind, Kind::Option | Kind::Seq | Kind::Map);
        let end = if is_optional && self.route.is_empty() { 0 } else { slots };
        Ok(Inside { tracer: self, id, next: 0, end })
    }

    fn descend(&mut self) -> Result<(), Error> {
        self.depth += 1;
        if self.depth > MAX_DEPTH { Err(self.graph.stop(Stop::Opaque)) } else { Ok(()) }
    }

    fn fields<'de, V: Visitor<'de>>(
        mut self,
        kind: Kind,
        names: Names,
        slots: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.within = type_name::<V::Value>();
        let mut inside = self.enter::<V>(kind, names, slots)?;
        let value = visitor.visit_seq(&mut inside)?;
        // There are fewer fields than names where some of those are aliases.
        inside.tracer.graph.nodes[inside.id].children.truncate(inside.next);
        Ok(value)
    }

    fn unsupported<T>(self, cause: &str, remedy: &str) -> Result<T, Error> {
        let place =
            if self.within.is_empty() { "it".to_owned() } else { format!("`{}`", self.within) };
        let reason = format!(
            "{place} has {cause}, which only a self-describing format can decode; {remedy}"
        );
        Err(self.graph.stop(Stop::Unsupported(reason)))
    }
}

/// Numbers are 1 because more types reject zero than anything else.
macro_rules! leaves {
    ($($method:ident: $kind:ident, $visit:ident($($sample:expr)?);)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.leaf(Kind::$kind)?;
            visitor.$visit($($sample)?)
        }
    )*};
}

/// As long as a UUID, the most common type that checks the length of its bytes.
const SAMPLE_BYTES: &[u8] = &[1; 16];

impl<'de> Deserializer<'de> for Tracer<'_> {
    type Error = Error;

    leaves! {
        deserialize_unit: Unit, visit_unit();
        deserialize_bool: Bool, visit_bool(false);
        deserialize_i8: I8, visit_i8(1);
        deserialize_i16: I16, visit_i16(1);
        deserialize_i32: I32, visit_i32(1);
        deserialize_i64: I64, visit_i64(1);
        deserialize_i128: I128, visit_i128(1);
        deserialize_u8: U8, visit_u8(1);
        deserialize_u16: U16, visit_u16(1);
        deserialize_u32: U32, visit_u32(1);
        deserialize_u64: U64, visit_u64(1);
        deserialize_u128: U128, visit_u128(1);
        deserialize_f32: F32, visit_f32(1.0);
        deserialize_f64: F64, visit_f64(1.0);
        deserialize_char: Char, visit_char('1');
        deserialize_str: Str, visit_borrowed_str("1");
        deserialize_string: Str, visit_borrowed_str("1");
        deserialize_bytes: Bytes, visit_borrowed_bytes(SAMPLE_BYTES);
        deserialize_byte_buf: Bytes, visit_borrowed_bytes(SAMPLE_BYTES);
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_unit(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        mut self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.descend()?;
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.enter::<V>(Kind::Option, &[], 1)?.next_child() {
            Some(content) => visitor.visit_some(content),
            None => visitor.visit_none(),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(self.enter::<V>(Kind::Seq, &[], 1)?)
    }

    fn deserialize_map<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
        self.within = type_name::<V::Value>();
        let mut inside = self.enter::<V>(Kind::Map, &[], 2)?;
        // A struct with a flattened field shows itself by its first key, but rejects an empty map.
        if inside.tracer.graph.nodes[inside.id].children[0].is_none() {
            inside.end = 2;
        }
        visitor.visit_map(inside)
    }

    fn deserialize_tuple<V: Visitor<'de>>(
        self,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.fields(Kind::Tuple, &[], length, visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.fields(Kind::Tuple, &[], length, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        names: Names,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.fields(Kind::Struct, names, names.len(), visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        names: Names,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let mut inside = self.enter::<V>(Kind::Enum, names, names.len())?;
        let variant = inside.choose_variant()?;
        let value = visitor.visit_enum(Variant(inside.child(variant)));
        let variants = &mut inside.tracer.graph.nodes[inside.id].variants;
        variants.searching = false;
        if value.is_ok() {
            variants.finite.get_or_insert(variant);
        }
        value
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        self.unsupported(
            "an untagged or internally tagged enum, or a dynamic value",
            "remove `#[serde(untagged)]` or `#[serde(tag)]`, or send that part as a string",
        )
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_any(visitor)
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        self.unsupported(
            "a flattened field or an adjacently tagged enum",
            "remove `#[serde(flatten)]` or `#[serde(tag, content)]`",
        )
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

/// Hands out the children of a container.
struct Inside<'a> {
    tracer: Tracer<'a>,
    id: NodeId,
    next: usize,
    end: usize,
}

impl Inside<'_> {
    fn child(&mut self, index: usize) -> Tracer<'_> {
        let route = self.tracer.route.strip_prefix(&[index]).unwrap_or_default();
        let slot = Some(Slot { parent: self.id, index });
        Tracer { graph: &mut *self.tracer.graph, slot, route, ..self.tracer }
    }

    fn next_child(&mut self) -> Option<Tracer<'_>> {
        if self.next == self.end {
            return None;
        }
        self.next += 1;
        Some(self.child(self.next - 1))
    }

    fn choose_variant(&mut self) -> Result<usize, Error> {
        let node = &mut self.tracer.graph.nodes[self.id];
        let (count, variants) = (node.children.len(), &mut node.variants);
        if variants.has_catch_all.is_none() {
            return Ok(count);
        }
        if let Some(variant) = self.tracer.route.first().copied().or(variants.finite) {
            return Ok(variant);
        }
        // Each pass tries the next variant, until one ends without coming back to this enum.
        if count == 0 || variants.searching {
            return Err(self.tracer.graph.stop(Stop::Retry));
        }
        variants.searching = true;
        variants.attempts += 1;
        Ok((variants.attempts - 1) % count)
    }
}

impl<'de> SeqAccess<'de> for Inside<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        self.next_child().map(|child| seed.deserialize(child)).transpose()
    }
}

impl<'de> MapAccess<'de> for Inside<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.next_element_seed(seed)?.ok_or_else(|| self.tracer.graph.stop(Stop::Opaque))
    }
}

/// Offers the variant whose slot the tracer is in.
struct Variant<'a>(Tracer<'a>);

impl<'de> EnumAccess<'de> for Variant<'_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self), Error> {
        let Slot { parent, index } = self.0.slot.expect("a variant lies in its enum");
        let tag = seed.deserialize(U32Deserializer::<Error>::new(index as u32));
        let node = &mut self.0.graph.nodes[parent];
        match tag {
            _ if node.variants.has_catch_all.is_none() => {
                node.variants.has_catch_all = Some(tag.is_ok())
            }
            Ok(tag) => return Ok((tag, self)),
            // There are fewer variants than names where some of those are aliases.
            Err(_) => node.children.truncate(index),
        }
        Err(self.0.graph.stop(Stop::Retry))
    }
}

impl<'de> VariantAccess<'de> for Variant<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        self.0.leaf(Kind::Unit)
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self.0)
    }

    fn tuple_variant<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        self.0.fields(Kind::Tuple, &[], length, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, names: Names, visitor: V) -> Result<V::Value, Error> {
        self.0.fields(Kind::Struct, names, names.len(), visitor)
    }
}
