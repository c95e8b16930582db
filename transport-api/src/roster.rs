//! What every rank knows about every other once the job has formed.

use std::net::{IpAddr, SocketAddr};

use rankwire_base::settings::Algorithm;
use serde::{Deserialize, Serialize};

/// A network stack: the ranks in one can reach each other over loopback.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    /// For messages only, since two hosts may share a name.
    pub name: String,
    /// Tells hosts apart. It guides choices, and proves nothing.
    pub identity: String,
    /// Where other hosts may reach it.
    pub addresses: Vec<IpAddr>,
}

/// One rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    /// Its index in [`Roster::hosts`].
    pub host: u32,
    /// The loopback address of its listener, whose port serves the host's other addresses too.
    pub listener: SocketAddr,
    /// Whether its settings allow shared memory.
    pub shares_memory: bool,
    /// How many ranks compete for each core that it may use, rounded up.
    pub ranks_per_core: u16,
}

impl Member {
    /// Whether it has to share a core.
    pub fn is_crowded(&self) -> bool {
        self.ranks_per_core > 1
    }
}

/// The job's ranks, the same on each.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Roster {
    /// Tells this job from another with the same name and secret.
    pub instance: u64,
    /// Whether any rank asks for checksums, which then all use.
    pub verify: bool,
    /// The algorithm that the lowest rank with such a setting forces, on all.
    pub algorithm: Option<Algorithm>,
    /// The hosts, in the order of their lowest ranks.
    pub hosts: Vec<Host>,
    /// The ranks, in order.
    pub members: Vec<Member>,
}

impl Roster {
    /// The host of a world rank.
    pub fn host_of(&self, rank: usize) -> &Host {
        &self.hosts[self.members[rank].host as usize]
    }

    /// A world rank as messages name it.
    pub fn describe(&self, rank: usize) -> String {
        format!("rank {rank} on {}", self.host_of(rank).name)
    }
}
