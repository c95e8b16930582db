//! Seeded properties over random types and values, and fuzzing of the decoder.

use fastrand::Rng;
use rankwire_codec::decode;

use crate::{
    carry, encoded,
    heap::allocated_by,
    model::{Type, Value},
    round_trips::{Everything, everything},
};

/// `CODEC_SEEDS` asks for a longer run.
fn seeds() -> impl Iterator<Item = (u64, Rng)> {
    let count = std::env::var("CODEC_SEEDS").map_or(20_000, |count| count.parse().unwrap());
    (0..count).map(|seed| (seed, Rng::with_seed(seed)))
}

#[test]
fn every_value_arrives_equal_as_its_own_type() {
    for (seed, mut random) in seeds() {
        let own = Type::random(&mut random, 4);
        let sent = own.value(&mut random);
        own.expect();
        let arrived: Value = carry(&sent).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert_eq!(arrived.meaning(), sent.meaning(), "seed {seed}");
    }
}

#[test]
fn as_another_type_a_value_keeps_its_meaning_or_is_refused() {
    let (mut accepted, mut refused) = (0, 0);
    for (seed, mut random) in seeds() {
        let own = Type::random(&mut random, 3);
        let (sent, mut other) = (own.value(&mut random), own.clone());
        while other == own {
            other.edit(&mut random);
        }
        other.expect();
        match carry::<Value>(&sent) {
            Ok(arrived) => {
                assert_eq!(arrived.meaning(), sent.meaning(), "seed {seed}: {own:?} as {other:?}");
                accepted += 1;
            }
            Err(_) => refused += 1,
        }
    }
    assert!(accepted > 1000 && refused > 1000, "{accepted} accepted and {refused} refused");
}

fn mutate(bytes: &mut Vec<u8>, random: &mut Rng) {
    for _ in 0..random.usize(1..4) {
        let (at, len) = (random.usize(..=bytes.len()), random.usize(1..12));
        match random.u8(..6) {
            0 => bytes.truncate(at),
            1 => drop(bytes.splice(at..at, (0..len).map(|_| random.u8(..32)))),
            2 => bytes[at..].iter_mut().take(len).for_each(|byte| *byte = 0xFF),
            3 => drop(bytes.drain(at..bytes.len().min(at + len))),
            4 => bytes[at..].iter_mut().take(1).for_each(|byte| *byte = random.u8(..32)),
            _ => bytes[at..].iter_mut().take(1).for_each(|byte| *byte ^= 1 << random.u8(..8)),
        }
    }
}

#[test]
fn garbled_bytes_cause_no_panic_and_take_memory_by_their_length() {
    let (derived, mut refused) = (encoded(&everything()), 0);
    for (seed, mut random) in seeds() {
        let own = Type::random(&mut random, 3);
        own.expect();
        for mut bytes in [encoded(&own.value(&mut random)), derived.clone()] {
            mutate(&mut bytes, &mut random);
            let allocated = allocated_by(|| {
                refused += usize::from(decode::<Value>(&bytes).is_err());
                let _ = (decode::<serde_json::Value>(&bytes), decode::<Everything>(&bytes));
            });
            assert!(allocated < 4096 * (bytes.len() + 4), "seed {seed} took {allocated} bytes");
        }
    }
    assert!(refused > 1000);
}
