//! Finding this machine among the hosts, by any of its names and addresses.

use std::collections::HashSet;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use super::Entry;

const LOOKUPS_AT_ONCE: usize = 32;
/// A name that takes longer is left to ssh, and the agents then find out that they share a host.
const PATIENCE: Duration = Duration::from_secs(2);

/// Sets `is_local`. An entry with a user or a port asks for ssh, whatever its host.
pub fn mark_this_machine(entries: &mut [Entry]) {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let is_own_address = |ip: IpAddr| {
        ip.to_canonical().is_loopback() || interfaces.iter().any(|it| it.ip() == ip.to_canonical())
    };
    let full_name = rankwire_base::os::host_name().to_ascii_lowercase();
    let own_names = ["localhost", &full_name, full_name.split('.').next().unwrap_or_default()];
    let name_of = |Entry { address, .. }: &Entry| {
        let is_plain = address.port.is_none() && !address.destination.contains('@');
        is_plain.then(|| address.destination.trim_end_matches('.').to_ascii_lowercase())
    };
    let names: HashSet<_> = entries.iter().filter_map(name_of).collect();
    let (mut own, others): (HashSet<_>, _) =
        names.into_iter().partition(|name| own_names.contains(&name.as_str()));
    // A name that several machines answer to is not this one's.
    let is_own = |addresses: &Vec<IpAddr>| {
        !addresses.is_empty() && addresses.iter().copied().all(is_own_address)
    };
    own.extend(look_up(others).filter(|(_, addresses)| is_own(addresses)).map(|(name, _)| name));
    for entry in entries {
        entry.address.is_local = name_of(entry).is_some_and(|name| own.contains(&name));
    }
}

fn look_up(names: HashSet<String>) -> impl Iterator<Item = (String, Vec<IpAddr>)> {
    let (deadline, threads) = (Instant::now() + PATIENCE, names.len().min(LOOKUPS_AT_ONCE));
    let (queue, (answer, answers)) = (Arc::new(Mutex::new(names.into_iter())), mpsc::channel());
    for _ in 0..threads {
        let (queue, answer) = (queue.clone(), answer.clone());
        let _ = thread::Builder::new().spawn(move || {
            let next = || queue.lock().ok()?.next().filter(|_| Instant::now() < deadline);
            while let Some(name) = next() {
                let addresses = (name.as_str(), 0).to_socket_addrs().into_iter().flatten();
                let _ = answer.send((name, addresses.map(|address| address.ip()).collect()));
            }
        });
    }
    std::iter::from_fn(move || {
        answers.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()
    })
}
