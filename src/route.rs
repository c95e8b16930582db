//! How two ranks are linked, and why not by something faster.

use std::fmt;

use rankwire_core::{
    device_paths::DevicePath,
    route::{Choice, Protection, Rejection},
};

use crate::{Comm, Result};

/// How this rank reaches another. `Display` says all of it in one line.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    choice: Choice,
    rails: Vec<String>,
    device: Option<DevicePath>,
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
        let device = self.group.engine().devices().from(self.world_rank_of(peer));
        Ok(Route { choice, rails, device })
    }
}

impl Route {
    /// The transport, as `RANKWIRE_TRANSPORTS` names it. A rank reaches itself by `"self"`.
    pub fn transport(&self) -> &str {
        self.choice.transport
    }

    /// The interfaces or ports of this host that carry the link now. Shared memory has none.
    pub fn rails(&self) -> &[String] {
        &self.rails
    }

    /// Whether the pair's data leaves the host unencrypted: over an RDMA fabric, or under
    /// `RANKWIRE_ENCRYPT=0`.
    pub fn is_in_the_clear(&self) -> bool {
        self.choice.protection == Protection::Clear
    }

    /// Every faster transport that either rank was built with, the fastest first.
    pub fn rejected(&self) -> &[Rejection] {
        &self.choice.rejected
    }

    /// Whether a faster transport failed, or only one of the two ranks has it.
    ///
    /// It is no fall-back if the settings rule the transport out, if neither host has the hardware,
    /// or if it only links ranks of one host and these are on two.
    pub fn is_fallback(&self) -> bool {
        self.choice.unexpected().next().is_some()
    }

    /// How device data comes from the peer: `"direct"` within a process, `"ipc"` on one device,
    /// `"peer"` between two, `"gpudirect"` through NICs, or `"staged"` through the host.
    ///
    /// A rank's device is that of its buffers, so on one host this is known only after such a transfer.
    #[cfg(feature = "cuda")]
    pub fn device_path(&self) -> Option<&str> {
        Some(self.device.as_ref()?.name)
    }

    /// Why device data is staged, for people to read.
    #[cfg(feature = "cuda")]
    pub fn why_staged(&self) -> Option<&str> {
        self.device.as_ref()?.reason.as_deref()
    }
}

impl fmt::Display for Route {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.choice.transport)?;
        if !self.rails.is_empty() {
            write!(formatter, " on {}", self.rails.join(", "))?;
        }
        formatter.write_str(match self.choice.protection {
            Protection::Local => "",
            Protection::Encrypted => ", encrypted",
            Protection::Clear => ", not encrypted",
        })?;
        if self.is_fallback() {
            formatter.write_str(", as a fall-back")?;
        }
        self.choice.rejected.iter().try_for_each(|rejection| write!(formatter, "; {rejection}"))?;
        match &self.device {
            Some(DevicePath { name, reason: None, .. }) => {
                write!(formatter, "; device data by {name}")
            }
            Some(DevicePath { reason: Some(reason), is_fallback: true, .. }) => {
                write!(formatter, "; device data is staged, because {reason}")
            }
            _ => Ok(()),
        }
    }
}
