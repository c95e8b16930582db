//! Where rank 0 listens, as it tells the others.

use std::io;

use derive_more::Display;
use rankwire_base::settings::{Encryption, Root, Settings, parse};

use crate::bootstrap::envelope;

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
        Ok(Self { root, job: envelope::close(settings, &self.to_string())? })
    }

    /// Whatever this rank's own setting, so that joining gets to report a difference in it.
    pub fn opened(self, settings: &Settings) -> io::Result<Self> {
        if self.root.host != SEALED {
            return Ok(self);
        }
        Self::parse(&envelope::open(settings, &self.job)?)
            .ok_or_else(|| io::ErrorKind::InvalidData.into())
    }
}
