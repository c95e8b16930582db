//! Handing out the parts of a sequence, a map, a struct or a variant.

use serde::de::{
    DeserializeSeed, Deserializer, EnumAccess, Error as _, MapAccess, SeqAccess, Unexpected,
    VariantAccess, Visitor,
    value::{BorrowedStrDeserializer, MapAccessDeserializer},
};

use super::{Decoder, text};
use crate::{
    error::{Error, Result},
    format::Tag,
};

fn name_for<'de, S: DeserializeSeed<'de>>(seed: S, name: &'de [u8]) -> Result<S::Value> {
    seed.deserialize(BorrowedStrDeserializer::new(text(name)?))
}

/// The elements of a sequence or a tuple, or the entries of a map.
pub(super) struct Elements<'a, 'de> {
    decoder: &'a mut Decoder<'de>,
    /// The type of the run that it starts with, and that run's length.
    run: (Tag, usize),
    expected: usize,
    index: usize,
    /// Whether nothing follows the run.
    is_over: bool,
    /// The key of the entry, if that is a string.
    key: Option<&'de [u8]>,
}

impl<'a, 'de> Elements<'a, 'de> {
    #[inline]
    pub fn new(decoder: &'a mut Decoder<'de>, tag: Tag) -> Result<Self> {
        let reader = &mut decoder.reader;
        let run = match tag {
            Tag::Run => reader.run().map(|(number, count, _)| (number, count))?,
            Tag::Bytes => (Tag::U8, reader.length()?),
            _ => (Tag::End, 0),
        };
        let expected = if run.0 == Tag::End { reader.length()? } else { run.1 };
        // Each takes a byte at least, which bounds what a visitor reserves.
        let expected = expected.min(reader.remaining());
        Ok(Self { decoder, run, expected, index: 0, is_over: tag == Tag::Bytes, key: None })
    }

    #[inline]
    fn has_next(&mut self) -> bool {
        if self.index < self.run.1 {
            self.decoder.known = Some(self.run.0);
            return true;
        }
        self.is_over = self.is_over || self.decoder.eat(Tag::End);
        !self.is_over
    }

    /// Reads one value. A `Deserialize` that reads nothing would otherwise be called for ever.
    #[inline]
    fn read<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        let before = self.decoder.reader.remaining();
        let value = seed.deserialize(&mut *self.decoder)?;
        match self.decoder.reader.remaining() < before {
            true => Ok(value),
            false => Err(Error::new("the receiver does not read it")),
        }
    }

    #[inline]
    pub fn end(mut self) -> Result<()> {
        match self.has_next() {
            true => Err(Error::new(format_args!(
                "more was sent than the {} elements that the receiver takes",
                self.index
            ))),
            false => Ok(()),
        }
    }
}

impl<'de> SeqAccess<'de> for Elements<'_, 'de> {
    type Error = Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if !self.has_next() {
            // A tuple's visitor may fill the rest with defaults.
            self.decoder.is_exact &= self.index == self.expected || self.expected == 0;
            return Ok(None);
        }
        self.index += 1;
        self.read(seed).map(Some).map_err(|error| error.in_element(self.index - 1))
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some(self.expected.saturating_sub(self.index))
    }
}

impl<'de> MapAccess<'de> for Elements<'_, 'de> {
    type Error = Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if !self.has_next() {
            return Ok(None);
        }
        self.key = self.decoder.reader.short_string();
        self.next_element_seed(seed)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        self.read(seed).map_err(|error| match self.key {
            Some(key) => error.in_field(key),
            None => error.in_element(self.index.saturating_sub(1)),
        })
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        SeqAccess::size_hint(self)
    }
}

/// The fields of a struct: as a sequence if they come as the receiver lists them, or as a map.
pub(super) struct Fields<'a, 'de> {
    decoder: &'a mut Decoder<'de>,
    expected: &'static [&'static str],
    count: usize,
    name: &'de [u8],
    is_over: bool,
}

impl<'a, 'de> Fields<'a, 'de> {
    #[inline]
    pub fn new(decoder: &'a mut Decoder<'de>, expected: &'static [&'static str]) -> Self {
        Self { decoder, expected, count: 0, name: &[], is_over: false }
    }

    #[inline(always)]
    fn has_next(&mut self) -> Result<bool> {
        if !self.is_over {
            match self.decoder.reader.field()? {
                Some(name) => (self.name, self.count) = (name, self.count + 1),
                None => self.is_over = true,
            }
        }
        Ok(!self.is_over)
    }

    #[inline]
    fn is_as_listed(&self) -> bool {
        self.expected.get(self.count - 1).is_some_and(|name| name.as_bytes() == self.name)
    }

    #[inline]
    pub fn end(mut self) -> Result<()> {
        self.decoder.is_exact &= self.count == self.expected.len();
        match self.has_next()? {
            true => Err(Error::new("the receiver does not read it").in_field(self.name)),
            false => Ok(()),
        }
    }
}

impl<'de> SeqAccess<'de> for Fields<'_, 'de> {
    type Error = Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if !self.has_next()? || !self.is_as_listed() {
            return Err(Error::new("the fields are in another order"));
        }
        self.next_value_seed(seed).map(Some)
    }
}

impl<'de> MapAccess<'de> for Fields<'_, 'de> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if !self.has_next()? {
            return Ok(None);
        }
        self.decoder.is_exact &= self.is_as_listed();
        name_for(seed, self.name).map(Some)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        seed.deserialize(&mut *self.decoder).map_err(|error| error.in_field(self.name))
    }
}

/// A variant whose name has been read.
pub(super) struct Variant<'a, 'de> {
    decoder: &'a mut Decoder<'de>,
    name: &'de [u8],
    has_data: bool,
}

impl<'a, 'de> Variant<'a, 'de> {
    #[inline]
    pub fn new(decoder: &'a mut Decoder<'de>, has_data: bool) -> Result<Self> {
        Ok(Self { name: decoder.reader.name()?, decoder, has_data })
    }

    #[inline]
    pub fn among<V: Visitor<'de>>(self, known: &[&str], visitor: V) -> Result<V::Value> {
        // `#[serde(other)]` takes any name.
        self.decoder.is_exact &= known.iter().any(|known| known.as_bytes() == self.name);
        visitor.visit_enum(self)
    }

    /// Shows it as a map of one entry.
    pub fn visit_as_map<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value> {
        let value = visitor.visit_map(&mut self)?;
        match self.has_data {
            true => Err(Error::new("the receiver does not read it").in_field(self.name)),
            false => Ok(value),
        }
    }

    #[inline]
    fn data<T>(&mut self, read: impl FnOnce(&mut Decoder<'de>) -> Result<T>) -> Result<T> {
        let outcome = match std::mem::take(&mut self.has_data) {
            true => read(self.decoder),
            false => Err(Error::new("the variant was sent with no data")),
        };
        outcome.map_err(|error| error.in_field(self.name))
    }
}

impl<'de> EnumAccess<'de> for Variant<'_, 'de> {
    type Error = Error;
    type Variant = Self;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self)> {
        Ok((name_for(seed, self.name)?, self))
    }
}

impl<'de> VariantAccess<'de> for Variant<'_, 'de> {
    type Error = Error;

    #[inline]
    fn unit_variant(mut self) -> Result<()> {
        if !self.has_data {
            return Ok(());
        }
        self.decoder.is_exact = false;
        self.data(|decoder| serde::Deserialize::deserialize(decoder))
    }

    #[inline]
    fn newtype_variant_seed<S: DeserializeSeed<'de>>(mut self, seed: S) -> Result<S::Value> {
        self.next_value_seed(seed)
    }

    #[inline]
    fn tuple_variant<V: Visitor<'de>>(mut self, len: usize, visitor: V) -> Result<V::Value> {
        self.data(|decoder| decoder.deserialize_tuple(len, visitor))
    }

    #[inline]
    fn struct_variant<V>(mut self, fields: &'static [&'static str], visitor: V) -> Result<V::Value>
    where
        V: Visitor<'de>,
    {
        self.data(|decoder| decoder.deserialize_struct("", fields, visitor))
    }
}

impl<'de> MapAccess<'de> for Variant<'_, 'de> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.has_data.then(|| name_for(seed, self.name)).transpose()
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        self.data(|decoder| seed.deserialize(decoder))
    }
}

/// Shows a string or a map of one entry as the variant that it would be in JSON.
pub(super) fn visit_as_enum<'de, V: Visitor<'de>>(
    decoder: &mut Decoder<'de>,
    tag: Tag,
    visitor: V,
) -> Result<V::Value> {
    match tag {
        Tag::Str => {
            visitor.visit_enum(BorrowedStrDeserializer::new(text(decoder.reader.counted()?)?))
        }
        Tag::Map => {
            let mut entries = Elements::new(decoder, tag)?;
            let value = visitor.visit_enum(MapAccessDeserializer::new(&mut entries))?;
            entries.end().map(|()| value)
        }
        Tag::Struct => {
            decoder.reader.length()?;
            let mut fields = Fields::new(decoder, &[]);
            let value = visitor.visit_enum(MapAccessDeserializer::new(&mut fields))?;
            fields.end().map(|()| value)
        }
        _ => Err(Error::invalid_type(Unexpected::Other(tag.name()), &visitor)),
    }
}
