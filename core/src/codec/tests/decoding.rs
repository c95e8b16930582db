//! Decoding stays within its limits whatever the bytes are.

use std::collections::HashMap;
use std::ffi::CString;
use std::fmt;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde::de::{Deserializer, SeqAccess, Visitor};

use super::*;

#[test]
fn every_byte_must_be_used() {
    assert_says(codec::<u16>().decode(&[1, 2, 3]), "`u16`: the value ends after 2 of 3 bytes");
    assert_says(codec::<u16>().decode(&[1]), "past the message's 1 bytes");
    assert_says(from_bytes::<u16>(&[1, 2, 3]), "ends after 2 of 3 bytes");
}

#[test]
fn a_false_length_is_refused_at_once() {
    for length in [1 << 31, 1 << 60, u64::MAX] {
        let bytes = [length.to_le_bytes(), [1; 8]].concat();
        assert_says(codec::<Vec<u64>>().decode(&bytes), "cannot fit");
        assert_says(codec::<Vec<()>>().decode(&bytes), "cannot fit");
        assert_says(codec::<HashMap<(), ()>>().decode(&bytes), "cannot fit");
        assert_says(codec::<String>().decode(&bytes), "past the message");
        assert_says(from_bytes::<CString>(&bytes), "past the message");
    }
}

#[test]
fn a_visitor_is_never_told_to_allocate_more_than_the_input() {
    struct Hint(usize);

    impl<'de> Visitor<'de> for Hint {
        type Value = Hint;

        fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            formatter.write_str("a sequence")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, access: A) -> Result<Hint, A::Error> {
            Ok(Hint(access.size_hint().unwrap()))
        }
    }

    impl<'de> Deserialize<'de> for Hint {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            deserializer.deserialize_seq(Hint(0))
        }
    }
    assert_eq!(from_bytes::<Hint>(&3u64.to_le_bytes()).unwrap().0, 3);
    assert_eq!(from_bytes::<Hint>(&1_000_000u64.to_le_bytes()).unwrap().0, 8);
}

#[test]
fn both_ends_agree_on_the_most_empty_elements() {
    let most = MAX_EMPTY_ELEMENTS + size_of::<u64>();
    assert_carried(vec![(); most]);
    assert_says(encode(&vec![(); most + 1]), "take no bytes");
    assert_says(codec::<Vec<()>>().decode(&to_bytes(&vec![(); most + 1])), "cannot fit");
}

/// Looks at no more than the length, so that untouched zero pages can stand in for the data.
#[derive(Debug, PartialEq, Serialize)]
struct LengthOfBytes(usize);

impl<'de> Deserialize<'de> for LengthOfBytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(|bytes| Self(bytes.len()))
    }
}

fn zero_bytes_message(size: usize) -> Vec<u8> {
    let mut message = vec![0; size];
    message[..8].copy_from_slice(&(size as u64 - 8).to_le_bytes());
    message
}

#[test]
#[cfg(target_pointer_width = "64")]
fn a_message_may_exceed_four_gibibytes() {
    let length = (4 << 30) + 1;
    let decoded = codec::<LengthOfBytes>().decode(&zero_bytes_message(length + 8));
    assert_eq!(decoded.unwrap(), LengthOfBytes(length));
}

#[test]
fn a_protocol_message_may_not_exceed_64_mebibytes() {
    let decode = |size| from_bytes::<LengthOfBytes>(&zero_bytes_message(size));
    assert_eq!(decode(64 << 20).unwrap(), LengthOfBytes((64 << 20) - 8));
    assert_says(decode((64 << 20) + 1), "protocol message");
}

#[test]
fn both_ends_agree_on_the_deepest_value() {
    let check = |levels: usize, wrap: fn(Tree) -> Tree| {
        let deepest = (0..MAX_DEPTH / levels).fold(Tree::Leaf, |tree, _| wrap(tree));
        assert_carried(deepest.clone());
        let too_deep = Some(deepest);
        assert_says(encode(&too_deep), "levels deep");
        assert_says(codec::<Option<Tree>>().decode(&to_bytes(&too_deep)), "levels deep");
    };
    check(1, |tree| Tree::Pair(Box::new(tree), Box::new(Tree::Leaf)));
    check(2, |tree| Tree::List(vec![tree]));
    check(2, |tree| Tree::Maybe(Some(Box::new(tree))));
    check(2, |tree| Tree::Named { children: [(String::new(), tree)].into() });
}

#[test]
fn endless_nesting_does_not_overflow_the_stack() {
    messages! {
        struct Chain(Option<Box<Chain>>);
        struct Heavy { ballast: [[u128; 32]; 32], next: Option<Box<Heavy>> }
    }
    let ones = vec![1; 8 << 20];
    assert_says(codec::<Chain>().decode(&ones), "levels deep");
    assert_says(codec::<Heavy>().decode(&ones), "too deeply for the stack");
}

fn trees() -> impl Strategy<Value = Tree> {
    let leaves = prop_oneof![
        Just(Tree::Leaf),
        ".{0,5}".prop_map(Tree::Text),
        any::<(bool, char, i128)>()
            .prop_map(|(flag, letter, number)| Tree::Scalars(flag, letter, number)),
    ];
    leaves.prop_recursive(4, 24, 3, |tree| {
        prop_oneof![
            vec(tree.clone(), 0..3).prop_map(Tree::List),
            btree_map(".{0,2}", tree.clone(), 0..3).prop_map(|children| Tree::Named { children }),
            proptest::option::of(tree.clone().prop_map(Box::new)).prop_map(Tree::Maybe),
            (tree.clone(), tree).prop_map(|(left, right)| Tree::Pair(left.into(), right.into())),
        ]
    })
}

/// Bytes either fail to decode, or give a value that needs no more of them and can be sent on.
fn check_arbitrary(bytes: &[u8]) {
    match codec::<Tree>().decode(bytes) {
        Ok(tree) => {
            assert!(encode(&tree).unwrap().len() <= bytes.len());
            assert_carried(tree);
        }
        Err(error) => assert!(error.0.contains("Tree"), "{error}"),
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    /// Mostly small bytes, which get past the tags and lengths.
    #[test]
    fn arbitrary_bytes_never_panic(
        bytes in vec(prop_oneof![8 => Just(0), 3 => 0..7u8, 1 => any::<u8>()], 0..80),
    ) {
        check_arbitrary(&bytes);
    }

    #[test]
    fn damaged_messages_never_panic(tree in trees(), place: prop::sample::Index, byte: u8) {
        let mut bytes = encode(&tree).unwrap();
        prop_assert_eq!(codec::<Tree>().decode(&bytes).unwrap(), tree);
        let place = place.index(bytes.len());
        prop_assert!(codec::<Tree>().decode(&bytes[..place]).is_err());
        bytes[place] = byte;
        check_arbitrary(&bytes);
    }
}
