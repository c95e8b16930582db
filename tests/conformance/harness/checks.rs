//! Payloads and assertions that many cases share.

use std::{fmt::Display, time::Duration};

use rankwire::{Error, ErrorKind, Result};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Has no short period, so that a chunk in the wrong place shows, also past 4 GiB.
fn byte_at(index: usize, seed: usize) -> u8 {
    ((index as u64 + ((seed as u64) << 40)).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8
}

pub fn fill(bytes: &mut [u8], seed: usize) {
    bytes.iter_mut().enumerate().for_each(|(index, byte)| *byte = byte_at(index, seed));
}

pub fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|index| byte_at(index, seed)).collect()
}

#[track_caller]
pub fn assert_pattern(bytes: &[u8], len: usize, seed: usize) {
    assert_eq!(bytes.len(), len, "the length of message {seed}");
    let wrong = bytes.iter().enumerate().position(|(index, &byte)| byte != byte_at(index, seed));
    assert_eq!(wrong, None, "the first wrong byte of {len} in message {seed}");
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
