//! Turns serde values into bytes and back, so that a value keeps its meaning or is refused.
//!
//! A message describes itself: it holds what `Serialize` emitted, with every kind and name. The
//! decoder compares those with what `Deserialize` asks for. Where the two are not plainly the same,
//! as with `flatten`, `untagged` or a skipped field, it serializes the result again, and accepts it
//! only if that is what was sent.
//!
//! This crate is not a stable interface. Programs depend on `rankwire`.

mod compare;
mod de;
mod encoded;
mod error;
mod format;
mod numbers;
mod ser;
mod signature;

use serde::{Serialize, de::DeserializeOwned};

use self::{
    de::{Decoder, Dialect},
    error::Result,
    ser::{Encoder, Form},
};
pub use self::{
    encoded::Encoded,
    error::Error,
    format::MAX_DEPTH,
    signature::{Signature, fingerprint},
};

/// Appends `value` to `out`.
///
/// # Errors
/// If its `Serialize` fails, or it nests deeper than [`MAX_DEPTH`].
#[inline]
pub fn encode<T: Serialize + DeserializeOwned>(value: &T, out: &mut Encoded) -> Result<()> {
    let start = out.len();
    match Encoder::run(value, Form::COMPACT, out)? {
        false => Ok(()),
        true => choose_form(value, out, start),
    }
}

/// For a value that has a compact form and a readable one, as an IP address has.
///
/// serde reads only the readable one inside `flatten` and untagged or internally tagged enums. A
/// serializer cannot see those, so this tries the compact form out.
#[inline(never)]
fn choose_form<T>(value: &T, out: &mut Encoded, start: usize) -> Result<()>
where
    T: Serialize + DeserializeOwned,
{
    if decode::<T>(&out[start..]).is_err() {
        let mut readable = Encoded::new();
        Encoder::run(value, Form::READABLE, &mut readable)?;
        if decode::<T>(&readable).is_ok() {
            out.truncate(start);
            out.extend(&readable);
        }
    }
    Ok(())
}

/// Decodes the value that takes up all of `bytes`.
///
/// # Errors
/// If they are not a value of `T`, or would change their meaning by becoming one.
#[inline]
pub fn decode<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    decode_as(bytes, Dialect::Binary).or_else(|_| decode_as(bytes, Dialect::Json))
}

#[inline(never)]
fn decode_as<T: Serialize + DeserializeOwned>(bytes: &[u8], dialect: Dialect) -> Result<T> {
    let mut decoder = Decoder::new(bytes, dialect)?;
    let value = decoder.whole()?;
    if !decoder.is_exact {
        let mut again = Encoded::new();
        let form = Form { is_readable: decoder.is_readable, omits_bulk: true };
        Encoder::run(&value, form, &mut again)?;
        compare::same_value(bytes, &again)?;
    }
    Ok(value)
}

/// Encodes one of the library's own protocol messages.
///
/// # Panics
/// If the value's `Serialize` fails, which a plain derived one never does.
pub fn to_bytes<T: Serialize>(value: &T) -> Vec<u8> {
    let mut out = Encoded::new();
    Encoder::run(value, Form::COMPACT, &mut out).expect("a protocol message can be encoded");
    out.to_vec()
}

/// Decodes one of the library's own protocol messages, which takes up all of `bytes`.
///
/// # Errors
/// If they are not a value of `T`.
pub fn from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    Decoder::new(bytes, Dialect::Binary)?.whole()
}
