//! Payloads and assertions that many cases share.

use std::{fmt::Display, time::Duration};

use rankwire::{Error, ErrorKind, Result};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// A pattern is made of pieces of this, which unoptimised code copies and compares quickly.
static NOISE: [u8; STARTS + PIECE] = {
    let (mut noise, mut index, mut state) = ([0; STARTS + PIECE], 0, 1u64);
    while index < noise.len() {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        noise[index] = (state >> 56) as u8;
        index += 1;
    }
    noise
};
const STARTS: usize = 1 << 12;
const PIECE: usize = 1021;

/// Has no short period, so that a chunk in the wrong place shows, also past 4 GiB.
fn piece(noise: &[u8], index: usize, seed: usize, len: usize) -> &[u8] {
    let hash = (index as u64 + ((seed as u64) << 32)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    &noise[(hash >> 52) as usize..][..len]
}

pub fn fill(bytes: &mut [u8], seed: usize) {
    for (index, part) in bytes.chunks_mut(PIECE).enumerate() {
        part.copy_from_slice(piece(&NOISE, index, seed, part.len()));
    }
}

pub fn pattern(len: usize, seed: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(&mut bytes, seed);
    bytes
}

#[track_caller]
pub fn assert_pattern(bytes: &[u8], len: usize, seed: usize) {
    assert_eq!(bytes.len(), len, "the length of message {seed}");
    assert_pieces(bytes, &NOISE, seed);
}

/// Checks for the pattern with a number `added` to each byte, which wraps.
#[track_caller]
pub fn assert_pattern_plus(bytes: &[u8], seed: usize, added: u8) {
    assert_pieces(bytes, &NOISE.map(|byte| byte.wrapping_add(added)), seed);
}

#[track_caller]
fn assert_pieces(bytes: &[u8], noise: &[u8], seed: usize) {
    for (index, part) in bytes.chunks(PIECE).enumerate() {
        let expected = piece(noise, index, seed, part.len());
        if part != expected {
            let wrong =
                index * PIECE + part.iter().zip(expected).take_while(|(a, b)| a == b).count();
            panic!("byte {wrong} of {} is the first wrong one in message {seed}", bytes.len());
        }
    }
}

/// Whether every element is `value`, by one comparison of memory.
pub fn is_all<T: PartialEq>(elements: &[T], value: T) -> bool {
    elements.split_first().is_none_or(|(first, rest)| *first == value && elements.starts_with(rest))
}

/// Checks the kind of a failure and, if one is given, the rank at its origin.
#[track_caller]
pub fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind, origin: Option<usize>) -> Error {
    let Err(error) = outcome else { panic!("the call succeeded, and should give {kind:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    if let Some(origin) = origin {
        assert_eq!(error.rank(), Some(origin), "{error}");
        assert_says(&error, &[&format!("rank {origin}")]);
    }
    error
}

#[track_caller]
pub fn assert_says(text: &impl Display, phrases: &[&str]) {
    let text = text.to_string();
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is missing from: {text}");
    }
}

/// Polls `future` for a while. A slow machine can only make this pass, never fail.
pub async fn assert_waits(future: &mut (impl Future + Unpin)) {
    let outcome = tokio::time::timeout(Duration::from_millis(100), future).await;
    assert!(outcome.is_err(), "the call finished, and should wait");
}
