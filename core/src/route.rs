//! Which transport a pair of ranks has chosen, and why.

use std::fmt;

/// The outcome of a pair's negotiation, the same at both ends.
#[derive(Clone, Debug)]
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

/// A transport that a pair does not use.
#[derive(Clone, Debug)]
pub struct Rejection {
    /// Its name.
    pub transport: String,
    /// Why not.
    pub reason: String,
    /// Whether that is news: neither the settings nor the placement of the ranks explain it.
    pub is_unexpected: bool,
}

/// A choice, with the interfaces or ports that carry the link.
pub type Route = (Choice, Vec<String>);

impl Choice {
    /// A transport that had no cheaper rival.
    pub fn of(transport: &'static str) -> Self {
        Self { transport, protection: Protection::Local, is_resumable: false, rejected: Vec::new() }
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "not {}, because {}", self.transport, self.reason)
    }
}
