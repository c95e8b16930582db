//! Choosing which ports of two ranks to connect, and by which of their addresses.

use serde::{Deserialize, Serialize};

use crate::ports::{Gid, Port, Protocol};

/// The most connections in one link.
pub const MOST_RAILS: usize = 8;

/// Two ports, by their places in the dialer's and the listener's lists, and a GID of each.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Pairing {
    pub ports: [usize; 2],
    pub gids: [Gid; 2],
}

/// How unlikely two addresses are to reach each other well. Lower is better.
fn distance(a: &Gid, b: &Gid) -> Option<u8> {
    let family = |gid: &Gid| {
        (gid.protocol, gid.address.to_ipv4_mapped().is_some(), gid.address.is_unicast_link_local())
    };
    let shared_bits = (a.address.to_bits() ^ b.address.to_bits()).leading_zeros();
    let same_subnet = shared_bits >= a.prefix.max(b.prefix).into();
    Some(match (family(a), same_subnet) {
        _ if family(a) != family(b) => return None,
        ((Protocol::InfiniBand, ..), true) | ((Protocol::Opaque, ..), _) => 0,
        ((Protocol::InfiniBand, ..), false) => return None,
        ((Protocol::RoceV2, true, _), true) => 1,
        ((Protocol::RoceV2, false, false), true) => 2,
        ((Protocol::RoceV2, true, _), false) => 3,
        ((Protocol::RoceV2, false, false), false) => 4,
        // Every link has the same link-local subnet, and version 1 crosses no router.
        ((Protocol::RoceV2, false, true), _) => 5,
        ((Protocol::RoceV1, ..), true) => 6,
        ((Protocol::RoceV1, ..), false) => return None,
    })
}

/// Gives every port a partner if it can have one. The first pairing is the best for small messages.
pub fn pair(dialer: &[Port], listener: &[Port]) -> Vec<Pairing> {
    let mut candidates = Vec::new();
    for (i, a) in dialer.iter().enumerate() {
        for (j, b) in listener.iter().enumerate().filter(|(_, b)| b.provider == a.provider) {
            let gids = a.gids.iter().flat_map(|a| b.gids.iter().map(move |b| [*a, *b]));
            let rated = gids.filter_map(|gids| Some((distance(&gids[0], &gids[1])?, gids)));
            if let Some((distance, gids)) = rated.min_by_key(|(distance, _)| *distance) {
                // Where each rail has its own switches, ports of one name are on the same rail.
                candidates.push(((distance, a.name != b.name), Pairing { ports: [i, j], gids }));
            }
        }
    }
    candidates.sort_by_key(|(rating, _)| *rating);

    let mut chosen: Vec<Pairing> = Vec::new();
    // Ports that are both free come first. Then one that is left over shares a partner.
    for most_in_use in [0, 1] {
        for (_, candidate) in &candidates {
            let in_use =
                |end: &usize| chosen.iter().any(|it| it.ports[*end] == candidate.ports[*end]);
            if [0, 1].into_iter().filter(in_use).count() <= most_in_use {
                chosen.push(*candidate);
            }
        }
    }
    chosen.sort_by_key(|Pairing { ports: [i, j], .. }| {
        let (a, b) = (&dialer[*i], &listener[*j]);
        (u8::from(!a.is_near) + u8::from(!b.is_near), u32::MAX - a.megabits.min(b.megabits))
    });
    chosen.truncate(MOST_RAILS);
    chosen
}

#[cfg(test)]
mod tests {
    use super::{Protocol::*, *};

    fn port(name: &str, gids: &[(&str, u8, Protocol)]) -> Port {
        let gids = gids.iter().zip(0..).map(|(&(address, prefix, protocol), index)| Gid {
            index,
            address: address.parse().unwrap(),
            prefix,
            protocol,
        });
        Port {
            name: name.into(),
            number: 1,
            lid: 0,
            needs_routing_header: true,
            gids: gids.collect(),
            mtu: 4096,
            megabits: 100_000,
            read_depth: 16,
            is_near: true,
            ..Port::default()
        }
    }

    fn roce(name: &str, ip: &str) -> Port {
        port(name, &[("fe80::1", 64, RoceV2), (&format!("::ffff:{ip}"), 120, RoceV2)])
    }

    fn ports(dialer: &[Port], listener: &[Port]) -> Vec<[usize; 2]> {
        pair(dialer, listener).iter().map(|pairing| pairing.ports).collect()
    }

    #[test]
    fn a_gid_is_chosen_by_type_and_address_whatever_its_index() {
        let (local, a, b) = ("fe80::1", "::ffff:192.0.2.1", "::ffff:192.0.2.2");
        let ours = [(local, 64, RoceV1), (local, 64, RoceV2), (a, 120, RoceV1), (a, 120, RoceV2)];
        let theirs = [("::ffff:198.51.100.2", 120, RoceV2), (b, 120, RoceV2), (b, 120, RoceV1)];
        let chosen = pair(&[port("a", &ours)], &[port("a", &theirs)]);
        assert_eq!(chosen[0].gids.map(|gid| gid.index), [3, 1]);
    }

    #[test]
    fn subnets_count_for_more_than_names() {
        let ours = [roce("a", "192.0.2.1"), roce("b", "198.51.100.1")];
        let theirs = [roce("a", "198.51.100.2"), roce("b", "192.0.2.2")];
        assert_eq!(ports(&ours, &theirs), [[0, 1], [1, 0]]);
    }

    #[test]
    fn the_nearest_ports_come_first() {
        let far = Port { is_near: false, ..roce("a", "192.0.2.1") };
        let theirs = [roce("a", "192.0.2.2"), roce("b", "198.51.100.2")];
        assert_eq!(ports(&[far, roce("b", "198.51.100.1")], &theirs), [[1, 1], [0, 0]]);
    }

    #[test]
    fn a_port_that_is_left_over_shares_a_partner() {
        let ours = [roce("a", "192.0.2.1"), roce("b", "192.0.2.3")];
        assert_eq!(ports(&ours, &[roce("b", "192.0.2.2")]), [[1, 0], [0, 0]]);
    }

    #[test]
    fn different_fabrics_are_not_paired() {
        let ours = [port("a", &[("fe80::1", 64, InfiniBand)])];
        let other_subnet = port("a", &[("fec0::2", 64, InfiniBand)]);
        assert!(ports(&ours, &[roce("a", "192.0.2.2"), other_subnet]).is_empty());
        assert_eq!(ports(&ours, &[port("b", &[("fe80::2", 64, InfiniBand)])]), [[0, 0]]);
    }
}
