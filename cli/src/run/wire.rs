//! How texts and signals travel, so that a launcher and an agent on different systems understand each other.

use std::ffi::{OsStr, OsString};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// An `OsString` that travels as its bytes.
#[derive(Clone, Default)]
pub struct Text(pub OsString);

impl<T: Into<OsString>> From<T> for Text {
    fn from(text: T) -> Self {
        Self(text.into())
    }
}

impl AsRef<OsStr> for Text {
    fn as_ref(&self) -> &OsStr {
        &self.0
    }
}

impl Serialize for Text {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.0.as_encoded_bytes().serialize(to)
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Vec::<u8>::deserialize(from).map(|bytes| Self(crate::os::text_of(&bytes)))
    }
}

/// A signal by its name if it has one, since macOS numbers some differently.
pub mod signal {
    use super::*;
    use crate::os::signals::names;

    pub fn serialize<S: Serializer>(&signal: &i32, to: S) -> Result<S::Ok, S::Error> {
        names().find(|(number, _)| *number == signal).unwrap_or((signal, "")).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<i32, D::Error> {
        let (signal, name) = <(i32, String)>::deserialize(from)?;
        Ok(names().find(|(_, known)| *known == name).map_or(signal, |(number, _)| number))
    }
}
