use ipnet::IpNet;

use super::*;
use crate::doctor::{
    host::{Address, Host, Interface, State},
    survey::{Link, Links, Rank, Timing, Way},
};

/// A job to spoil. At first it has shared memory within hosts, TCP on `eth0` between, and no problem.
struct Cluster {
    placement: Vec<usize>,
    hosts: Vec<Host>,
    links: Vec<Vec<Link>>,
    timings: Vec<BTreeMap<usize, Timing>>,
}

impl Cluster {
    fn new(placement: &[usize]) -> Self {
        let host = |index| Host { name: format!("h{index}"), ..Host::default() };
        let between = |from: usize, to: usize| {
            let (transport, rails, latency_us, bandwidth_gbs) =
                match placement[from] == placement[to] {
                    true => ("shm", vec![], 0.2, 12.0),
                    false => ("tcp", vec!["eth0".into()], 20.0, 1.0),
                };
            let way =
                Way { transport: transport.into(), rails, is_in_the_clear: false, fallback: None };
            (Ok(way), (to, Timing { latency_us, bandwidth_gbs }))
        };
        let ranks = 0..placement.len();
        let rows = ranks.clone().map(|from| ranks.clone().map(|to| between(from, to)).unzip());
        let (links, mut timings): (_, Vec<BTreeMap<_, _>>) = rows.unzip();
        ranks.for_each(|rank| _ = timings[rank].remove(&rank));
        let hosts = (0..=*placement.iter().max().unwrap()).map(host).collect();
        let mut cluster = Self { placement: placement.into(), hosts, links, timings };
        for host in 0..cluster.hosts.len() {
            cluster.plug(host, "eth0", &format!("10.0.0.{}/24", host + 1));
        }
        cluster
    }

    fn plug(&mut self, host: usize, name: &str, address: &str) -> &mut Interface {
        let address: IpNet = address.parse().unwrap();
        self.hosts[host].interfaces.push(Interface {
            name: name.into(),
            state: State::Up,
            addresses: vec![Address {
                ip: address.addr(),
                prefix: address.prefix_len(),
                allowed: true,
            }],
            mtu: None,
            speed_mbits: None,
        });
        self.hosts[host].interfaces.last_mut().unwrap()
    }

    fn timing(&mut self, from: usize, to: usize) -> &mut Timing {
        self.timings[from].get_mut(&to).unwrap()
    }

    fn change_ways(&mut self, change: impl Fn(&mut Way)) {
        self.links.iter_mut().flatten().flatten().for_each(change);
    }

    fn survey(&self) -> Survey {
        let ranks = self.placement.iter().enumerate().map(|(rank, &host)| {
            Some(Rank { host, links: Links::new(&self.links[rank], self.timings[rank].clone()) })
        });
        Survey { hosts: self.hosts.clone(), ranks: ranks.collect() }
    }

    #[track_caller]
    fn expect(&self, expected: &[(Kind, &[[usize; 2]])]) -> Vec<Problem> {
        let problems = problems(&self.survey());
        let found: Vec<_> = problems.iter().map(|found| (found.kind, &*found.pairs)).collect();
        assert_eq!(found, expected, "{problems:#?}");
        problems
    }
}

#[test]
fn links_are_compared_only_with_their_like() {
    let mut cluster = Cluster::new(&[0, 0, 0, 0, 1]);
    cluster.expect(&[]);
    // TCP within a host is far faster than between two.
    cluster.change_ways(|way| way.transport = "tcp".into());
    cluster.expect(&[]);
}

#[test]
fn one_slow_direction_is_flagged_beyond_a_factor_of_four() {
    let mut cluster = Cluster::new(&[0, 1, 2]);
    cluster.timing(2, 1).bandwidth_gbs = 0.26;
    cluster.expect(&[]);
    cluster.timing(2, 1).bandwidth_gbs = 0.24;
    let problems = cluster.expect(&[(Kind::Slow, &[[1, 2]])]);
    assert_eq!(
        problems[0].detail,
        "tcp from rank 2 on h2 to rank 1 on h1 moves 0.240 GB/s, against 1.00 for its like"
    );
    assert!(is_sound(&problems));
}

#[test]
fn a_slow_host_is_flagged_though_it_spoils_most_links() {
    let mut cluster = Cluster::new(&[0, 1, 2]);
    for [from, to] in [[0, 2], [2, 0], [1, 2], [2, 1]] {
        cluster.timing(from, to).bandwidth_gbs = 0.1;
    }
    cluster.expect(&[(Kind::Slow, &[[0, 2]]), (Kind::Slow, &[[1, 2]])]);
}

#[test]
fn one_fast_link_does_not_make_the_rest_slow() {
    let mut cluster = Cluster::new(&[0, 1, 2, 3]);
    for [from, to] in [[0, 1], [1, 0]] {
        *cluster.timing(from, to) = Timing { latency_us: 1.0, bandwidth_gbs: 10.0 };
    }
    cluster.expect(&[]);
}

#[test]
fn latency_is_flagged_only_if_it_is_long_too() {
    let mut cluster = Cluster::new(&[0, 0, 0, 1]);
    cluster.timing(0, 1).latency_us = 50.0;
    cluster.timing(1, 3).latency_us = 500.0;
    cluster.expect(&[(Kind::Slow, &[[1, 3]])]);
}

#[test]
fn every_two_hosts_are_timed_again_before_any_twice() {
    let mut cluster = Cluster::new(&[0, 0, 1, 2]);
    for [from, to] in [[0, 2], [1, 2], [3, 2]] {
        cluster.timing(from, to).bandwidth_gbs = 0.1;
    }
    assert_eq!(slow_pairs(&cluster.survey()), [[0, 2], [2, 3], [1, 2]]);
}

fn with_two_networks() -> Cluster {
    let mut cluster = Cluster::new(&[0, 1, 0]);
    cluster.plug(0, "eth1", "10.1.0.1/24");
    cluster.plug(1, "ib0", "10.1.0.2/24");
    cluster
}

#[test]
fn an_unused_interface_gets_the_remedy_for_its_cause() {
    let mut cluster = with_two_networks();
    let unused =
        |cluster: &Cluster| cluster.expect(&[(Kind::UnusedInterface, &[[0, 1], [1, 2]])]).remove(0);
    assert_eq!(
        unused(&cluster).detail,
        "eth1 on h0 and ib0 on h1 share 10.1.0.0/24, but tcp uses only eth0"
    );
    assert!(unused(&cluster).remedy.contains("firewall"));
    cluster.change_ways(|way| way.transport = "quic".into());
    assert!(unused(&cluster).remedy.contains("QUIC takes one path"));
    cluster.hosts[1].interfaces[1].addresses[0].allowed = false;
    assert!(unused(&cluster).remedy.contains("RANKWIRE_INTERFACES on h1"));
}

#[test]
fn interfaces_in_use_or_of_no_use_are_not_flagged() {
    let mut cluster = with_two_networks();
    cluster.change_ways(|way| way.rails.extend(["eth1".into(), "ib0".into()]));
    cluster.expect(&[]);

    let mut cluster = with_two_networks();
    cluster
        .change_ways(|way| (way.transport, way.rails) = ("rdma".into(), vec!["mlx5_0:1".into()]));
    cluster.timings.iter_mut().for_each(BTreeMap::clear);
    cluster.expect(&[]);

    let mut cluster = Cluster::new(&[0, 1]);
    for host in 0..2 {
        cluster.plug(host, "lo", &format!("127.0.0.{}/8", host + 1));
        cluster.plug(host, "docker0", "172.17.0.1/16");
        cluster.plug(host, "local", &format!("fe80::{}/64", host + 1));
        cluster.plug(host, "apart", &format!("10.{}.0.1/24", host + 5));
        let unplugged = cluster.plug(host, "unplugged", &format!("10.9.0.{}/24", host + 1));
        unplugged.state = [State::Up, State::NoCarrier][host];
    }
    // Its only partner is busy with `eth0`.
    cluster.plug(0, "twin", "10.0.0.77/24");
    cluster.expect(&[]);
}

#[test]
fn either_end_can_call_a_pair_broken_and_only_that_fails() {
    let mut cluster = Cluster::new(&[0, 0, 1]);
    cluster.links[0][1].as_mut().unwrap().fallback = Some("not rdma".into());
    assert!(is_sound(&cluster.expect(&[(Kind::Fallback, &[[0, 1]])])));
    cluster.links[2][0] = Err("no way".into());
    cluster.links[1][2] = Err("no way".into());
    let problems =
        cluster.expect(&[(Kind::Broken, &[[0, 2], [1, 2]]), (Kind::Fallback, &[[0, 1]])]);
    assert!(!is_sound(&problems));
}

#[test]
fn a_rank_without_results_is_a_failure() {
    let mut survey = Cluster::new(&[0, 0, 1]).survey();
    survey.ranks[1] = None;
    let problems = problems(&survey);
    assert_eq!(problems[0].detail, "no results came from rank 1, by any way");
    assert!(!is_sound(&problems));
}
