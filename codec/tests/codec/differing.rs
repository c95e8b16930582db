//! Two ends with different types.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::{Serde, carry};

#[track_caller]
fn refused<T: Serde>(value: impl Serde, phrases: &[&str]) {
    let error = carry::<T>(&value).err().expect("it was accepted").to_string();
    assert!(phrases.iter().all(|phrase| error.contains(phrase)), "{phrases:?} in: {error}");
}

macro_rules! types {
    ($($item:item)*) => {$(#[derive(Debug, PartialEq, Serialize, Deserialize)] $item)*};
}

types! {
    struct Schedule { start: DateTime<Utc>, rate: f32, decay: f32 }
    struct Swapped { start: DateTime<Utc>, decay: f32, rate: f32 }
    struct Rate<T> { rate: T }
    struct Both { rate: f32, decay: Option<f32> }
    struct Defaulted { rate: f32, #[serde(default)] decay: f32 }
    struct Renamed { speed: f32 }
    struct Meters(f32);
    struct Feet(f32);
    enum Light { Red, Green }
    enum Reversed { Green, Red }
    enum Open { Red, #[serde(other)] Unknown }
    #[serde(untagged)] enum Loose { Small(u8), Real(f64) }
}

#[test]
fn fields_and_variants_go_by_name() {
    let start = DateTime::from_timestamp(1_700_000_000, 0).unwrap();
    let arrived: Vec<Swapped> = carry(&vec![Schedule { start, rate: 0.1, decay: 0.9 }]).unwrap();
    assert_eq!(arrived, [Swapped { start, rate: 0.1, decay: 0.9 }]);
    assert_eq!(carry::<Reversed>(&Light::Red).unwrap(), Reversed::Red);
}

#[test]
fn numbers_keep_their_type() {
    for len in [1, 10_000] {
        refused::<Rate<Vec<f16>>>(Rate { rate: vec![bf16::ONE; len] }, &["rate", "bf16"]);
        refused::<Vec<u16>>(vec![f16::ONE; len], &["f16", "u16"]);
        refused::<Vec<bf16>>(vec![1u16; len], &["u16", "bf16"]);
        refused::<Vec<f32>>(vec![0.1f64; len], &["f64", "f32"]);
        refused::<Vec<f32>>(vec![16_777_217u32; len], &["u32", "f32"]);
    }
    refused::<f16>(bf16::ONE, &["`bf16`", "`f16`"]);
    refused::<Rate<u32>>(Rate { rate: -1i32 }, &["`rate`", "-1"]);
    refused::<Loose>(u64::MAX, &["u64", "f64"]);
}

#[test]
fn nothing_is_dropped_or_made_up() {
    refused::<Rate<f32>>(Both { rate: 1.0, decay: Some(2.0) }, &["`decay`"]);
    refused::<Both>(Rate { rate: 1.0f32 }, &["`decay`", "not sent"]);
    refused::<Defaulted>(Rate { rate: 1.0f32 }, &["`decay`", "not sent"]);
    refused::<Renamed>(Rate { rate: 1.0f32 }, &["speed"]);
    refused::<Open>(Light::Green, &["Green", "Unknown"]);
    refused::<BTreeSet<u8>>(vec![1u8, 1], &["of 2", "of 1"]);
    refused::<(u8, u8)>((1u8, 2u8, 3u8), &["2 elements"]);
    refused::<Option<Option<u8>>>(Some(1u8), &["Some"]);
}

#[test]
fn names_that_carry_a_unit_count() {
    refused::<Feet>(Meters(1.0), &["`Meters`", "`Feet`"]);
    refused::<f32>(Meters(1.0), &["`Meters`"]);
    refused::<std::ops::Range<u8>>(1..=4u8, &["RangeInclusive"]);
    refused::<Rate<f32>>((1.0f32,), &["tuple", "struct"]);
}

#[test]
fn the_error_has_the_path_and_keeps_text_as_text() {
    let sent = Rate { rate: BTreeMap::from([("a\x1b[2J".to_owned(), vec![None, Some(1.5f32)])]) };
    refused::<Rate<BTreeMap<String, Vec<Option<String>>>>>(sent, &["`rate.a\\u{1b}[2J[1]`"]);
}
