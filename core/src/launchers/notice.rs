//! Where rank 0 listens, as it tells the others.

use std::io;

use derive_more::Display;
use rankwire_base::settings::{Encryption, Root, Settings, parse};
use rankwire_transport_api::noise::{self, Key};

use crate::bootstrap::secret;

/// No host has this name. It marks a notice whose `job` is another notice, encrypted.
const SEALED: &str = "sealed.invalid";

/// What rank 0 tells the others.
#[derive(Clone, Display)]
#[display("{root} {job}")]
pub(super) struct Notice {
    pub root: Root,
    /// Rank 0's name for the job holds for all, since each torchrun counts only its own restarts.
    pub job: String,
}

fn key(settings: &Settings) -> io::Result<Key> {
    secret::of(settings).map(|it| secret::key_of(&it)).map_err(io::Error::other)
}

impl Notice {
    pub fn parse(text: &str) -> Option<Self> {
        let (root, job) = text.split_once(' ')?;
        Some(Self { root: parse::root(root).ok()?, job: job.to_owned() })
    }

    /// The notice as it may leave the host: encrypted, inside another.
    pub fn for_the_wire(&self, settings: &Settings) -> io::Result<Self> {
        if settings.encrypt == Encryption::Off || self.root.is_loopback() {
            return Ok(self.clone());
        }
        let root = Root { host: SEALED.into(), port: 1, others: Vec::new() };
        let sealed = noise::encrypt_alone(&key(settings)?, self.to_string().as_bytes())?;
        Ok(Self { root, job: hex::encode(sealed) })
    }

    /// Whatever this rank's own setting, so that joining gets to report a difference in it.
    pub fn opened(self, settings: &Settings) -> io::Result<Self> {
        if self.root.host != SEALED {
            return Ok(self);
        }
        let key = key(settings)?;
        let text = hex::decode(self.job).ok().and_then(|it| noise::decrypt_alone(&key, &it).ok());
        text.and_then(|text| Self::parse(str::from_utf8(&text).ok()?)).ok_or_else(|| {
            let remedy = secret::remedy();
            io::Error::other(format!("this rank and rank 0 have different secrets. {remedy}"))
        })
    }
}
