//! Types that arrive as they were sent.

use std::{
    collections::{BTreeMap, BTreeSet, BinaryHeap, HashMap, HashSet, VecDeque},
    ffi::{CString, OsString},
    fmt::Debug,
    marker::PhantomData,
    net::{IpAddr, SocketAddr},
    num::{NonZeroU32, Wrapping},
    ops::Bound,
    path::PathBuf,
    time::{Duration, UNIX_EPOCH},
};

use chrono::{DateTime, NaiveDate, Utc};
use half::{bf16, f16};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{json, value::RawValue};

use crate::{Serde, carry, encoded};

#[track_caller]
fn arrives<T: Serde + PartialEq + Debug>(value: T) {
    assert_eq!(carry::<T>(&value).unwrap_or_else(|error| panic!("{value:?}: {error}")), value);
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Flattened<T> {
    step: u64,
    #[serde(flatten)]
    rest: Inner<T>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Inner<T> {
    value: T,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged<T> {
    Other { other: u8 },
    Held { value: T },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Internal<T> {
    Nothing,
    Held { value: T },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", content = "data")]
enum Adjacent<T> {
    Nothing,
    One(T),
    Two(u8, T),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum External<T> {
    Nothing,
    One(T),
    Two(u8, T),
    Held { value: T },
}

/// Whether CBOR or JSON, the references, give `value` back.
fn survives<T: Serde + PartialEq>(value: &T) -> bool {
    let mut cbor = Vec::new();
    let by_cbor = ciborium::into_writer(value, &mut cbor).ok();
    let by_cbor = by_cbor.and_then(|()| ciborium::from_reader(&cbor[..]).ok());
    let by_json = serde_json::to_vec(value).and_then(|json| serde_json::from_slice(&json)).ok();
    [by_cbor, by_json].iter().flatten().any(|back: &T| back == value)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Everywhere<T>(Flattened<T>, Vec<Untagged<T>>, [Internal<T>; 2], [Adjacent<T>; 3]);

/// `value` arrives, and so does it under serde's attributes, unless the references fail there too.
#[track_caller]
fn arrives_everywhere<T: Serde + PartialEq + Debug + Clone>(value: T) {
    let it = || value.clone();
    arrives(it());
    let wrapped = Everywhere(
        Flattened { step: 1, rest: Inner { value: it() } },
        vec![Untagged::Held { value: it() }, Untagged::Other { other: 1 }],
        [Internal::Nothing, Internal::Held { value: it() }],
        [Adjacent::Nothing, Adjacent::One(it()), Adjacent::Two(1, it())],
    );
    if survives(&wrapped) || carry::<Everywhere<T>>(&wrapped).is_ok() {
        arrives(wrapped);
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Marker;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Meters(f32);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Pair(i8, String);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Empty {}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Everything {
    numbers: (u8, i16, u32, i64, f32, f64, bool, char),
    text: String,
    structs: (Marker, Meters, Pair, Empty),
    options: Vec<Option<u16>>,
    variants: Vec<External<i32>>,
    halves: (Vec<f16>, [bf16; 2]),
    table: BTreeMap<String, Vec<f64>>,
    time: DateTime<Utc>,
    address: SocketAddr,
    tagged: Internal<Vec<u8>>,
}

pub fn everything() -> Everything {
    Everything {
        numbers: (1, -2, 3, i64::MIN, 0.1, -0.25, true, 'é'),
        text: "line\n\0😀".into(),
        structs: (Marker, Meters(1.5), Pair(-1, "pair".into()), Empty {}),
        options: vec![None, Some(0)],
        variants: vec![
            External::Nothing,
            External::One(1),
            External::Two(2, 3),
            External::Held { value: 4 },
        ],
        halves: (vec![f16::ONE, f16::MIN], [bf16::ONE, bf16::MAX]),
        table: [("a".into(), vec![]), ("b".into(), vec![1.0, 2.0])].into(),
        time: DateTime::from_timestamp(1_700_000_000, 5).unwrap(),
        address: "[::1]:80".parse().unwrap(),
        tagged: Internal::Held { value: vec![1, 2] },
    }
}

#[test]
fn what_survives_cbor_or_json_arrives_equal_under_every_attribute() {
    arrives_everywhere(everything());
    arrives_everywhere((vec![0.5f32; 5000], vec![7u8; 5000], bytes::Bytes::from(vec![7; 5000])));
    arrives_everywhere(json!({ "a": [1, -2, 0.5, null, "x", { "b": [] }], "c": u64::MAX }));
    arrives_everywhere((
        HashSet::<u32>::from_iter(0..2000),
        HashSet::from(["a".to_owned(), "b".into()]),
    ));
    arrives_everywhere(HashMap::<u32, i8>::from_iter((0..100).map(|key| (key, -1))));
    arrives_everywhere((Some(Some(1u8)), Some(None::<u8>), Some(()), None::<()>, Some(Marker)));
    arrives_everywhere((
        Duration::MAX,
        UNIX_EPOCH,
        1..4,
        1..=4,
        Bound::Included(1),
        Ok::<u8, i8>(1),
    ));
    arrives_everywhere((
        "127.0.0.1".parse::<IpAddr>().unwrap(),
        NaiveDate::MAX,
        PathBuf::from("/a"),
    ));
    arrives_everywhere((CString::from(c"c"), OsString::from("os"), NonZeroU32::MAX, Wrapping(1u8)));
    arrives_everywhere((1u128, -1i128, PhantomData::<u8>, [0u8; 0], Box::<[u16]>::from([1, 2])));
}

#[test]
fn what_neither_reference_keeps_arrives_too() {
    arrives((u128::MAX, i128::MIN, vec![u128::MAX]));
    arrives(vec![None, Some(None), Some(Some(None)), Some(Some(Some(())))]);
    arrives(BTreeMap::from([((1u8, Some(vec![2i64])), ()), ((1, None), ())]));
    arrives(BTreeMap::from([(BTreeSet::from([1u8]), VecDeque::from([1.5f64]))]));
    let (narrow, wide) = (f32::from_bits(0xFFA0_1234), f64::from_bits(0x7FF4_0000_0000_0042));
    let (one, many, other): (f32, Vec<f32>, Option<f64>) =
        carry(&(narrow, vec![narrow, -0.0], Some(wide))).unwrap();
    assert_eq!([one, many[0], many[1]].map(f32::to_bits), [0xFFA0_1234, 0xFFA0_1234, 1 << 31]);
    assert_eq!(other.unwrap().to_bits(), wide.to_bits());
}

#[test]
fn types_that_cannot_be_compared_arrive() {
    let heap: BinaryHeap<u32> = carry(&BinaryHeap::from([1u32, 5, 3, 5])).unwrap();
    assert_eq!(heap.into_sorted_vec(), [1, 3, 5, 5]);
    let raw: Box<RawValue> = carry(&RawValue::from_string("[1,  2]".into()).unwrap()).unwrap();
    assert_eq!(raw.get(), "[1,  2]");
}

#[test]
fn fields_may_be_skipped_renamed_or_converted() {
    #[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
    #[serde(rename_all = "camelCase", deny_unknown_fields)]
    struct Sparse {
        #[serde(skip_serializing_if = "Option::is_none")]
        last_note: Option<String>,
        #[serde(default, skip_serializing_if = "Vec::is_empty", alias = "all")]
        values: Vec<f32>,
        #[serde(skip)]
        cache: u8,
        #[serde(serialize_with = "doubled", deserialize_with = "halved")]
        scaled: Vec<u32>,
        #[serde(flatten)]
        rest: Option<Inner<u8>>,
    }
    fn doubled<S: Serializer>(values: &[u32], out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(values.iter().map(|value| 2 * value))
    }
    fn halved<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<u32>, D::Error> {
        Ok(Vec::<u32>::deserialize(from)?.into_iter().map(|value| value / 2).collect())
    }
    arrives(Sparse::default());
    arrives(Sparse { values: vec![1.0], scaled: vec![1, 2], ..Sparse::default() });
    arrives(Sparse {
        last_note: Some("x".into()),
        rest: Some(Inner { value: 1 }),
        ..Sparse::default()
    });
}

#[test]
fn deserialize_sees_only_values_that_were_sent() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(from = "(Vec<usize>, Vec<f32>)")]
    struct Tensor(Vec<usize>, Vec<f32>);

    impl From<(Vec<usize>, Vec<f32>)> for Tensor {
        fn from((shape, data): (Vec<usize>, Vec<f32>)) -> Self {
            assert_eq!((&shape[..], data.len()), (&[2, 3][..], 6));
            Self(shape, data)
        }
    }
    arrives(Tensor(vec![2, 3], vec![1.0; 6]));
}

#[test]
fn numbers_and_repeated_names_take_little_room() {
    assert!(encoded(&Inner { value: vec![1.0f32; 10_000] }).len() < 40_000 + 32);
    assert!(encoded(&VecDeque::from(vec![bf16::ONE; 10_000])).len() < 20_000 + 32);
    assert!(encoded(&vec![Inner { value: 1.0f64 }; 10_000]).len() < 10_000 * 14);
}
