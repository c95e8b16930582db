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

#[cfg(test)]
mod tests {
    use rankwire_base::settings::Variables;

    use super::*;

    fn settings(secret: &str, encrypt: bool) -> Settings {
        let mut variables = Variables::default();
        variables.set("SECRET", secret);
        variables.set("ENCRYPT", encrypt);
        Settings::new(&variables).unwrap()
    }

    #[test]
    fn an_encrypted_notice_shows_nothing_and_opens_only_with_the_secret() {
        let text = "10.1.2.3:4567 secret-project";
        let sent = |encrypt| {
            Notice::parse(text).unwrap().for_the_wire(&settings("a", encrypt)).unwrap().to_string()
        };
        assert_eq!(sent(false), text);
        let wire = sent(true);
        assert!(!wire.contains("10.1.2.3") && !wire.contains("project") && wire != sent(true));
        let open = |secret| Notice::parse(&wire).unwrap().opened(&settings(secret, false));
        assert_eq!(open("a").unwrap().to_string(), text);
        assert!(open("b").err().unwrap().to_string().contains("RANKWIRE_SECRET"));
    }
}
