//! Audits the members of a container, one by one.

use serde::ser::{
    Serialize, SerializeMap, SerializeSeq, SerializeStruct, SerializeStructVariant, SerializeTuple,
    SerializeTupleStruct, SerializeTupleVariant,
};

use super::Objection;
use super::auditor::Auditor;

/// The fields of a struct or tuple, whose number the bytes do not tell.
pub(super) struct Fields<'a> {
    auditor: Auditor<'a>,
    container: &'static str,
    written: usize,
}

impl<'a> Fields<'a> {
    #[inline]
    pub(super) fn new(auditor: Auditor<'a>, container: &'static str) -> Self {
        Self { auditor, container, written: 0 }
    }

    /// Inlined, the comparison is with a constant name and needs no call.
    #[inline(always)]
    fn next(&mut self, name: Option<&'static str>) -> Result<Auditor<'a>, Objection> {
        let index = self.written;
        self.written += 1;
        if let Some(node) = self.auditor.node {
            if index >= node.children.len() {
                return Err(unread_field(self.container, name, index));
            }
            if let Some(name) = name.filter(|&name| name != node.names[index]) {
                if !node.names.contains(&name) {
                    return Err(unread_field(self.container, Some(name), index));
                }
                // Otherwise aliases have put the name further on, and the count will tell.
                if node.names_line_up {
                    return Err(skipped_field(self.container, node.names[index]));
                }
            }
        }
        Ok(self.auditor.child(index))
    }

    #[inline]
    fn finish(self) -> Result<(), Objection> {
        match self.auditor.node {
            Some(node) if node.children.len() != self.written => {
                Err(unwritten_fields(self.container, self.written, node.children.len()))
            }
            _ => Ok(()),
        }
    }
}

#[cold]
fn unread_field(container: &str, name: Option<&str>, index: usize) -> Objection {
    let field = name.map_or_else(|| index.to_string(), str::to_owned);
    Objection::Refused(format!(
        "field `{field}` of `{container}` is written but never read; remove its \
         `skip_deserializing` or one-sided `rename`, or use `#[serde(skip)]`"
    ))
}

#[cold]
fn unwritten_fields(container: &str, written: usize, read: usize) -> Objection {
    Objection::Refused(format!(
        "`{container}` writes {written} of the {read} fields that it reads; remove \
         `skip_serializing` and `skip_serializing_if`, or use `#[serde(skip)]`"
    ))
}

#[cold]
fn skipped_field(container: &str, name: &str) -> Objection {
    Objection::Refused(format!(
        "field `{name}` of `{container}` is skipped, and the receiver could not tell; remove its \
         `skip_serializing_if` or `skip_serializing`, or use `#[serde(skip)]`"
    ))
}

macro_rules! unnamed_fields {
    ($($trait:ident::$method:ident),*) => {$(
        impl $trait for Fields<'_> {
            type Ok = ();
            type Error = Objection;

            #[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Objection> {
                value.serialize(self.next(None)?)
            }

            #[inline]
            fn end(self) -> Result<(), Objection> {
                self.finish()
            }
        }
    )*};
}
unnamed_fields!(
    SerializeTuple::serialize_element,
    SerializeTupleStruct::serialize_field,
    SerializeTupleVariant::serialize_field
);

macro_rules! named_fields {
    ($($trait:ident),*) => {$(
        impl $trait for Fields<'_> {
            type Ok = ();
            type Error = Objection;

            #[inline]
            fn serialize_field<T: Serialize + ?Sized>(
                &mut self,
                name: &'static str,
                value: &T,
            ) -> Result<(), Objection> {
                value.serialize(self.next(Some(name))?)
            }

            fn skip_field(&mut self, name: &'static str) -> Result<(), Objection> {
                Err(skipped_field(self.container, name))
            }

            #[inline]
            fn end(self) -> Result<(), Objection> {
                self.finish()
            }
        }
    )*};
}
named_fields!(SerializeStruct, SerializeStructVariant);

/// The elements of a sequence or the entries of a map, whose number is written before them.
pub(super) struct Elements<'a> {
    key: Auditor<'a>,
    value: Auditor<'a>,
    announced: usize,
    written: usize,
}

impl<'a> Elements<'a> {
    #[inline]
    pub(super) fn new(key: Auditor<'a>, value: Auditor<'a>, announced: usize) -> Self {
        Self { key, value, announced, written: 0 }
    }
}

#[cold]
fn wrong_length(announced: usize, written: usize) -> Objection {
    Objection::Refused(format!(
        "its `Serialize` announces {announced} elements and writes {written}; correct the length"
    ))
}

impl SerializeSeq for Elements<'_> {
    type Ok = ();
    type Error = Objection;

    #[inline]
    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Objection> {
        self.written += 1;
        value.serialize(self.value)
    }

    #[inline]
    fn end(self) -> Result<(), Objection> {
        if self.written == self.announced {
            Ok(())
        } else {
            Err(wrong_length(self.announced, self.written))
        }
    }
}

impl SerializeMap for Elements<'_> {
    type Ok = ();
    type Error = Objection;

    #[inline]
    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Objection> {
        key.serialize(self.key)
    }

    #[inline]
    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Objection> {
        self.serialize_element(value)
    }

    #[inline]
    fn end(self) -> Result<(), Objection> {
        SerializeSeq::end(self)
    }
}
