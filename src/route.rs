//! How two ranks are linked, and why not by something faster.

use std::fmt;

use crate::{Comm, Result};

/// How this rank reaches another. `Display` says all of it in one line.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    transport: &'static str,
    rails: Vec<String>,
    rejected: Vec<Rejection>,
    is_fallback: bool,
}

/// A faster transport that a pair of ranks does not use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rejection {
    transport: String,
    reason: String,
}

impl Comm {
    /// How this rank reaches `peer`. The two connect if they have not yet. This is not collective.
    ///
    /// ```
    /// # rankwire::block_on(rankwire::local(2, |world| async move {
    /// let route = world.route(1 - world.rank()).await?;
    /// println!("rank {} uses {route}", world.rank());
    /// # world.barrier().await })).unwrap();
    /// ```
    ///
    /// # Errors
    /// `InvalidArgument` if the group has no such rank. `Transport` if the two cannot be linked, and
    /// `PeerLost` if `peer` has died or does not answer. `Closed` if this rank has closed the group,
    /// or `peer` has left the job before the two were linked.
    ///
    /// # Cancel safety
    /// Dropping the future only ends the wait.
    pub async fn route(&self, peer: usize) -> Result<Route> {
        let (choice, rails) = self.group.route_to(peer).await?;
        let is_fallback = choice.rejected.iter().any(|rejection| rejection.is_unexpected);
        let rejected = choice.rejected.into_iter().map(|rejection| Rejection {
            transport: rejection.transport,
            reason: rejection.reason,
        });
        Ok(Route { transport: choice.transport, rails, rejected: rejected.collect(), is_fallback })
    }
}

impl Route {
    /// The transport, as `RANKWIRE_TRANSPORTS` names it. A rank reaches itself by `"self"`.
    pub fn transport(&self) -> &str {
        self.transport
    }

    /// The interfaces or ports of this host that carry the link now. Shared memory has none.
    pub fn rails(&self) -> &[String] {
        &self.rails
    }

    /// Every faster transport that either rank was built with, the fastest first.
    pub fn rejected(&self) -> &[Rejection] {
        &self.rejected
    }

    /// Whether a faster transport failed, or only one of the two ranks has it.
    ///
    /// It is no fall-back if the settings rule the transport out, if neither host has the hardware,
    /// or if it only links ranks of one host and these are on two.
    pub fn is_fallback(&self) -> bool {
        self.is_fallback
    }
}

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

impl fmt::Display for Route {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.transport)?;
        if !self.rails.is_empty() {
            write!(formatter, " on {}", self.rails.join(", "))?;
        }
        if self.is_fallback {
            formatter.write_str(", as a fall-back")?;
        }
        self.rejected.iter().try_for_each(|rejection| write!(formatter, "; {rejection}"))
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "not {}, because {}", self.transport, self.reason)
    }
}
