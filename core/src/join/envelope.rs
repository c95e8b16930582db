//! Encrypting a short text for the job's ranks, before they have any connection.

use std::io;

use hmac::{Hmac, Mac};
use sha2::Sha256;

use super::{seal::Seal, secret};
use crate::settings::Settings;

const SALT: usize = 16;

/// Each text has a key of its own.
fn seal_for(settings: &Settings, salt: &[u8]) -> io::Result<Seal> {
    let secret = secret::of(settings).map_err(io::Error::other)?;
    let key = Hmac::<Sha256>::new_from_slice(secret.as_bytes()).map_err(io::Error::other)?;
    let key = key.chain_update("envelope").chain_update(salt).finalize().into_bytes();
    Seal::new(key.into())
        .ok_or_else(|| io::Error::other("RANKWIRE_ENCRYPT=1 needs a build with the `quic` feature"))
}

/// Gives hexadecimal digits.
pub(crate) fn close(settings: &Settings, text: &str) -> io::Result<String> {
    let (salt, mut bytes) = (secret::random::<SALT>()?, text.as_bytes().to_vec());
    seal_for(settings, &salt)?.close(&mut bytes)?;
    Ok(hex::encode(salt) + &hex::encode(bytes))
}

pub(crate) fn open(settings: &Settings, digits: &str) -> io::Result<String> {
    let foreign = || {
        io::Error::other(format!("this rank and rank 0 have different secrets. {}", secret::REMEDY))
    };
    let bytes = hex::decode(digits).ok();
    let mut salt = bytes.filter(|bytes| bytes.len() > SALT).ok_or_else(foreign)?;
    let mut bytes = salt.split_off(SALT);
    seal_for(settings, &salt)?.open(&mut bytes).map_err(|_| foreign())?;
    String::from_utf8(bytes).map_err(io::Error::other)
}
