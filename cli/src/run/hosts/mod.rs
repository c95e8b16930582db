//! Which ranks run on which host.

mod parse;

use std::net::IpAddr;

use anyhow::{Result, ensure};
use rankwire_core::settings::MOST_RANKS;

pub use self::parse::{read_file, read_list};
use super::limits::MAX_RANKS;

/// One mention of a host.
pub struct Entry {
    /// `host` or `user@host`, as ssh takes it.
    pub destination: String,
    pub slots: Option<usize>,
}

/// A host that gets an agent.
pub struct Host {
    pub destination: String,
    /// Whether this is the launcher's own host, which needs no ssh.
    pub is_local: bool,
    pub ranks: Vec<usize>,
}

impl Host {
    pub fn local(ranks: usize) -> Self {
        Self { destination: "localhost".into(), is_local: true, ranks: (0..ranks).collect() }
    }
}

/// Fills the entries' slots in order, and returns the hosts that get ranks.
///
/// An entry without a count has one slot. If none has a count, more ranks are shared out evenly.
pub fn place(entries: &[Entry], ranks: Option<usize>) -> Result<Vec<Host>> {
    let slots: usize = entries.iter().map(|entry| entry.slots.unwrap_or(1)).sum();
    let size = ranks.unwrap_or(slots);
    ensure!(
        size <= MOST_RANKS,
        "the hosts have {slots} slots, and a job has at most {MOST_RANKS} ranks: choose fewer with -n"
    );
    ensure!(
        size <= slots || entries.iter().all(|entry| entry.slots.is_none()),
        "-n {size} is more than the hosts' {slots} slots: start fewer ranks, or give the hosts more slots"
    );
    let (mut hosts, mut unplaced) = (Vec::<Host>::new(), 0..size);
    let own_name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    for (index, Entry { destination, slots: count }) in entries.iter().enumerate() {
        let even_share = size / slots + usize::from(index < size % slots);
        let count = count.unwrap_or(if size > slots { even_share } else { 1 });
        let ranks: Vec<_> = unplaced.by_ref().take(count).collect();
        let is_local =
            ["localhost", &own_name].iter().any(|own| own.eq_ignore_ascii_case(destination))
                || destination.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let is_same = |host: &&mut Host| {
            host.is_local && is_local || host.destination.eq_ignore_ascii_case(destination)
        };
        match hosts.iter_mut().find(is_same) {
            _ if ranks.is_empty() => break,
            Some(host) => host.ranks.extend(ranks),
            None => hosts.push(Host { destination: destination.clone(), is_local, ranks }),
        }
    }
    for Host { destination, ranks, .. } in &hosts {
        ensure!(
            ranks.len() <= MAX_RANKS,
            "{destination} would run {} ranks, and a host takes at most {MAX_RANKS}: name more hosts",
            ranks.len()
        );
    }
    Ok(hosts)
}

/// The name of each rank's host.
pub fn by_rank(hosts: &[Host]) -> Vec<&str> {
    let mut names = vec![""; hosts.iter().map(|host| host.ranks.len()).sum()];
    for host in hosts {
        host.ranks.iter().for_each(|&rank| names[rank] = &host.destination);
    }
    names
}
