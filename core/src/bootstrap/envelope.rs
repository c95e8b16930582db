//! Encrypting a short text for the job's ranks, before they have any connection.

use std::io;

use rankwire_base::settings::Settings;
use rankwire_transport_api::noise::{self, Key};

use super::{handshake::key_of, secret};

fn key(settings: &Settings) -> io::Result<Key> {
    secret::of(settings).map(|secret| key_of(&secret)).map_err(io::Error::other)
}

/// Gives hexadecimal digits.
pub(crate) fn close(settings: &Settings, text: &str) -> io::Result<String> {
    noise::encrypt_alone(&key(settings)?, text.as_bytes()).map(hex::encode)
}

pub(crate) fn open(settings: &Settings, digits: &str) -> io::Result<String> {
    let key = key(settings)?;
    let text = hex::decode(digits).ok().and_then(|bytes| noise::decrypt_alone(&key, &bytes).ok());
    text.and_then(|text| String::from_utf8(text).ok()).ok_or_else(|| {
        let remedy = secret::remedy();
        io::Error::other(format!("this rank and rank 0 have different secrets. {remedy}"))
    })
}
