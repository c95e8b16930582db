//! What the format cannot carry is an error at the sender.

use serde::ser::SerializeSeq;
use serde::{Deserialize, Serialize, Serializer};

use super::{Codec, Even, Message, assert_carried, assert_says, encode, messages};

/// Checks the value alone, and again where the type around it cannot be traced.
#[track_caller]
fn assert_refused<T: Message>(value: T, words: &str) {
    assert_says(encode(&value), words);
    assert_says(encode(&(Even(2), value)), "cannot encode `(");
}

#[test]
fn types_that_need_a_self_describing_format() {
    messages! {
        #[serde(untagged)]
        enum Untagged { Number(u32), Text(String) }
        #[serde(tag = "type")]
        enum Internal { Point { x: u8 } }
        #[serde(tag = "type", content = "content")]
        enum Adjacent { Number(u32) }
        struct Point { x: u8 }
        struct Flat { id: u8, #[serde(flatten)] point: Point }
        enum Buried<T> { Nothing, Many { items: Vec<Option<T>> } }
    }
    fn check<T: Message>(value: T, words: &str) {
        assert_says(Codec::<T>::new(), words);
        assert_says(Codec::<T>::new(), std::any::type_name::<T>());
        assert_says(Codec::<Buried<T>>::new(), words);
        assert_says(encode(&(Even(2), value)), "flatten");
    }
    check(Untagged::Number(1), "untagged");
    check(Internal::Point { x: 1 }, "internally tagged");
    check(Adjacent::Number(1), "adjacently tagged");
    check(Flat { id: 1, point: Point { x: 2 } }, "flatten");
}

#[test]
fn a_conditional_skip_only_when_it_skips() {
    messages! {
        struct Named { #[serde(skip_serializing_if = "Option::is_none")] note: Option<u8>, id: u8 }
        struct Unnamed(u8, #[serde(skip_serializing_if = "Option::is_none")] Option<u8>);
    }
    assert_carried(Named { note: Some(1), id: 0 });
    assert_carried(Unnamed(0, Some(1)));
    assert_refused(vec![Named { note: None, id: 0 }], "field `note` of `Named` is skipped");
    assert_refused(Unnamed(0, None), "writes 1 of the 2 fields");
}

#[test]
fn fields_skipped_in_one_direction() {
    messages! {
        struct Unwritten { #[serde(skip_serializing)] a: u8, b: u8 }
        struct UnwrittenLast { a: u8, #[serde(skip_serializing)] b: u8 }
        struct Unread { a: u8, #[serde(skip_deserializing)] b: u8 }
        struct Crossed { #[serde(skip_serializing)] a: u8, #[serde(skip_deserializing)] b: u8 }
        enum Variant { Only(u8, #[serde(skip_deserializing)] u8) }
        struct Both { a: u8, #[serde(skip)] cache: u8 }
    }
    assert_refused(Unwritten { a: 1, b: 2 }, "field `a` of `Unwritten` is skipped");
    assert_refused(UnwrittenLast { a: 1, b: 2 }, "writes 1 of the 2 fields");
    assert_refused(Unread { a: 1, b: 2 }, "field `b` of `Unread` is written but never read");
    assert_refused(Crossed { a: 1, b: 2 }, "field `b` of `Crossed` is written but never read");
    assert_refused(Variant::Only(1, 2), "field `1` of `Only`");
    assert_carried(Both { a: 1, cache: 0 });
}

#[test]
fn variants_shifted_by_a_skipped_one() {
    messages! {
        enum Plain { A, #[serde(skip)] B, C, D }
        enum Unread { #[serde(skip_deserializing)] A, B }
        enum Aliased { #[serde(alias = "Old")] A, #[serde(skip)] B, C, D }
        enum CatchAll { #[serde(alias = "Old")] A, #[serde(skip)] B, C, #[serde(other)] D }
    }
    assert_carried(Plain::A);
    assert_refused(Plain::B, "cannot be serialized");
    assert_refused(Plain::C, "`Plain::C` would be decoded as another variant");
    assert_refused(Plain::D, "`Plain::D`");
    assert_refused(Unread::A, "`Unread::A`");
    assert_refused(Aliased::B, "cannot be serialized");
    assert_refused(CatchAll::B, "cannot be serialized");
    assert_refused(Aliased::C, "a different value");
    assert_refused(CatchAll::C, "a different value");
}

#[test]
fn harmless_asymmetries_are_carried() {
    fn as_bytes<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(bytes)
    }
    messages! {
        struct Fields { #[serde(alias = "a", alias = "z")] first: u8, second: f32 }
        enum Variants { #[serde(alias = "A", alias = "Z")] First, Second(u8) }
        enum CatchAll { Known(u8), #[serde(other)] Other }
        struct Blob(#[serde(serialize_with = "as_bytes")] Vec<u8>);
    }
    assert_carried(Fields { first: 1, second: 2.0 });
    assert_carried([Variants::First, Variants::Second(2)]);
    assert_carried([CatchAll::Known(1), CatchAll::Other]);
    assert_carried(Blob(vec![1, 2, 3]));
}

#[test]
fn sequences_of_unknown_or_misstated_length() {
    #[derive(Debug, PartialEq, Deserialize)]
    #[serde(from = "Vec<u8>")]
    struct Announced(Option<usize>);

    impl From<Vec<u8>> for Announced {
        fn from(elements: Vec<u8>) -> Self {
            Self(Some(elements.len()))
        }
    }

    impl Serialize for Announced {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.serialize_seq(self.0)?.end()
        }
    }
    assert_carried(Announced(Some(0)));
    assert_refused(Announced(Some(2)), "announces 2 elements and writes 0");
    assert_refused(Announced(None), "not known in advance");
}
