//! Writing down what a value's `Serialize` emits.

use std::{cell::Cell, ptr};

use serde::ser::{self, Serialize};

use crate::{
    Encoded,
    error::{Error, Result},
    format::{
        BULK, DEFINED, Depth, INCLUSIVE_RANGE, INLINE, KNOWN, LONGEST_KNOWN_NAME, MOST_NAMES,
        NO_MORE_FIELDS, Tag,
    },
    numbers,
};

#[derive(Clone, Copy)]
pub(crate) struct Form {
    /// The answer to `is_human_readable`.
    pub is_readable: bool,
    /// For a message that is only compared.
    pub omits_bulk: bool,
}

impl Form {
    pub const COMPACT: Self = Self { is_readable: false, omits_bulk: false };
    pub const READABLE: Self = Self { is_readable: true, omits_bulk: false };
}

pub(crate) struct Encoder<'a> {
    out: &'a mut Encoded,
    form: Form,
    was_asked_for_form: Cell<bool>,
    depth: Depth,
    /// The sequences and maps that are open. Names repeat only in these.
    collections: usize,
    /// The table, with the entry that followed each one last time.
    names: Vec<(&'static str, usize)>,
    last_name: usize,
}

impl<'a> Encoder<'a> {
    /// Appends a message. Returns whether the value has another form.
    #[inline]
    pub fn run<T: Serialize>(value: &T, form: Form, out: &'a mut Encoded) -> Result<bool> {
        out.extend(&[form.is_readable.into()]);
        let mut encoder = Self {
            out,
            form,
            was_asked_for_form: Cell::new(false),
            depth: Depth::new(),
            collections: 0,
            names: Vec::new(),
            last_name: 0,
        };
        value.serialize(&mut encoder)?;
        Ok(encoder.was_asked_for_form.get())
    }

    #[inline(always)]
    fn tagged(&mut self, tag: Tag, bytes: &[u8]) {
        let room = self.out.append(1 + bytes.len());
        room[0] = tag as u8;
        room[1..].copy_from_slice(bytes);
    }

    #[inline(always)]
    fn tag(&mut self, tag: Tag) {
        self.out.extend(&[tag as u8]);
    }

    #[inline(always)]
    fn length(&mut self, mut length: usize) {
        while length >= 0x80 {
            self.out.extend(&[length as u8 | 0x80]);
            length >>= 7;
        }
        self.out.extend(&[length as u8]);
    }

    #[inline(always)]
    fn name(&mut self, name: &'static str) {
        if self.collections > 0 {
            return self.repeated_name(name);
        }
        self.length(name.len() << 2 | INLINE);
        self.out.extend(name.as_bytes());
    }

    #[inline]
    fn repeated_name(&mut self, name: &'static str) {
        let likely = self.names.get(self.last_name).map_or(0, |last| last.1);
        if self.names.get(likely).is_some_and(|known| ptr::eq(known.0, name)) {
            self.last_name = likely;
            self.length(likely << 2 | KNOWN);
        } else {
            self.unexpected_name(name);
        }
    }

    fn unexpected_name(&mut self, name: &'static str) {
        let found = self.names.iter().position(|known| ptr::eq(known.0, name));
        let index = found.unwrap_or(self.names.len());
        if found.is_some() {
            self.length(index << 2 | KNOWN);
        } else {
            let fits = index < MOST_NAMES && name.len() <= LONGEST_KNOWN_NAME;
            self.length(name.len() << 2 | if fits { DEFINED } else { INLINE });
            self.out.extend(name.as_bytes());
            if !fits {
                return;
            }
            self.names.push((name, 0));
        }
        self.names[self.last_name].1 = index;
        self.last_name = index;
    }

    /// Begins a value that holds another under a name.
    #[inline(always)]
    fn wrap(&mut self, tag: Tag, name: &'static str) -> Result<()> {
        self.tag(tag);
        self.name(name);
        self.depth.enter()
    }

    #[inline(always)]
    fn last<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        value.serialize(&mut *self)?;
        self.depth.leave();
        Ok(())
    }

    #[inline(always)]
    fn open(&mut self, tag: Tag, len: usize, is_wrapped: bool) -> Result<Compound<'_, 'a>> {
        self.depth.enter()?;
        let start = self.out.len();
        self.tag(tag);
        self.length(len);
        self.collections += usize::from(matches!(tag, Tag::Seq | Tag::Map));
        Ok(Compound { encoder: self, tag, is_wrapped, start, run: Run::Possible })
    }

    #[inline(always)]
    fn begin_run(&mut self, number: Tag, count: usize) {
        self.tagged(Tag::Run, &[number as u8]);
        self.out.extend(&(count as u64).to_ne_bytes());
    }

    /// Whether `bytes` are to be written, after the header that comes next.
    #[inline(always)]
    fn keeps(&mut self, bytes: &[u8]) -> bool {
        let omits = self.form.omits_bulk && bytes.len() >= BULK;
        if omits {
            self.tag(Tag::Omitted);
        }
        !omits
    }
}

macro_rules! scalars {
    ($($method:ident($value:ident: $type:ty) => $tag:ident $bytes:expr;)*) => {$(
        #[inline(always)]
        fn $method(self, $value: $type) -> Result<()> {
            self.tagged(Tag::$tag, &$bytes.to_ne_bytes());
            Ok(())
        }
    )*};
}

impl<'e, 'a> ser::Serializer for &'e mut Encoder<'a> {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Compound<'e, 'a>;
    type SerializeTuple = Compound<'e, 'a>;
    type SerializeTupleStruct = Compound<'e, 'a>;
    type SerializeTupleVariant = Compound<'e, 'a>;
    type SerializeMap = Compound<'e, 'a>;
    type SerializeStruct = Compound<'e, 'a>;
    type SerializeStructVariant = Compound<'e, 'a>;

    scalars! {
        serialize_bool(value: bool) => Bool u8::from(value);
        serialize_char(value: char) => Char u32::from(value);
        serialize_i8(value: i8) => I8 value;
        serialize_i16(value: i16) => I16 value;
        serialize_i32(value: i32) => I32 value;
        serialize_i64(value: i64) => I64 value;
        serialize_i128(value: i128) => I128 value;
        serialize_u8(value: u8) => U8 value;
        serialize_u16(value: u16) => U16 value;
        serialize_u32(value: u32) => U32 value;
        serialize_u64(value: u64) => U64 value;
        serialize_u128(value: u128) => U128 value;
        serialize_f32(value: f32) => F32 value;
        serialize_f64(value: f64) => F64 value;
    }

    #[inline]
    fn serialize_str(self, text: &str) -> Result<()> {
        self.tag(Tag::Str);
        self.length(text.len());
        self.out.extend(text.as_bytes());
        Ok(())
    }

    #[inline]
    fn serialize_bytes(self, bytes: &[u8]) -> Result<()> {
        let keeps = self.keeps(bytes);
        self.tag(Tag::Bytes);
        self.length(bytes.len());
        if keeps {
            self.out.extend(bytes);
        }
        Ok(())
    }

    #[inline]
    fn serialize_none(self) -> Result<()> {
        self.tag(Tag::None);
        Ok(())
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<()> {
        self.tag(Tag::Some);
        self.depth.enter()?;
        self.last(value)
    }

    #[inline]
    fn serialize_unit(self) -> Result<()> {
        self.tag(Tag::Unit);
        Ok(())
    }

    #[inline]
    fn serialize_unit_struct(self, name: &'static str) -> Result<()> {
        self.serialize_newtype_struct(name, &())
    }

    #[inline]
    fn serialize_unit_variant(self, _: &str, _: u32, variant: &'static str) -> Result<()> {
        self.tag(Tag::UnitVariant);
        self.name(variant);
        Ok(())
    }

    #[inline]
    fn serialize_newtype_struct<T>(self, name: &'static str, value: &T) -> Result<()>
    where
        T: Serialize + ?Sized,
    {
        self.wrap(Tag::Named, name)?;
        self.last(value)
    }

    #[inline]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Result<()> {
        self.wrap(Tag::Variant, variant)?;
        self.last(value).map_err(|error| error.in_field(variant.as_bytes()))
    }

    #[inline]
    fn serialize_seq(self, len: Option<usize>) -> Result<Compound<'e, 'a>> {
        self.open(Tag::Seq, len.unwrap_or(0), false)
    }

    #[inline]
    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, elements: I) -> Result<()> {
        if let Some((number, bytes)) = numbers::as_slice(&elements) {
            self.depth.enter()?;
            let keeps = self.keeps(bytes);
            self.begin_run(number, bytes.len() / number.width().unwrap_or(1));
            if keeps {
                self.out.extend(bytes);
            }
            self.tag(Tag::End);
            self.depth.leave();
            return Ok(());
        }
        let mut elements = elements.into_iter();
        let mut sequence = self.open(Tag::Seq, elements.size_hint().0, false)?;
        elements.try_for_each(|element| sequence.element(&element))?;
        sequence.close()
    }

    #[inline]
    fn serialize_tuple(self, len: usize) -> Result<Compound<'e, 'a>> {
        self.open(Tag::Tuple, len, false)
    }

    #[inline]
    fn serialize_tuple_struct(self, name: &'static str, len: usize) -> Result<Compound<'e, 'a>> {
        self.wrap(Tag::Named, name)?;
        self.open(Tag::Tuple, len, true)
    }

    #[inline]
    fn serialize_tuple_variant(
        self,
        _: &str,
        _: u32,
        variant: &'static str,
        len: usize,
    ) -> Result<Compound<'e, 'a>> {
        self.wrap(Tag::Variant, variant)?;
        self.open(Tag::Tuple, len, true)
    }

    #[inline]
    fn serialize_map(self, len: Option<usize>) -> Result<Compound<'e, 'a>> {
        self.open(Tag::Map, len.unwrap_or(0), false)
    }

    #[inline(always)]
    fn serialize_struct(self, name: &'static str, len: usize) -> Result<Compound<'e, 'a>> {
        let is_wrapped = name == INCLUSIVE_RANGE;
        if is_wrapped {
            self.wrap(Tag::Named, name)?;
        }
        self.open(Tag::Struct, len, is_wrapped)
    }

    #[inline]
    fn serialize_struct_variant(
        self,
        _: &str,
        _: u32,
        variant: &'static str,
        len: usize,
    ) -> Result<Compound<'e, 'a>> {
        self.wrap(Tag::Variant, variant)?;
        self.open(Tag::Struct, len, true)
    }

    fn is_human_readable(&self) -> bool {
        self.was_asked_for_form.set(true);
        self.form.is_readable
    }
}

/// Whether a sequence starts with numbers of one type.
#[derive(Clone, Copy, PartialEq)]
enum Run {
    Possible,
    Of(Tag),
    Over,
}

/// A value whose parts are being written.
pub(crate) struct Compound<'e, 'a> {
    encoder: &'e mut Encoder<'a>,
    tag: Tag,
    is_wrapped: bool,
    start: usize,
    run: Run,
}

impl Compound<'_, '_> {
    #[inline(always)]
    fn element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        if let Some((number, bytes)) = numbers::as_number(value) {
            if self.run == Run::Possible {
                self.encoder.out.truncate(self.start);
                self.encoder.begin_run(number, 0);
                self.run = Run::Of(number);
            }
            if self.run == Run::Of(number) {
                self.encoder.out.extend(bytes);
                return Ok(());
            }
        }
        self.end_run();
        self.part(value)
    }

    #[inline(always)]
    fn end_run(&mut self) {
        if let Run::Of(number) = std::mem::replace(&mut self.run, Run::Over) {
            let (count, numbers) = self.encoder.out[self.start + 2..].split_at_mut(8);
            let counted = numbers.len() / number.width().unwrap_or(1);
            count.copy_from_slice(&(counted as u64).to_ne_bytes());
        }
    }

    #[inline(always)]
    fn part<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        value.serialize(&mut *self.encoder)
    }

    #[inline(always)]
    fn field<T: Serialize + ?Sized>(&mut self, name: &'static str, value: &T) -> Result<()> {
        self.encoder.name(name);
        self.part(value).map_err(|error| error.in_field(name.as_bytes()))
    }

    #[inline(always)]
    fn close(mut self) -> Result<()> {
        self.end_run();
        let Self { encoder, tag, is_wrapped, .. } = self;
        match tag {
            Tag::Struct => encoder.length(NO_MORE_FIELDS),
            _ => encoder.tag(Tag::End),
        }
        encoder.collections -= usize::from(matches!(tag, Tag::Seq | Tag::Map));
        encoder.depth.leave();
        if is_wrapped {
            encoder.depth.leave();
        }
        Ok(())
    }
}

macro_rules! compounds {
    ($($trait:ident { $($method:ident($($name:ident)?) => $writer:ident),* })*) => {$(
        impl ser::$trait for Compound<'_, '_> {
            type Ok = ();
            type Error = Error;

            $(#[inline(always)]
            fn $method<T>(&mut self, $($name: &'static str,)? value: &T) -> Result<()>
            where
                T: Serialize + ?Sized,
            {
                self.$writer($($name,)? value)
            })*

            #[inline(always)]
            fn end(self) -> Result<()> {
                self.close()
            }
        }
    )*};
}

compounds! {
    SerializeSeq { serialize_element() => element }
    SerializeTuple { serialize_element() => part }
    SerializeTupleStruct { serialize_field() => part }
    SerializeTupleVariant { serialize_field() => part }
    SerializeMap { serialize_key() => part, serialize_value() => part }
    SerializeStruct { serialize_field(name) => field }
    SerializeStructVariant { serialize_field(name) => field }
}
