//! The format, and reading its smallest parts.
//!
//! A message is one byte that says whether it is in the readable form, and then a value. A value is
//! a [`Tag`] and what that says follows. Numbers are in the host's byte order, as slices are.
//! Lengths are LEB128.
//!
//! A *name* is a length whose two low bits say more: the text follows ([`INLINE`]), it follows and
//! enters the message's table ([`DEFINED`]), or it is that entry of the table ([`KNOWN`]).

use crate::error::{Error, Result};

/// How deeply a value may nest. Each struct, tuple, sequence, map, `Some`, newtype and variant with
/// data is one level.
pub const MAX_DEPTH: usize = 1024;

/// How much stack one value may use: half of what a Rust thread has by default.
const MAX_STACK_BYTES: usize = 1 << 20;

pub(crate) const NO_MORE_FIELDS: usize = 0;
pub(crate) const INLINE: usize = 1;
pub(crate) const DEFINED: usize = 2;
pub(crate) const KNOWN: usize = 3;
pub(crate) const MOST_NAMES: usize = 256;
/// Bounds what a reference of one byte can expand to.
pub(crate) const LONGEST_KNOWN_NAME: usize = 128;

/// From this many bytes on, a run of numbers is compared by its type and length alone.
pub(crate) const BULK: usize = 4096;

/// A struct's name does not count, but this one has the fields of `Range` and another meaning.
pub(crate) const INCLUSIVE_RANGE: &str = "RangeInclusive";

macro_rules! tags {
    ($($(#[$doc:meta])* $tag:ident $name:literal,)*) => {
        /// What kind of value follows.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u8)]
        pub(crate) enum Tag { $($(#[$doc])* $tag,)* }

        impl Tag {
            const ALL: &[Self] = &[$(Self::$tag,)*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$tag => $name,)* }
            }
        }
    };
}

tags! {
    I8 "i8", I16 "i16", I32 "i32", I64 "i64", I128 "i128",
    U8 "u8", U16 "u16", U32 "u32", U64 "u64", U128 "u128",
    F32 "f32", F64 "f64",
    /// These two occur only in a run. Alone, each is a newtype.
    F16 "f16", Bf16 "bf16",
    Bool "bool",
    Char "char",
    /// A length, and the text.
    Str "a string",
    /// A length, and the bytes.
    Bytes "bytes",
    Unit "()",
    None "None",
    Some "Some",
    /// A name and a value: a newtype, a tuple struct or a unit struct.
    Named "a newtype",
    /// A name.
    UnitVariant "the variant",
    /// A name and a value.
    Variant "the variant",
    /// The expected number of elements, the elements, and `End`.
    Seq "a sequence",
    /// A sequence that starts with a run: a number's tag, a `u64` count, and the bare numbers.
    Run "a sequence",
    /// As `Seq`.
    Tuple "a tuple",
    /// As `Seq`, with a key before each value.
    Map "a map",
    /// The number of fields, each one's name and value, and [`NO_MORE_FIELDS`].
    Struct "a struct",
    End "nothing",
    /// Stands for the tag of [`BULK`] data whose bytes are left out. It is never sent.
    Omitted "nothing",
}

impl Tag {
    /// The size of a number, and `None` for anything else.
    #[inline]
    pub fn width(self) -> Option<usize> {
        Some(match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
            Self::I128 | Self::U128 => 16,
            _ => return None,
        })
    }
}

/// Bounds the recursion over one value.
pub(crate) struct Depth {
    levels: usize,
    stack: usize,
}

#[inline(always)]
fn stack_address() -> usize {
    let marker = 0u8;
    (&raw const marker).addr()
}

impl Depth {
    #[inline]
    pub fn new() -> Self {
        Self { levels: 0, stack: stack_address() }
    }

    #[inline]
    pub fn enter(&mut self) -> Result<()> {
        self.levels += 1;
        match self.levels > MAX_DEPTH || self.stack.abs_diff(stack_address()) > MAX_STACK_BYTES {
            true => Err(too_deep()),
            false => Ok(()),
        }
    }

    #[inline]
    pub fn leave(&mut self) {
        self.levels -= 1;
    }
}

#[cold]
fn too_deep() -> Error {
    Error::new(format_args!(
        "it nests more than {MAX_DEPTH} levels, or 1 MiB of stack, deep. \
         Keep its parts in a flat `Vec` instead"
    ))
}

/// The unread part of a message.
pub(crate) struct Reader<'a> {
    rest: &'a [u8],
    names: Vec<&'a [u8]>,
}

impl<'a> Reader<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, names: Vec::new() }
    }

    #[inline]
    pub fn remaining(&self) -> usize {
        self.rest.len()
    }

    #[inline]
    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).ok_or_else(Error::malformed)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or_else(Error::malformed)?;
        self.rest = rest;
        Ok(*bytes)
    }

    #[inline]
    pub fn tag(&mut self) -> Result<Tag> {
        let [byte] = self.array()?;
        Tag::ALL.get(usize::from(byte)).copied().ok_or_else(Error::malformed)
    }

    /// Reads `tag` if it is next.
    #[inline]
    pub fn eat(&mut self, tag: Tag) -> bool {
        match self.rest {
            [first, rest @ ..] if *first == tag as u8 => {
                self.rest = rest;
                true
            }
            _ => false,
        }
    }

    #[inline]
    pub fn length(&mut self) -> Result<usize> {
        match self.array()? {
            [short @ ..0x80] => Ok(short.into()),
            [first] => self.long_length(first),
        }
    }

    fn long_length(&mut self, first: u8) -> Result<usize> {
        let mut length = usize::from(first & 0x7f);
        for shift in (7..usize::BITS).step_by(7) {
            let [byte] = self.array()?;
            length |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(length);
            }
        }
        Err(Error::malformed())
    }

    /// A length, and that many bytes.
    #[inline]
    pub fn counted(&mut self) -> Result<&'a [u8]> {
        let len = self.length()?;
        self.bytes(len)
    }

    /// The next field's name, or `None` at the end of a struct.
    #[inline(always)]
    pub fn field(&mut self) -> Result<Option<&'a [u8]>> {
        let length = self.length()?;
        match (length & 3, length >> 2) {
            (NO_MORE_FIELDS, 0) => Ok(None),
            (INLINE, len) => self.bytes(len).map(Some),
            (KNOWN, index) => self.names.get(index).copied().map(Some).ok_or_else(Error::malformed),
            (DEFINED, len @ ..=LONGEST_KNOWN_NAME) if self.names.len() < MOST_NAMES => {
                let name = self.bytes(len)?;
                self.names.push(name);
                Ok(Some(name))
            }
            _ => Err(Error::malformed()),
        }
    }

    #[inline]
    pub fn name(&mut self) -> Result<&'a [u8]> {
        self.field()?.ok_or_else(Error::malformed)
    }

    /// The numbers, if what follows [`Tag::Run`] is a run of that type and nothing else.
    #[inline]
    pub fn whole_run(&mut self, number: Tag) -> Option<&'a [u8]> {
        let (count, rest) = self.rest.strip_prefix(&[number as u8])?.split_first_chunk()?;
        let size = number.width()?.checked_mul(u64::from_ne_bytes(*count) as usize)?;
        let (numbers, rest) = rest.split_at_checked(size)?;
        self.rest = rest.strip_prefix(&[Tag::End as u8])?;
        Some(numbers)
    }

    /// The next value, if it is a short string. It stays unread.
    #[inline]
    pub fn short_string(&self) -> Option<&'a [u8]> {
        match self.rest {
            [tag, len @ ..0x80, rest @ ..] if *tag == Tag::Str as u8 => rest.get(..(*len).into()),
            _ => None,
        }
    }

    /// What follows [`Tag::Run`], up to its numbers: their type, how many, and their size in all.
    #[inline]
    pub fn run(&mut self) -> Result<(Tag, usize, usize)> {
        let (number, count) = (self.tag()?, u64::from_ne_bytes(self.array()?) as usize);
        let size = number.width().and_then(|width| width.checked_mul(count));
        Ok((number, count, size.ok_or_else(Error::malformed)?))
    }
}
