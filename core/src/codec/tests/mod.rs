mod decoding;
mod refusals;
mod signatures;

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::*;

/// Declares types that derive everything the tests need.
macro_rules! messages {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        $item
    )*};
}
use messages;

trait Message: Serialize + DeserializeOwned + PartialEq + Debug + 'static {}
impl<T: Serialize + DeserializeOwned + PartialEq + Debug + 'static> Message for T {}

fn codec<T: Message>() -> Codec<T> {
    Codec::new().unwrap()
}

fn encode<T: Message>(value: &T) -> Result<Encoded, CodecError> {
    let mut out = Encoded::new();
    codec().encode(value, &mut out).map(|()| out)
}

#[track_caller]
fn assert_carried<T: Message>(value: T) {
    assert_eq!(codec::<T>().decode(&encode(&value).unwrap()).unwrap(), value);
}

#[track_caller]
fn assert_says<T>(result: Result<T, CodecError>, words: &str) {
    let text = result.err().expect("an error").to_string();
    assert!(text.contains(words), "{text}");
}

/// Rejects what tracing offers it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "u8")]
struct Even(u8);

impl TryFrom<u8> for Even {
    type Error = &'static str;

    fn try_from(number: u8) -> Result<Self, Self::Error> {
        if number.is_multiple_of(2) { Ok(Self(number)) } else { Err("odd") }
    }
}

messages! {
    enum Tree {
        Pair(Box<Tree>, Box<Tree>),
        Named { children: BTreeMap<String, Tree> },
        List(Vec<Tree>),
        Maybe(Option<Box<Tree>>),
        Scalars(bool, char, i128),
        Text(String),
        Leaf,
    }
}

#[test]
fn bytes_are_fixed_width_and_little_endian() {
    let value = (0x0102u16, Some(-2i32), "hi".to_owned(), Tree::Leaf);
    let expected = [2, 1, 1, 254, 255, 255, 255, 2, 0, 0, 0, 0, 0, 0, 0, b'h', b'i', 6, 0, 0, 0];
    let encoded = encode(&value).unwrap();
    assert_eq!(encoded[..], expected);
    assert!(!encoded.spilled());
    assert_eq!(to_bytes(&value), expected);
    assert_eq!(from_bytes::<(u16, Option<i32>, String, Tree)>(&expected).unwrap(), value);
}

#[test]
fn encode_appends_and_a_refusal_leaves_nothing() {
    let mut out = Encoded::from_slice(&[9]);
    codec().encode(&Even(4), &mut out).unwrap();
    assert_says(codec().encode(&Even(5), &mut out), "odd");
    assert_eq!(out[..], [9, 4]);
}

#[test]
fn standard_types_are_traced_and_carried() {
    let address: SocketAddr = "[::1]:80".parse().unwrap();
    let value = (
        (address, Duration::from_millis(1500), NonZeroU32::MAX, 3..7usize, [0u8; 0]),
        (Ok::<u8, String>(1), Err::<f32, ()>(()), vec![0.5f32; 1000]),
        (0..50).map(|key| (key, key.to_string())).collect::<HashMap<u32, _>>(),
    );
    fn is_proven<T: Message>(value: &T) -> bool {
        codec::<T>()
            .traced
            .schema
            .as_ref()
            .is_some_and(|schema| audit::audit(value, Some(schema)).is_ok())
    }
    assert!(is_proven(&value));
    assert_carried(value);
}

#[test]
fn an_untraceable_type_is_carried_with_its_hash_maps() {
    assert_carried((0..100).map(|key| (key, Even(key * 2))).collect::<HashMap<u8, _>>());
}

#[test]
fn a_codec_is_shared_whatever_its_type() {
    fn shareable<T: Send + Sync + Clone>() {}
    shareable::<Codec<*mut std::sync::MutexGuard<'static, u8>>>();
    assert!(Arc::ptr_eq(&codec::<Tree>().traced, &codec::<Tree>().traced));
}
