//! Which hardware threads share a core, a cache, a NUMA node or a socket.

use std::collections::HashMap;
use std::path::Path;
use std::{fmt, fs, io};

use clap::ValueEnum;
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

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

/// By [`Level`], a number that tells this thread's from the others of that kind.
type Cpu = [Option<usize>; 8];

/// Hardware threads, with those that share the most next to each other.
#[derive(Clone, Default)]
pub struct Topology(Vec<Cpu>);

impl Topology {
    /// The threads that this process may use.
    pub fn usable() -> io::Result<Self> {
        let allowed = sched_getaffinity(None)?;
        Ok(Self::read(Path::new("/"), (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu))))
    }

    /// Reads the `sys` folder in `root`.
    pub fn read(root: &Path, cpus: impl Iterator<Item = usize>) -> Self {
        let folder = |cpu| root.join(format!("sys/devices/system/cpu/cpu{cpu}"));
        let mut cpus: Vec<_> = cpus.map(|cpu| read_cpu(&folder(cpu), cpu)).collect();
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

/// Of a mask such as `00000003,00000000`.
fn lowest_bit(mask: &str) -> Option<usize> {
    let mut digits = mask.chars().rev().filter_map(|letter| letter.to_digit(16)).enumerate();
    digits
        .find(|&(_, digit)| digit != 0)
        .map(|(at, digit)| 4 * at + digit.trailing_zeros() as usize)
}

fn read_cpu(folder: &Path, number: usize) -> Cpu {
    let text = |file: &str| fs::read_to_string(folder.join(file)).unwrap_or_default();
    let first = |file: &str| text(file).split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
    let mut caches = [None; 4];
    for index in (0..).map(|index| format!("cache/index{index}")) {
        let Some(level @ 1..): Option<usize> = first(&format!("{index}/level")) else { break };
        if level <= caches.len() && !text(&format!("{index}/type")).starts_with("Instruction") {
            // Some kernels for POWER have no list here.
            caches[level - 1] = lowest_bit(&text(&format!("{index}/shared_cpu_map")));
        }
    }
    let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let node = entries.find_map(|it| it.file_name().to_str()?.strip_prefix("node")?.parse().ok());
    // Some sandboxes hide all this: each thread then counts as a core, of one socket.
    let core = first("topology/thread_siblings_list").or(Some(number));
    let socket = first("topology/core_siblings_list").or(Some(0));
    let [l1, l2, l3, _] = caches;
    [Some(number), core, l1, l2, l3, l3.or(l2).or(l1), node.or(Some(0)), socket]
}
