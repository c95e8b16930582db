//! Giving a message to a type's `Deserialize`.
//!
//! A request for just what was sent is served directly. Any other is served as JSON or CBOR would,
//! and makes the result *inexact*, which the caller then checks.

mod parts;

use std::any::type_name;

use serde::de::{self, Deserialize, Deserializer, Visitor};

use self::parts::{Elements, Fields, Variant};
use crate::{
    error::{Error, Result},
    format::{Depth, INCLUSIVE_RANGE, Reader, Tag},
    numbers,
};

/// A visitor that was written by hand often serves only the formats that its author uses.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Dialect {
    /// A struct is a sequence where its fields are in order. This is the quicker one.
    Binary,
    /// A struct is a map, `None` is `()` and bytes are a sequence.
    Json,
}

pub(crate) struct Decoder<'de> {
    reader: Reader<'de>,
    /// The next value's tag, if that has been read or is implied by a run.
    known: Option<Tag>,
    dialect: Dialect,
    pub is_readable: bool,
    pub is_exact: bool,
    depth: Depth,
}

fn text(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|_| Error::malformed())
}

impl<'de> Decoder<'de> {
    #[inline]
    pub fn new(bytes: &'de [u8], dialect: Dialect) -> Result<Self> {
        let mut reader = Reader::new(bytes);
        let is_readable = reader.array()? != [0];
        Ok(Self { reader, known: None, dialect, is_readable, is_exact: true, depth: Depth::new() })
    }

    #[inline]
    pub fn whole<T: Deserialize<'de>>(&mut self) -> Result<T> {
        let value = T::deserialize(&mut *self)?;
        match self.reader.remaining() {
            0 => Ok(value),
            _ => Err(Error::new("more was sent than the receiver reads")),
        }
    }

    #[inline(always)]
    fn eat(&mut self, tag: Tag) -> bool {
        match self.known {
            None => self.reader.eat(tag),
            Some(_) => self.known.take_if(|known| *known == tag).is_some(),
        }
    }

    fn tag(&mut self) -> Result<Tag> {
        self.known.take().map_or_else(|| self.reader.tag(), Ok)
    }

    fn peek(&mut self) -> Result<Tag> {
        let tag = self.tag()?;
        Ok(*self.known.insert(tag))
    }

    #[inline(always)]
    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outcome = self.depth.enter().and_then(|()| read(self));
        self.depth.leave();
        // A `Deserialize` may swallow the error, and go on in the middle of a value.
        self.is_exact &= outcome.is_ok();
        outcome
    }

    /// Reads what lies under the name of a newtype, a tuple struct or a unit struct.
    #[inline(always)]
    fn named<T>(&mut self, name: &str, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.is_exact &= match self.known {
            Some(half @ (Tag::F16 | Tag::Bf16)) => {
                self.known = Some(Tag::U16);
                half.name() == name
            }
            _ => self.eat(Tag::Named) && self.reader.name()? == name.as_bytes(),
        };
        self.nested(read)
    }

    fn boolean(&mut self) -> Result<bool> {
        Ok(self.reader.array()? != [0])
    }

    fn character(&mut self) -> Result<char> {
        char::from_u32(u32::from_ne_bytes(self.reader.array()?)).ok_or_else(Error::malformed)
    }

    /// Visits what follows the tag of a sequence or a tuple.
    #[inline]
    fn elements<V: Visitor<'de>>(&mut self, tag: Tag, visitor: V) -> Result<V::Value> {
        self.nested(|decoder| {
            let mut elements = Elements::new(decoder, tag)?;
            let value = visitor.visit_seq(&mut elements)?;
            elements.end().map(|()| value)
        })
    }

    #[inline]
    fn entries<V: Visitor<'de>>(&mut self, visitor: V) -> Result<V::Value> {
        self.nested(|decoder| {
            let mut entries = Elements::new(decoder, Tag::Map)?;
            let value = visitor.visit_map(&mut entries)?;
            entries.end().map(|()| value)
        })
    }

    #[inline]
    fn fields<V: Visitor<'de>>(&mut self, names: &'static [&str], visitor: V) -> Result<V::Value> {
        self.nested(|decoder| {
            let has_all = decoder.reader.length()? == names.len() && !names.is_empty();
            let is_in_order = has_all && decoder.dialect == Dialect::Binary;
            let mut fields = Fields::new(decoder, names);
            let value = match is_in_order {
                true => visitor.visit_seq(&mut fields)?,
                false => visitor.visit_map(&mut fields)?,
            };
            fields.end().map(|()| value)
        })
    }

    /// Copies a sequence that is one run of `number`s into a `Vec` of them.
    #[inline(always)]
    fn vector<V: Visitor<'de>>(&mut self, number: Tag, visitor: V) -> Result<V::Value> {
        let Some(bytes) = self.reader.whole_run(number) else {
            return self.elements(Tag::Run, visitor);
        };
        numbers::to_vector(bytes).ok_or_else(|| {
            Error::new(format_args!("there is no memory for its {} bytes", bytes.len()))
        })
    }

    /// Integers go as `u64` if they can, and else as `i64`, which is all that many visitors take.
    fn integer<V: Visitor<'de>>(value: i128, visitor: V) -> Result<V::Value> {
        match (u64::try_from(value), i64::try_from(value)) {
            (Ok(value), _) => visitor.visit_u64(value),
            (_, Ok(value)) => visitor.visit_i64(value),
            _ if value > 0 => visitor.visit_u128(value as u128),
            _ => visitor.visit_i128(value),
        }
    }

    /// Reads an integer of any type but `u128`.
    fn widened(&mut self, tag: Tag) -> Result<i128> {
        let reader = &mut self.reader;
        Ok(match tag {
            Tag::I8 => i8::from_ne_bytes(reader.array()?).into(),
            Tag::I16 => i16::from_ne_bytes(reader.array()?).into(),
            Tag::I32 => i32::from_ne_bytes(reader.array()?).into(),
            Tag::I64 => i64::from_ne_bytes(reader.array()?).into(),
            Tag::I128 => i128::from_ne_bytes(reader.array()?),
            Tag::U8 => u8::from_ne_bytes(reader.array()?).into(),
            Tag::U16 | Tag::F16 | Tag::Bf16 => u16::from_ne_bytes(reader.array()?).into(),
            Tag::U32 => u32::from_ne_bytes(reader.array()?).into(),
            Tag::U64 => u64::from_ne_bytes(reader.array()?).into(),
            _ => return Err(Error::malformed()),
        })
    }
}

macro_rules! scalars {
    ($($method:ident: $tag:ident => $visit:ident(|$decoder:ident| $value:expr);)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            let $decoder = self;
            match $decoder.eat(Tag::$tag) {
                true => visitor.$visit($value),
                false => $decoder.deserialize_any(visitor),
            }
        }
    )*};
    ($($method:ident: $tag:ident => $visit:ident($type:ty);)*) => {
        scalars!($($method: $tag => $visit(|it| <$type>::from_ne_bytes(it.reader.array()?));)*);
    };
}

impl<'de> Deserializer<'de> for &mut Decoder<'de> {
    type Error = Error;

    #[inline(never)]
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.is_exact = false;
        let is_binary = self.dialect == Dialect::Binary;
        match self.tag()? {
            Tag::U128 => {
                let value = u128::from_ne_bytes(self.reader.array()?);
                match u64::try_from(value) {
                    Ok(value) => visitor.visit_u64(value),
                    Err(_) => visitor.visit_u128(value),
                }
            }
            Tag::F32 => visitor.visit_f32(f32::from_ne_bytes(self.reader.array()?)),
            Tag::F64 => visitor.visit_f64(f64::from_ne_bytes(self.reader.array()?)),
            Tag::Bool => visitor.visit_bool(self.boolean()?),
            Tag::Char => visitor.visit_char(self.character()?),
            Tag::Str => visitor.visit_borrowed_str(text(self.reader.counted()?)?),
            Tag::Bytes if is_binary => visitor.visit_borrowed_bytes(self.reader.counted()?),
            Tag::None if is_binary => visitor.visit_none(),
            Tag::None | Tag::Unit => visitor.visit_unit(),
            // A bare value stands for `Some` of it, unless that could be taken for `None`.
            Tag::Some => self.nested(|decoder| match decoder.peek()? {
                Tag::None | Tag::Some | Tag::Unit | Tag::Named if is_binary => {
                    visitor.visit_some(decoder)
                }
                _ => decoder.deserialize_any(visitor),
            }),
            Tag::Named => {
                self.reader.name()?;
                self.nested(|decoder| decoder.deserialize_any(visitor))
            }
            Tag::UnitVariant => visitor.visit_borrowed_str(text(self.reader.name()?)?),
            Tag::Variant => {
                self.nested(|decoder| Variant::new(decoder, true)?.visit_as_map(visitor))
            }
            tag @ (Tag::Seq | Tag::Run | Tag::Tuple | Tag::Bytes) => self.elements(tag, visitor),
            Tag::Map => self.entries(visitor),
            Tag::Struct => self.fields(&[], visitor),
            integer => Decoder::integer(self.widened(integer)?, visitor),
        }
    }

    scalars! {
        deserialize_i8: I8 => visit_i8(i8);
        deserialize_i16: I16 => visit_i16(i16);
        deserialize_i32: I32 => visit_i32(i32);
        deserialize_i64: I64 => visit_i64(i64);
        deserialize_i128: I128 => visit_i128(i128);
        deserialize_u8: U8 => visit_u8(u8);
        deserialize_u16: U16 => visit_u16(u16);
        deserialize_u32: U32 => visit_u32(u32);
        deserialize_u64: U64 => visit_u64(u64);
        deserialize_u128: U128 => visit_u128(u128);
        deserialize_f32: F32 => visit_f32(f32);
        deserialize_f64: F64 => visit_f64(f64);
    }

    scalars! {
        deserialize_bool: Bool => visit_bool(|it| it.boolean()?);
        deserialize_char: Char => visit_char(|it| it.character()?);
        deserialize_str: Str => visit_borrowed_str(|it| text(it.reader.counted()?)?);
        deserialize_string: Str => visit_borrowed_str(|it| text(it.reader.counted()?)?);
    }

    #[inline]
    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if !self.eat(Tag::Bytes) {
            self.is_exact = false;
            if !self.eat(Tag::Str) {
                return self.deserialize_any(visitor);
            }
        }
        visitor.visit_borrowed_bytes(self.reader.counted()?)
    }

    #[inline]
    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_bytes(visitor)
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.eat(Tag::None) {
            return visitor.visit_none();
        }
        if !self.eat(Tag::Some) {
            self.is_exact = false;
            if self.eat(Tag::Unit) {
                return visitor.visit_none();
            }
        }
        self.nested(|decoder| visitor.visit_some(decoder))
    }

    #[inline]
    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.eat(Tag::Unit) { visitor.visit_unit() } else { self.deserialize_any(visitor) }
    }

    #[inline]
    fn deserialize_unit_struct<V: Visitor<'de>>(self, name: &str, visitor: V) -> Result<V::Value> {
        self.named(name, |decoder| decoder.deserialize_unit(visitor))
    }

    #[inline]
    fn deserialize_newtype_struct<V>(self, name: &str, visitor: V) -> Result<V::Value>
    where
        V: Visitor<'de>,
    {
        // serde_json's `RawValue` asks for a newtype, and takes only the struct that it wrote.
        if name.starts_with("$serde_json::") && self.peek()? == Tag::Struct {
            return self.deserialize_any(visitor);
        }
        self.named(name, |decoder| visitor.visit_newtype_struct(decoder))
    }

    #[inline]
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if let Some(number) = numbers::vector_of::<V>()
            && self.eat(Tag::Run)
        {
            return self.vector(number, visitor);
        }
        // A set drops the elements that repeat.
        let collection = type_name::<V::Value>();
        self.is_exact &= collection.starts_with("alloc::vec::") || !collection.contains("Set<");
        match self.peek()? {
            tag @ (Tag::Seq | Tag::Run) => {
                self.known = None;
                self.elements(tag, visitor)
            }
            _ => self.deserialize_any(visitor),
        }
    }

    #[inline]
    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value> {
        match self.eat(Tag::Tuple) {
            true => self.elements(Tag::Tuple, visitor),
            false => self.deserialize_any(visitor),
        }
    }

    #[inline]
    fn deserialize_tuple_struct<V>(self, name: &str, len: usize, visitor: V) -> Result<V::Value>
    where
        V: Visitor<'de>,
    {
        self.named(name, |decoder| decoder.deserialize_tuple(len, visitor))
    }

    #[inline]
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.eat(Tag::Map) { self.entries(visitor) } else { self.deserialize_any(visitor) }
    }

    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &str,
        fields: &'static [&str],
        visitor: V,
    ) -> Result<V::Value> {
        let read = |decoder: &mut Decoder<'de>| match decoder.eat(Tag::Struct) {
            true => decoder.fields(fields, visitor),
            false => decoder.deserialize_any(visitor),
        };
        if name == INCLUSIVE_RANGE { self.named(name, read) } else { read(self) }
    }

    #[inline]
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&str],
        visitor: V,
    ) -> Result<V::Value> {
        match self.tag()? {
            Tag::UnitVariant => Variant::new(self, false)?.among(variants, visitor),
            Tag::Variant => self.nested(|it| Variant::new(it, true)?.among(variants, visitor)),
            tag => {
                self.is_exact = false;
                self.nested(|decoder| match tag {
                    Tag::Named | Tag::Some => {
                        (tag == Tag::Named).then(|| decoder.reader.name()).transpose()?;
                        decoder.deserialize_enum(name, variants, visitor)
                    }
                    _ => parts::visit_as_enum(decoder, tag, visitor),
                })
            }
        }
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_any(visitor)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_any(de::IgnoredAny)?;
        visitor.visit_unit()
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        self.is_readable
    }
}
