//! Interfaces that two hosts could have used, and did not.

use std::collections::HashMap;

use ipnet::IpNet;

use super::{Found, Kind};
use crate::doctor::host::{Host, Interface};

/// An interface of each host, on one subnet.
struct Path<'a> {
    subnet: IpNet,
    ends: [&'a str; 2],
    /// The host whose `RANKWIRE_INTERFACES` rules it out.
    barred_on: Option<&'a str>,
}

pub(super) fn find(found: &mut Found<'_>) {
    let (survey, mut known) = (found.survey, HashMap::new());
    for pair in survey.pairs() {
        let [Some(one), Some(other)] = pair.map(|rank| survey.host_of(rank)) else { continue };
        // The lower host comes first, so that all pairs of two hosts name a path alike.
        let [near, far] = if one < other { pair } else { [pair[1], pair[0]] };
        let hosts = [one.min(other), one.max(other)];
        let (Some(out), Some(back)) = (survey.way(near, far), survey.way(far, near)) else {
            continue;
        };
        // The rails of other transports are ports, and no interface could help them.
        if one == other || !["tcp", "quic"].contains(&&*out.transport) || out.rails.is_empty() {
            continue;
        }
        let [ours, theirs] = hosts.map(|host| &survey.hosts[host]);
        for path in &*known.entry(hosts).or_insert_with(|| paths(ours, theirs)) {
            let [our_end, their_end] = path.ends;
            if out.rails.iter().any(|rail| rail == our_end)
                || back.rails.iter().any(|rail| rail == their_end)
            {
                continue;
            }
            found.add(Kind::UnusedInterface, pair, our_end, || {
                let detail = format!(
                    "{our_end} on {} and {their_end} on {} share {}, but {} uses only {}",
                    ours.name,
                    theirs.name,
                    path.subnet,
                    out.transport,
                    out.rails.join(", ")
                );
                (detail, remedy(path, &out.transport))
            });
        }
    }
}

fn remedy(path: &Path<'_>, transport: &str) -> String {
    match (path.barred_on, transport) {
        (Some(host), _) => format!("To use it, add it to RANKWIRE_INTERFACES on {host}"),
        (None, "quic") => "QUIC takes one path: name the fastest in RANKWIRE_INTERFACES".into(),
        (None, _) => format!(
            "No connection came about over {}: check its firewall rules, routes and cables",
            path.subnet
        ),
    }
}

fn paths<'a>(ours: &'a Host, theirs: &'a Host) -> Vec<Path<'a>> {
    let has = |host: &Host, ip| {
        host.interfaces.iter().flat_map(|interface| &interface.addresses).any(|own| own.ip == ip)
    };
    // A container bridge has the same address on every host, and leads to none of them.
    let is_private =
        |interface: &Interface, other| interface.outward().any(|own| has(other, own.ip));
    let mut paths = Vec::new();
    for near in ours.interfaces.iter().filter(|near| !is_private(near, theirs)) {
        for far in theirs.interfaces.iter().filter(|far| !is_private(far, ours)) {
            let couples = near.outward().flat_map(|one| far.outward().map(move |two| (one, two)));
            let shared = couples.filter(|(one, two)| one.subnet() == two.subnet());
            if let Some((one, two)) = shared.min_by_key(|(one, two)| !(one.allowed && two.allowed))
            {
                let barred = [(one, ours), (two, theirs)].into_iter().find(|(end, _)| !end.allowed);
                paths.push(Path {
                    subnet: one.subnet(),
                    ends: [&near.name, &far.name],
                    barred_on: barred.map(|(_, host)| &*host.name),
                });
            }
        }
    }
    paths
}
