//! The limits on depth and memory.

use std::thread;

use rankwire_codec::{Encoded, MAX_DEPTH, decode, encode};
use serde::{Deserialize, Serialize, de::IgnoredAny};

use crate::{carry, encoded, heap::allocated_by};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
struct Chain(Option<Box<Chain>>);

fn chain(levels: usize) -> Chain {
    (0..levels).fold(Chain(None), |rest, _| Chain(Some(rest.into())))
}

#[test]
fn a_value_may_nest_as_deeply_as_is_stated() {
    assert_eq!(carry::<Chain>(&chain(MAX_DEPTH)).unwrap(), chain(MAX_DEPTH));
    let error = encode(&chain(MAX_DEPTH + 1), &mut Encoded::new()).unwrap_err();
    assert!(error.to_string().contains("1024 levels"), "{error}");
}

#[test]
fn endless_nesting_is_refused_within_a_default_stack() {
    let heads = [encoded(&chain(1))[1..2].to_vec(), encoded(&vec![()])[1..3].to_vec()];
    let decoding = move || {
        for head in heads {
            let bytes = [vec![0], head.repeat(1_000_000)].concat();
            assert!(decode::<Chain>(&bytes).is_err());
            let error = decode::<serde_json::Value>(&bytes).unwrap_err();
            assert!(error.to_string().contains("nests"), "{error}");
            assert!(rankwire_codec::from_bytes::<IgnoredAny>(&bytes).is_err());
        }
    };
    thread::Builder::new().stack_size(2 << 20).spawn(decoding).unwrap().join().unwrap();
}

#[test]
fn a_claimed_length_reserves_nothing() {
    let mut run = encoded(&vec![1.0f64]);
    run[3..11].copy_from_slice(&(1u64 << 40).to_ne_bytes());
    let sequence = [&encoded(&vec![()])[..2], &[0xFF, 0xFF, 0xFF, 0xFF, 0x7F]].concat();
    let allocated = allocated_by(|| {
        assert!(decode::<Vec<f64>>(&run).is_err());
        assert!(decode::<Vec<String>>(&sequence).is_err());
        assert!(decode::<Vec<()>>(&sequence).is_err());
    });
    assert!(allocated < 4096, "{allocated} bytes");
}

#[test]
fn a_vector_of_numbers_is_allocated_once() {
    let bytes = encoded(&(1u64, vec![1.0f32; 1 << 20]));
    assert_eq!(allocated_by(|| drop(decode::<(u64, Vec<f32>)>(&bytes).unwrap())), 4 << 20);
}
