//! How texts and signals travel, so that a launcher and an agent on different systems understand each other.

/// `OsString`s, alone or in lists, as bytes.
pub mod text {
    use std::ffi::OsString;

    use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};

    pub trait Text {
        type Bytes: Serialize + DeserializeOwned;

        fn to_bytes(&self) -> Self::Bytes;
        fn of(bytes: Self::Bytes) -> Self;
    }

    impl Text for OsString {
        type Bytes = Vec<u8>;

        fn to_bytes(&self) -> Vec<u8> {
            self.as_encoded_bytes().into()
        }

        fn of(bytes: Vec<u8>) -> Self {
            crate::os::text_of(&bytes)
        }
    }

    impl<T: Text> Text for Vec<T> {
        type Bytes = Vec<T::Bytes>;

        fn to_bytes(&self) -> Self::Bytes {
            self.iter().map(T::to_bytes).collect()
        }

        fn of(bytes: Self::Bytes) -> Self {
            bytes.into_iter().map(T::of).collect()
        }
    }

    impl<T: Text> Text for Option<T> {
        type Bytes = Option<T::Bytes>;

        fn to_bytes(&self) -> Self::Bytes {
            self.as_ref().map(T::to_bytes)
        }

        fn of(bytes: Self::Bytes) -> Self {
            bytes.map(T::of)
        }
    }

    impl<T: Text> Text for (T, T) {
        type Bytes = (T::Bytes, T::Bytes);

        fn to_bytes(&self) -> Self::Bytes {
            (self.0.to_bytes(), self.1.to_bytes())
        }

        fn of((name, value): Self::Bytes) -> Self {
            (T::of(name), T::of(value))
        }
    }

    pub fn serialize<S: Serializer>(text: &impl Text, to: S) -> Result<S::Ok, S::Error> {
        text.to_bytes().serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>, T: Text>(from: D) -> Result<T, D::Error> {
        T::Bytes::deserialize(from).map(T::of)
    }
}

/// A signal by its name if it has one, since macOS numbers some differently.
pub mod signal {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use crate::os::signals::names;

    pub fn serialize<S: Serializer>(&signal: &i32, to: S) -> Result<S::Ok, S::Error> {
        names().find(|(number, _)| *number == signal).unwrap_or((signal, "")).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<i32, D::Error> {
        let (signal, name) = <(i32, String)>::deserialize(from)?;
        Ok(names().find(|(_, known)| *known == name).map_or(signal, |(number, _)| number))
    }
}
