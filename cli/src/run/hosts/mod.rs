//! Which ranks run on which host.

mod own;
mod parse;

use std::collections::{HashMap, VecDeque};
use std::iter;

use anyhow::{Result, ensure};
use rankwire_base::settings::MOST_RANKS;

/// More ranks than this on one host are taken for a typing error.
pub const MAX_RANKS: usize = 4096;

pub use self::own::mark_this_machine;
pub use self::parse::{read_file, read_list};
/// How a host is reached.
#[derive(Clone, Default)]
pub struct Address {
    /// `host` or `user@host`, as ssh takes it.
    pub destination: String,
    pub port: Option<u16>,
    /// The name or address of the interface that its ranks are to use.
    pub interface: Option<String>,
    /// Whether this is the launcher's own host, which needs no ssh.
    pub is_local: bool,
}

/// One mention of a host.
#[derive(Clone, Default)]
pub struct Entry {
    pub address: Address,
    pub slots: Option<usize>,
    /// Not even `--oversubscribe` goes beyond this.
    pub most: Option<usize>,
}

/// A host that gets an agent.
pub struct Host {
    pub address: Address,
    pub ranks: Vec<usize>,
}

/// How ranks are shared out among the entries.
#[derive(Clone, Copy, Default)]
pub struct Sharing {
    /// It replaces the entries' slots.
    pub per_host: Option<usize>,
    /// Whether the hosts take turns, and are not filled one by one.
    pub by_node: bool,
    pub oversubscribes: bool,
}

impl Address {
    pub fn local() -> Self {
        Self { destination: "localhost".into(), is_local: true, ..Self::default() }
    }

    /// The same for the spellings of a host that can be told without reaching it.
    fn key(&self) -> (String, Option<u16>) {
        let name = if self.is_local { "" } else { self.destination.trim_end_matches('.') };
        (name.to_ascii_lowercase(), self.port)
    }
}

/// The address of each rank.
///
/// An entry without a count has one slot. If none has a count, more ranks are shared out evenly.
pub fn place(entries: &[Entry], ranks: Option<usize>, sharing: Sharing) -> Result<Vec<Address>> {
    let has_counts =
        sharing.per_host.is_some() || entries.iter().any(|entry| entry.slots.is_some());
    let by_host = (sharing.per_host.is_some() || sharing.by_node).then(|| merge(entries));
    let entries = by_host.as_deref().unwrap_or(entries);
    let mut counts: Vec<_> =
        entries.iter().map(|entry| sharing.per_host.or(entry.slots).unwrap_or(1)).collect();
    for (Entry { address, most, .. }, count) in iter::zip(entries, &counts) {
        ensure!(
            most.is_none_or(|most| *count <= most),
            "{count} ranks per host are more than the max_slots of {}: ask for fewer",
            address.destination
        );
    }
    let slots: usize = counts.iter().sum();
    let size = ranks.unwrap_or(slots);
    ensure!(
        size <= MOST_RANKS,
        "the hosts have {slots} slots, and a job has at most {MOST_RANKS} ranks: choose fewer with -n"
    );
    ensure!(
        size <= slots || !has_counts || sharing.oversubscribes,
        "-n {size} is more than the hosts' {slots} slots: start fewer ranks, give the hosts more slots, or pass --oversubscribe"
    );
    let room = iter::zip(entries, &counts)
        .map(|(entry, &count)| entry.most.unwrap_or(size).saturating_sub(count));
    in_turns(room.collect(), size.saturating_sub(slots))
        .into_iter()
        .for_each(|index| counts[index] += 1);
    let order: Vec<_> = match sharing.by_node {
        true => in_turns(counts, size),
        false => counts
            .iter()
            .enumerate()
            .flat_map(|(index, &count)| iter::repeat_n(index, count))
            .take(size)
            .collect(),
    };
    ensure!(
        order.len() == size,
        "-n {size} is more than the hosts' max_slots, {} in all: start fewer ranks",
        order.len()
    );
    Ok(order.into_iter().map(|index| entries[index].address.clone()).collect())
}

/// The slots of `entries` that the ranks at `taken` leave, if any.
pub fn vacancies(entries: &[Entry], taken: &[Address]) -> Option<Vec<Entry>> {
    let mut ranks = HashMap::<_, usize>::new();
    taken.iter().for_each(|address| *ranks.entry(address.key()).or_default() += 1);
    let vacancy = |entry: &Entry| {
        let (ranks, slots) =
            (ranks.entry(entry.address.key()).or_default(), entry.slots.unwrap_or(1));
        let used = slots.min(*ranks);
        *ranks -= used;
        (used < slots).then(|| Entry { slots: Some(slots - used), ..entry.clone() })
    };
    Some(entries.iter().filter_map(vacancy).collect::<Vec<_>>()).filter(|free| !free.is_empty())
}

/// Up to `wanted` indices in rotation, each as often as its `room` allows.
fn in_turns(room: Vec<usize>, wanted: usize) -> Vec<usize> {
    let mut waiting: VecDeque<_> =
        room.into_iter().enumerate().filter(|&(_, room)| room > 0).collect();
    let next = || {
        let (index, room) = waiting.pop_front()?;
        waiting.extend((room > 1).then_some((index, room - 1)));
        Some(index)
    };
    iter::from_fn(next).take(wanted).collect()
}

/// One entry for each host, with all its slots.
fn merge(entries: &[Entry]) -> Vec<Entry> {
    let (mut merged, mut indices) = (Vec::<Entry>::new(), HashMap::new());
    for entry in entries {
        let index = *indices.entry(entry.address.key()).or_insert(merged.len());
        match merged.get_mut(index) {
            Some(first) => {
                first.slots = Some(first.slots.unwrap_or(1) + entry.slots.unwrap_or(1));
                first.most = first.most.zip(entry.most).map(|(one, other)| one + other);
            }
            None => merged.push(entry.clone()),
        }
    }
    merged
}

/// The hosts of the ranks whose addresses these are.
pub fn gather(by_rank: Vec<Address>) -> Result<Vec<Host>> {
    ensure!(
        by_rank.len() <= MOST_RANKS,
        "a job has at most {MOST_RANKS} ranks, not {}: choose fewer with -n",
        by_rank.len()
    );
    let (mut hosts, mut indices) = (Vec::<Host>::new(), HashMap::new());
    for (rank, address) in by_rank.into_iter().enumerate() {
        let index = *indices.entry(address.key()).or_insert(hosts.len());
        match hosts.get_mut(index) {
            Some(host) => host.ranks.push(rank),
            None => hosts.push(Host { address, ranks: vec![rank] }),
        }
    }
    for Host { address, ranks } in &hosts {
        ensure!(
            ranks.len() <= MAX_RANKS,
            "{} would run {} ranks, and a host takes at most {MAX_RANKS}: name more hosts",
            address.destination,
            ranks.len()
        );
    }
    Ok(hosts)
}

/// The name of each rank's host.
pub fn by_rank<'a>(hosts: impl Iterator<Item = &'a Host> + Clone) -> Vec<&'a str> {
    let mut names = vec![""; hosts.clone().map(|host| host.ranks.len()).sum()];
    for host in hosts {
        host.ranks.iter().for_each(|&rank| names[rank] = &host.address.destination);
    }
    names
}
