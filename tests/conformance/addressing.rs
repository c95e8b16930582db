//! Hosts whose names and addresses mislead. `tests/slow` runs these.

use std::{fs, thread, time::Duration};

use crate::harness::*;

const PLACEMENT: [usize; 4] = [0, 1, 0, 1];

/// Links every pair, each of which must use shared memory exactly if it is on one host.
async fn check_all_pairs() -> Result<()> {
    let world = rankwire::init().await?;
    for peer in (0..world.size()).filter(|&peer| peer != world.rank()) {
        let route = world.route(peer).await?;
        let is_near = PLACEMENT[peer] == PLACEMENT[world.rank()];
        assert_eq!(route.transport(), if is_near { "shm" } else { "tcp" }, "to {peer}: {route}");
        assert!(!route.is_fallback(), "{route}");
        if !is_near {
            assert_says(&route, &["not shm, because", "different hosts"]);
        }
    }
    assert_eq!(world.allreduce_value(1, Sum).await?, 4);
    assert_eq!(world.split_by_host().await?.size(), 2);
    world.close().await
}

fn run_with_root(network: &Network, root: &str, variables: &[(&str, &str)]) {
    let mut job = Processes::of(PLACEMENT.len());
    for (rank, host) in PLACEMENT.into_iter().enumerate() {
        let variables = [variables, &[("RANKWIRE_ROOT", root)]].concat();
        network.start_rank(&mut job, host, rank, &[], &variables);
    }
    job.expect_success(0..PLACEMENT.len());
}

/// Starts a rank that looks names up in `hosts-<host>` in the job's folder, and nowhere else.
fn start_with_names(network: &Network, job: &mut Processes, rank: usize) {
    let path = |name: &str| job.folder().join(name).to_str().unwrap().to_owned();
    let (names, sources) = (path(&format!("hosts-{}", PLACEMENT[rank])), path("nsswitch"));
    if !job.is_marked("nsswitch") {
        fs::write(&sources, "hosts: files\n").unwrap();
    }
    let wrapper =
        [with_mounted(&names, "/etc/hosts"), with_mounted(&sources, "/etc/nsswitch.conf")];
    let root = [("RANKWIRE_ROOT", "host0:7000")];
    network.start_rank(job, PLACEMENT[rank], rank, &wrapper.concat(), &root);
}

fn write_names(job: &Processes, host: usize, names: &str) {
    fs::write(job.folder().join(format!("hosts-{host}")), names).unwrap();
}

#[test]
#[ignore = "needs root and network namespaces"]
fn hosts_whose_own_names_resolve_to_loopback_need_no_settings() {
    as_rank(check_all_pairs());
    Network::of(2, |network| {
        let mut job = Processes::of(4);
        write_names(&job, 0, "127.0.1.1 host0\n10.77.0.2 host1\n");
        write_names(&job, 1, "127.0.1.1 host1\n10.77.0.1 host0\n");
        (0..4).for_each(|rank| start_with_names(network, &mut job, rank));
        job.expect_success(0..4);
    });
}

#[test]
#[ignore = "needs root and network namespaces"]
fn hosts_keep_trying_a_root_whose_name_does_not_resolve_at_first() {
    as_rank(async {
        mark(&format!("started-{}", std::env::var("RANKWIRE_RANK").unwrap()));
        check_all_pairs().await
    });
    Network::of(2, |network| {
        let mut job = Processes::of(4);
        (0..2).for_each(|host| write_names(&job, host, "127.0.0.1 localhost\n"));
        for rank in 1..4 {
            start_with_names(network, &mut job, rank);
            job.until(|job| job.is_marked(&format!("started-{rank}")).then_some(()));
        }
        thread::sleep(Duration::from_millis(500));
        (0..2).for_each(|host| write_names(&job, host, "10.77.0.1 host0\n"));
        start_with_names(network, &mut job, 0);
        job.expect_success(0..4);
    });
}

/// With so few ports, the bridge's address leads to another rank of the job on the caller's own host.
/// Another address swallows its calls, and tried in turn it would outlast the test's time limit.
#[test]
#[ignore = "needs root, network namespaces and nftables"]
fn hosts_with_one_and_the_same_bridge_address_race_their_candidates() {
    as_rank(check_all_pairs());
    Network::of(2, |network| {
        for host in 0..2 {
            let own = host + 1;
            for line in [
                "ip link add docker0 up type bridge",
                "ip address add 172.17.0.1/16 dev docker0",
                "ip link add real up type bridge",
                "ip address flush dev eth0",
                "ip link set eth0 master real",
                &format!("ip address add 10.66.0.{own}/24 dev real"),
                &format!("ip address add 10.77.0.{own}/24 dev real"),
                "nft add table inet decoy",
                "nft add chain inet decoy in { type filter hook input priority 0 ; }",
                "nft add rule inet decoy in ip daddr 10.66.0.0/24 drop",
            ] {
                network.run_on(host, line);
            }
            let listed = network.run_on(host, "ip -4 -oneline address");
            assert!(listed.find("172.17.0.1").unwrap() < listed.find("10.77.0").unwrap());
        }
        let variables = [("RANKWIRE_PORTS", "7001-7002"), ("RANKWIRE_PEER_TIMEOUT", "10m")];
        run_with_root(network, "10.77.0.1:7000", &variables);
    });
}

fn add_ipv6(network: &Network, host: usize) {
    network.run_on(host, &format!("ip address add fd77::{}/64 dev eth0 nodad", host + 1));
}

fn remove_ipv4(network: &Network, host: usize) {
    network.run_on(host, "ip -4 address flush dev eth0");
    network.run_on(host, "ip -4 address flush dev lo");
}

fn disable_ipv6(network: &Network, host: usize) {
    network.run_on(host, "sysctl -w net.ipv6.conf.all.disable_ipv6=1");
}

#[test]
#[ignore = "needs root and network namespaces"]
fn hosts_use_any_address_family_that_both_have() {
    as_rank(check_all_pairs());
    Network::of(2, |network| {
        eprintln!("one host has both families, and the other has IPv6 disabled");
        add_ipv6(network, 0);
        disable_ipv6(network, 1);
        run_with_root(network, "10.77.0.1:7000", &[]);

        eprintln!("both have IPv6 disabled");
        disable_ipv6(network, 0);
        run_with_root(network, "10.77.0.1:7001", &[]);

        eprintln!("one has both, and the other only IPv6");
        for host in 0..2 {
            network.run_on(host, "sysctl -w net.ipv6.conf.all.disable_ipv6=0");
            add_ipv6(network, host);
        }
        remove_ipv4(network, 1);
        run_with_root(network, "[fd77::1]:7002", &[]);

        eprintln!("both have only IPv6");
        remove_ipv4(network, 0);
        run_with_root(network, "[fd77::1]:7003", &[]);

        eprintln!("both list link-local addresses first, which lead nowhere");
        for host in 0..2 {
            network.run_on(host, &format!("ip address add fe80::{}/64 dev lo", host + 1));
            network.run_on(host, &format!("ip address add 169.254.77.{}/32 dev lo", host + 1));
        }
        run_with_root(network, "[fd77::1]:7004", &[]);
    });
}

#[test]
#[ignore = "needs root and network namespaces"]
fn hosts_with_no_address_family_in_common_list_both_sets() {
    as_rank(async {
        let world = rankwire::init().await?;
        if world.rank() > 0 {
            let peer = 3 - world.rank();
            let error = assert_fails(world.route(peer).await, ErrorKind::Transport, Some(peer));
            assert_says(&error, &["host1 has 10.77.0.2", "host2 has fd77::3"]);
        }
        meet(&world, "told");
        Ok(())
    });
    Network::of(3, |network| {
        [0, 2].into_iter().for_each(|host| add_ipv6(network, host));
        disable_ipv6(network, 1);
        remove_ipv4(network, 2);
        let mut job = Processes::of(3);
        for (rank, root) in
            ["[fd77::1]:7000", "10.77.0.1:7000", "[fd77::1]:7000"].iter().enumerate()
        {
            network.start_rank(&mut job, rank, rank, &[], &[("RANKWIRE_ROOT", root)]);
        }
        job.expect_success(0..3);
    });
}

#[test]
#[ignore = "needs root and network namespaces"]
fn hosts_are_told_apart_whatever_their_names() {
    as_rank(check_all_pairs());
    const NAMING: &str = r#"hostname "$1" && shift && exec "$@""#;
    Network::of(2, |network| {
        for names in [["twin"; 4], ["one", "two", "three", "four"]] {
            for hides_proc in [false, true] {
                let (mut job, empty) = (Processes::of(4), tempfile::tempdir().unwrap());
                let hiding = with_mounted(empty.path().to_str().unwrap(), "/proc");
                for (rank, host) in PLACEMENT.into_iter().enumerate() {
                    let naming = ["unshare", "--uts", "sh", "-c", NAMING, "sh", names[rank]];
                    let wrapper = [&naming[..], if hides_proc { &hiding } else { &[] }].concat();
                    network.start_rank(&mut job, host, rank, &wrapper, &[]);
                }
                job.expect_success(0..4);
            }
        }
    });
}

/// Each host has a rank 0, and each of those can open the root's port.
#[test]
#[ignore = "needs root and network namespaces"]
fn hosts_that_each_number_their_ranks_from_zero_name_both_claimants() {
    as_rank(join_and_sum());
    Network::of(2, |network| {
        let mut job = Processes::of(4);
        for (host, rank) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            network.start_rank(&mut job, host, rank, &[], &[]);
        }
        for process in 0..4 {
            job.expect_error(process, &["[Join]", "both claim rank", "on host0", "on host1"]);
        }
    });
}
