//! What every rank knows about every other once the job has formed.

use std::{
    net::{IpAddr, SocketAddr},
    ops::Index,
};

use rankwire_base::{os::System, settings::Algorithm};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A network stack: the ranks in one can reach each other over loopback.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    /// For messages only, since two hosts may share a name.
    pub name: String,
    /// Tells hosts apart. It guides choices, and proves nothing.
    pub identity: String,
    /// Where other hosts may reach it.
    pub addresses: Vec<IpAddr>,
    /// What it runs.
    pub system: System,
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

/// A list that may grow at its end while it is shared.
#[derive(Clone, Debug)]
pub struct List<T>(boxcar::Vec<T>);

impl<T> List<T> {
    /// How many entries it has by now.
    #[allow(clippy::len_without_is_empty, reason = "a job has a rank")]
    #[inline]
    pub fn len(&self) -> usize {
        self.0.count()
    }

    /// The entry at `index`, if there is one.
    #[inline]
    pub fn get(&self, index: usize) -> Option<&T> {
        self.0.get(index)
    }

    /// The entries, in order.
    pub fn iter(&self) -> impl Iterator<Item = &T> + Clone {
        (0..self.len()).map(|index| &self[index])
    }

    /// Appends an entry, and returns its index. Only one thread at a time may.
    pub fn push(&self, entry: T) -> usize {
        self.0.push(entry)
    }
}

impl<T> Index<usize> for List<T> {
    type Output = T;

    #[inline]
    fn index(&self, index: usize) -> &T {
        &self.0[index]
    }
}

impl<T> From<Vec<T>> for List<T> {
    fn from(entries: Vec<T>) -> Self {
        Self(entries.into_iter().collect())
    }
}

impl<T: Serialize> Serialize for List<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::deserialize(deserializer).map(Self::from)
    }
}

/// The job's ranks, the same on each. Newcomers are added at the end, and no number is used twice.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Roster {
    /// Tells this job from another with the same name and secret.
    pub instance: u64,
    /// Whether any rank asks for checksums, which then all use.
    pub verify: bool,
    /// The algorithm that the lowest rank with such a setting forces, on all.
    pub algorithm: Option<Algorithm>,
    /// The hosts, in the order of their lowest ranks.
    pub hosts: List<Host>,
    /// The ranks, in order.
    pub members: List<Member>,
    /// How many ranks the job began with.
    pub first_size: usize,
}

impl Roster {
    /// The host of a world rank.
    pub fn host_of(&self, rank: usize) -> &Host {
        &self.hosts[self.members[rank].host as usize]
    }

    /// Where another process reaches the listener of `rank`, as `RANKWIRE_ROOT` has it.
    pub fn address_of(&self, rank: usize) -> String {
        let (listener, addresses) = (self.members[rank].listener, &self.host_of(rank).addresses);
        let all = addresses.iter().map(|&ip| SocketAddr::new(ip, listener.port()).to_string());
        if addresses.is_empty() { listener.to_string() } else { all.collect::<Vec<_>>().join(",") }
    }

    /// A world rank as messages name it.
    pub fn describe(&self, rank: usize) -> String {
        format!("rank {rank} on {}", self.host_of(rank).name)
    }
}
