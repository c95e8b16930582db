//! The serializer that writes nothing and follows the schema.

use std::fmt::Display;

use serde::{Serialize, Serializer};

use super::parts::{Elements, Fields};
use super::{Audit, Objection};
use crate::codec::limits::{self, MAX_DEPTH};
use crate::codec::schema::{Kind, Node};

#[derive(Clone, Copy)]
pub(super) struct Auditor<'a> {
    pub audit: &'a Audit<'a>,
    /// What `Deserialize` reads here, if that is known.
    pub node: Option<&'a Node>,
    pub depth: usize,
}

impl<'a> Auditor<'a> {
    #[inline]
    pub(super) fn child(self, index: usize) -> Self {
        Self { node: self.node.map(|node| &self.audit.nodes[node.children[index]]), ..self }
    }

    #[inline]
    fn expect(self, kind: Kind) -> Result<(), Objection> {
        if self.node.is_none_or(|node| node.kind == kind) {
            Ok(())
        } else {
            Err(Objection::Unproven)
        }
    }

    #[inline]
    fn deeper(self) -> Result<Self, Objection> {
        if self.depth == MAX_DEPTH {
            return Err(Objection::Refused(limits::too_deep()));
        }
        Ok(Self { depth: self.depth + 1, ..self })
    }

    #[inline(always)]
    fn variant(self, container: &str, index: u32, name: &str) -> Result<Self, Objection> {
        self.expect(Kind::Enum)?;
        match self.node {
            Some(node) if !node.names_line_up => Err(Objection::Unproven),
            Some(node) if node.names.get(index as usize) != Some(&name) => {
                Err(shifted_variant(container, name))
            }
            _ => Ok(self.child(index as usize)),
        }
    }

    #[inline]
    fn fields(self, kind: Kind, container: &'static str) -> Result<Fields<'a>, Objection> {
        self.expect(kind)?;
        Ok(Fields::new(self.deeper()?, container))
    }

    #[inline]
    fn elements(self, kind: Kind, length: Option<usize>) -> Result<Elements<'a>, Objection> {
        let length = length.ok_or_else(unknown_length)?;
        self.expect(kind)?;
        self.audit.elements.set(self.audit.elements.get().saturating_add(length));
        let inside = self.deeper()?;
        Ok(Elements::new(inside.child(0), inside.child(usize::from(kind == Kind::Map)), length))
    }
}

#[cold]
fn shifted_variant(container: &str, name: &str) -> Objection {
    Objection::Refused(format!(
        "`{container}::{name}` would be decoded as another variant, or as none; move skipped \
         variants to the end of the enum, and do not skip or rename one in one direction only"
    ))
}

#[cold]
fn unknown_length() -> Objection {
    Objection::Refused(
        "it has a sequence or map whose length is not known in advance; remove \
         `#[serde(flatten)]`, or collect the iterator first"
            .to_owned(),
    )
}

macro_rules! leaves {
    ($($method:ident($($type:ty)?): $kind:ident;)*) => {$(
        #[inline]
        fn $method(self $(, _: $type)?) -> Result<(), Objection> {
            self.expect(Kind::$kind)
        }
    )*};
}

impl<'a> Serializer for Auditor<'a> {
    type Ok = ();
    type Error = Objection;
    type SerializeSeq = Elements<'a>;
    type SerializeMap = Elements<'a>;
    type SerializeTuple = Fields<'a>;
    type SerializeTupleStruct = Fields<'a>;
    type SerializeTupleVariant = Fields<'a>;
    type SerializeStruct = Fields<'a>;
    type SerializeStructVariant = Fields<'a>;

    leaves! {
        serialize_unit(): Unit;
        serialize_unit_struct(&'static str): Unit;
        serialize_none(): Option;
        serialize_bool(bool): Bool;
        serialize_i8(i8): I8;
        serialize_i16(i16): I16;
        serialize_i32(i32): I32;
        serialize_i64(i64): I64;
        serialize_i128(i128): I128;
        serialize_u8(u8): U8;
        serialize_u16(u16): U16;
        serialize_u32(u32): U32;
        serialize_u64(u64): U64;
        serialize_u128(u128): U128;
        serialize_f32(f32): F32;
        serialize_f64(f64): F64;
        serialize_char(char): Char;
        serialize_str(&str): Str;
        serialize_bytes(&[u8]): Bytes;
    }

    fn collect_str<T: Display + ?Sized>(self, _: &T) -> Result<(), Objection> {
        self.expect(Kind::Str)
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<(), Objection> {
        self.expect(Kind::Option)?;
        value.serialize(self.deeper()?.child(0))
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        value: &T,
    ) -> Result<(), Objection> {
        value.serialize(self.deeper()?)
    }

    #[inline]
    fn serialize_seq(self, length: Option<usize>) -> Result<Elements<'a>, Objection> {
        self.elements(Kind::Seq, length)
    }

    #[inline]
    fn serialize_map(self, length: Option<usize>) -> Result<Elements<'a>, Objection> {
        self.elements(Kind::Map, length)
    }

    #[inline]
    fn serialize_tuple(self, _: usize) -> Result<Fields<'a>, Objection> {
        self.fields(Kind::Tuple, "tuple")
    }

    #[inline]
    fn serialize_tuple_struct(self, name: &'static str, _: usize) -> Result<Fields<'a>, Objection> {
        self.fields(Kind::Tuple, name)
    }

    #[inline]
    fn serialize_struct(self, name: &'static str, _: usize) -> Result<Fields<'a>, Objection> {
        self.fields(Kind::Struct, name)
    }

    #[inline]
    fn serialize_unit_variant(
        self,
        container: &'static str,
        index: u32,
        name: &'static str,
    ) -> Result<(), Objection> {
        self.variant(container, index, name)?.expect(Kind::Unit)
    }

    #[inline]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        container: &'static str,
        index: u32,
        name: &'static str,
        value: &T,
    ) -> Result<(), Objection> {
        value.serialize(self.variant(container, index, name)?.deeper()?)
    }

    #[inline]
    fn serialize_tuple_variant(
        self,
        container: &'static str,
        index: u32,
        name: &'static str,
        _: usize,
    ) -> Result<Fields<'a>, Objection> {
        self.variant(container, index, name)?.fields(Kind::Tuple, name)
    }

    #[inline]
    fn serialize_struct_variant(
        self,
        container: &'static str,
        index: u32,
        name: &'static str,
        _: usize,
    ) -> Result<Fields<'a>, Objection> {
        self.variant(container, index, name)?.fields(Kind::Struct, name)
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }
}
