//! Which transport a pair of ranks has chosen, and why.

use derive_more::Display;

/// The outcome of a pair's negotiation, the same at both ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The transport that carries the pair's data.
    pub transport: &'static str,
    /// Who can read that data.
    pub protection: Protection,
    /// As the transport [says](rankwire_transport_api::link::Transport::is_resumable).
    pub is_resumable: bool,
    /// Every cheaper one, the cheapest first.
    pub rejected: Vec<Rejection>,
}

/// What keeps a pair's data from others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protection {
    /// It stays on the host.
    Local,
    /// It is encrypted.
    Encrypted,
    /// Nothing does.
    Clear,
}

/// A faster transport that a pair of ranks does not use.
#[derive(Clone, Debug, Display, PartialEq, Eq)]
#[display("not {transport}, because {reason}")]
pub struct Rejection {
    pub(crate) transport: String,
    pub(crate) reason: String,
    /// Whether that is news: neither the settings nor the placement of the ranks explain it.
    pub(crate) is_unexpected: bool,
}

// Programs see this type, so its methods are a stable interface.
impl Rejection {
    /// The transport, as `RANKWIRE_TRANSPORTS` names it.
    pub fn transport(&self) -> &str {
        &self.transport
    }

    /// Why the pair does not use it, for people to read.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

/// A choice, with the interfaces or ports that carry the link.
pub type Route = (Choice, Vec<String>);

impl Choice {
    /// The rejections that are news.
    pub fn unexpected(&self) -> impl Iterator<Item = &Rejection> {
        self.rejected.iter().filter(|rejection| rejection.is_unexpected)
    }

    /// A transport that had no cheaper rival.
    pub fn of(transport: &'static str) -> Self {
        Self { transport, protection: Protection::Local, is_resumable: false, rejected: Vec::new() }
    }
}
