//! Which hardware threads share a core, a cache, a NUMA node or a socket.

use std::collections::HashMap;
use std::{fmt, io};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::os::{self, Cpu};

/// A kind of thing that hardware threads share, by the name that mpirun has for it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize, ValueEnum)]
pub enum Level {
    Hwthread,
    Core,
    L1cache,
    L2cache,
    L3cache,
    /// The last level of cache.
    Cache,
    Numa,
    #[value(alias = "package")]
    Socket,
}

impl fmt::Display for Level {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Hardware threads, with those that share the most next to each other.
#[derive(Clone, Default)]
pub struct Topology(Vec<Cpu>);

impl Topology {
    /// The threads that this process may use.
    pub fn usable() -> io::Result<Self> {
        os::usable_cpus().map(Self::of)
    }

    /// Each is numbered by [`Level`].
    pub fn of(mut cpus: Vec<Cpu>) -> Self {
        cpus.sort_by(|one, other| one.iter().rev().cmp(other.iter().rev()));
        Self(cpus)
    }

    /// The kernel's numbers for the threads.
    pub fn cpus(&self) -> Vec<usize> {
        self.0.iter().filter_map(|cpu| cpu[Level::Hwthread as usize]).collect()
    }

    /// Whether the machine has such a thing, as far as the kernel tells.
    pub fn has(&self, level: Level) -> bool {
        self.0.iter().all(|cpu| cpu[level as usize].is_some())
    }

    /// One part for each core, cache, or whatever `level` is.
    pub fn split(&self, level: Level) -> Vec<Self> {
        let (mut parts, mut indices) = (Vec::<Self>::new(), HashMap::new());
        for cpu in &self.0 {
            let index = *indices.entry(cpu[level as usize]).or_insert(parts.len());
            parts.resize_with(parts.len().max(index + 1), Self::default);
            parts[index].0.push(*cpu);
        }
        parts
    }

    pub fn join(parts: &[Self]) -> Self {
        Self(parts.iter().flat_map(|part| part.0.iter().copied()).collect())
    }

    /// The threads that share a `level` with any of `part`.
    pub fn round(&self, part: &Self, level: Level) -> Self {
        let mut own: Vec<_> = part.0.iter().map(|cpu| cpu[level as usize]).collect();
        own.dedup();
        Self(self.0.iter().filter(|cpu| own.contains(&cpu[level as usize])).copied().collect())
    }
}
