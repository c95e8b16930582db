//! The wire format: bincode with fixed-width little-endian integers.

use std::marker::PhantomData;

use bincode::config::{self, Config};
use bincode::enc::write::Writer;
use bincode::error::{DecodeError, EncodeError};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Encoded;
use super::guard::Budget;

/// Sets no limit, since bincode's is a constant: the guard derives one from each message's size.
fn format() -> impl Config {
    config::standard().with_little_endian().with_fixed_int_encoding()
}

struct Appender<'a>(&'a mut Encoded);

impl Writer for Appender<'_> {
    /// `extend_from_slice` would call `memmove` for each number.
    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) -> Result<(), EncodeError> {
        let length = self.0.len();
        if self.0.capacity() - length < bytes.len() {
            grow(self.0, bytes.len());
        }
        // SAFETY: there is room for `bytes` past the end, and they are written before they count.
        unsafe {
            self.0.as_mut_ptr().add(length).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            self.0.set_len(length + bytes.len());
        }
        Ok(())
    }
}

#[cold]
#[inline(never)]
fn grow(out: &mut Encoded, additional: usize) {
    out.reserve(additional);
}

pub(super) fn write<T: Serialize>(value: &T, out: &mut Encoded) -> Result<(), String> {
    bincode::serde::encode_into_writer(value, Appender(out), format())
        .map_err(|error| error.to_string())
}

pub(super) fn read<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let budget = Budget::new(bytes.len());
    match bincode::serde::seed_decode_from_slice(budget.guard(PhantomData::<T>), bytes, format()) {
        Ok((value, used)) if used == bytes.len() => Ok(value),
        Ok((_, used)) => Err(format!("the value ends after {used} of {} bytes", bytes.len())),
        Err(DecodeError::UnexpectedEnd { .. }) => {
            Err(format!("the value goes on past the message's {} bytes", bytes.len()))
        }
        Err(DecodeError::OtherString(cause)) => Err(cause),
        Err(DecodeError::Serde(_)) => Err("it needs a self-describing format".to_owned()),
        Err(error) => Err(format!("the bytes are invalid: {error}")),
    }
}
