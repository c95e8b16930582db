//! Whether two messages hold the same value, and where they differ.
//!
//! The order of fields, entries and a sequence's elements does not count, since a hash table
//! gives them back in another.

use std::{
    collections::HashMap,
    fmt,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
};

use crate::{
    error::{Error, Result},
    format::{BULK, Depth, Reader, Tag},
};

/// `kept` is the receiver's encoding of what it made of `sent`.
pub(crate) fn same_value(sent: &[u8], kept: &[u8]) -> Result<()> {
    if sent == kept {
        return Ok(());
    }
    let [sent, kept] = [sent, kept].map(|bytes| {
        Node::read(&mut Reader::new(bytes.get(1..).unwrap_or_default()), &mut Depth::new())
    });
    sent?.compare(&kept?)
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// A value. The children of a map or a struct are its entries, each a `Tuple` of a key and a value.
struct Node<'a> {
    tag: Tag,
    /// A scalar's bytes, or a name.
    bytes: &'a [u8],
    /// The type and the count of [`BULK`] numbers.
    bulk: Option<(Tag, usize)>,
    children: Vec<Node<'a>>,
    digest: u64,
}

impl<'a> Node<'a> {
    fn new(tag: Tag, bytes: &'a [u8], bulk: Option<(Tag, usize)>, children: Vec<Self>) -> Self {
        let digests = children.iter().map(|child| child.digest);
        let of_children = match tag {
            Tag::Tuple => digests.fold(0, |all, digest| hash((all, digest))),
            _ => digests.fold(0, u64::wrapping_add),
        };
        Self { tag, bytes, bulk, children, digest: hash((tag, bytes, bulk, of_children)) }
    }

    fn leaf(tag: Tag, bytes: &'a [u8]) -> Self {
        Self::new(tag, bytes, None, Vec::new())
    }

    fn entry(key: Self, value: Self) -> Self {
        Self::new(Tag::Tuple, &[], None, vec![key, value])
    }

    fn read(reader: &mut Reader<'a>, depth: &mut Depth) -> Result<Self> {
        let is_omitted = reader.eat(Tag::Omitted);
        let (mut tag, mut bytes, mut bulk, mut children) = (reader.tag()?, &[][..], None, vec![]);
        let mut child = |reader: &mut Reader<'a>| {
            depth.enter()?;
            let child = Self::read(reader, depth);
            depth.leave();
            child
        };
        match tag {
            Tag::Unit | Tag::None => {}
            Tag::Bool => bytes = reader.bytes(1)?,
            Tag::Char => bytes = reader.bytes(4)?,
            Tag::Str => bytes = reader.counted()?,
            Tag::Bytes => {
                let len = reader.length()?;
                let data = reader.bytes(if is_omitted { 0 } else { len })?;
                if len < BULK { bytes = data } else { bulk = Some((Tag::U8, len)) }
            }
            Tag::UnitVariant => bytes = reader.name()?,
            Tag::Some => children.push(child(reader)?),
            Tag::Named | Tag::Variant => {
                bytes = reader.name()?;
                children.push(child(reader)?);
            }
            Tag::Struct => {
                reader.length()?;
                while let Some(name) = reader.field()? {
                    children.push(Self::entry(Self::leaf(Tag::Str, name), child(reader)?));
                }
            }
            Tag::Seq | Tag::Run | Tag::Tuple | Tag::Map => {
                if tag == Tag::Run {
                    tag = Tag::Seq;
                    (bulk, children) = Self::read_run(reader, is_omitted)?;
                } else {
                    reader.length()?;
                }
                while !reader.eat(Tag::End) {
                    let first = child(reader)?;
                    let is_key = tag == Tag::Map;
                    children.push(if is_key { Self::entry(first, child(reader)?) } else { first });
                }
            }
            number => bytes = reader.bytes(number.width().ok_or_else(Error::malformed)?)?,
        }
        Ok(Self::new(tag, bytes, bulk, children))
    }

    #[allow(clippy::type_complexity)]
    fn read_run(
        reader: &mut Reader<'a>,
        is_omitted: bool,
    ) -> Result<(Option<(Tag, usize)>, Vec<Self>)> {
        let (number, count, size) = reader.run()?;
        let numbers = reader.bytes(if is_omitted { 0 } else { size })?;
        if size >= BULK {
            return Ok((Some((number, count)), Vec::new()));
        }
        let numbers = numbers.chunks(number.width().unwrap_or(1));
        Ok((None, numbers.map(|bytes| Self::leaf(number, bytes)).collect()))
    }

    fn compare(&self, kept: &Self) -> Result<()> {
        if self.digest == kept.digest {
            return Ok(());
        }
        let is_keyed = |node: &Self| matches!(node.tag, Tag::Struct | Tag::Map);
        if is_keyed(self) && is_keyed(kept) {
            self.compare_entries(kept)?;
        } else if (self.tag, self.bytes, self.children.len())
            == (kept.tag, kept.bytes, kept.children.len())
        {
            for (index, (sent, kept)) in self.children.iter().zip(&kept.children).enumerate() {
                sent.compare(kept).map_err(|error| match self.tag {
                    Tag::Variant => error.in_field(self.bytes),
                    Tag::Seq | Tag::Tuple => error.in_element(index),
                    _ => error,
                })?;
            }
        }
        Err(Error::new(match [self, kept].map(Self::to_string) {
            [sent, kept] if sent == kept => format!("{sent} would arrive with another value"),
            [sent, kept] => format!("{sent} was sent, and the receiver has {kept}"),
        }))
    }

    fn compare_entries(&self, kept: &Self) -> Result<()> {
        let key_of = |entry: &Self| entry.children[0].digest;
        let mut unmatched: HashMap<_, _> =
            kept.children.iter().map(|it| (key_of(it), it)).collect();
        let inside = |error: Error, entry: &Self, index| match &entry.children[0] {
            key if key.tag == Tag::Str => error.in_field(key.bytes),
            _ => error.in_element(index),
        };
        for (index, entry) in self.children.iter().enumerate() {
            let compared = match unmatched.remove(&key_of(entry)) {
                Some(other) => entry.children[1].compare(&other.children[1]),
                None => Err(Error::new("the receiver has no such field or key")),
            };
            compared.map_err(|error| inside(error, entry, index))?;
        }
        match kept.children.iter().position(|entry| unmatched.contains_key(&key_of(entry))) {
            Some(index) => {
                let error = Error::new("the receiver has a field or key that was not sent");
                Err(inside(error, &kept.children[index], index))
            }
            None => Ok(()),
        }
    }
}

impl fmt::Display for Node<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, name) = (self.tag.name(), String::from_utf8_lossy(self.bytes));
        match (self.tag, self.bulk) {
            (_, Some((number, count))) => {
                write!(formatter, "{count} elements of {}", number.name())
            }
            (Tag::Named, _) => write!(formatter, "`{name}`"),
            (Tag::UnitVariant | Tag::Variant, _) => write!(formatter, "{kind} `{name}`"),
            (Tag::Seq | Tag::Tuple, _) => write!(formatter, "{kind} of {}", self.children.len()),
            _ => formatter.write_str(kind),
        }
    }
}
