//! What QUIC must do beyond the cases that every transport runs.

use std::time::Duration;

use crate::{harness::*, hosts::check_traffic};

const ONLY_QUIC: (&str, &str) = ("RANKWIRE_TRANSPORTS", "quic");

on_transports!(traffic, Job::of(3), {
    quic_v6: Transport { name: "quic", ..Transport::TCP_V6 },
});

async fn traffic(world: Comm) -> Result<()> {
    check_traffic(&world).await
}

/// This process's UDP sockets: the address as the kernel prints it, and the port.
#[cfg(target_os = "linux")]
fn udp_sockets() -> Vec<(String, u16)> {
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap();
    let ours: Vec<_> =
        descriptors.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok()).collect();
    let tables =
        ["udp", "udp6"].map(|name| std::fs::read_to_string(format!("/proc/net/{name}")).unwrap());
    let sockets = tables.iter().flat_map(|table| table.lines().skip(1)).filter_map(|row| {
        let fields: Vec<_> = row.split_whitespace().collect();
        let ((address, port), socket) =
            (fields[1].split_once(':')?, format!("socket:[{}]", fields[9]));
        let is_ours = ours.iter().any(|target| target.as_os_str() == &*socket);
        is_ours.then(|| (address.to_owned(), u16::from_str_radix(port, 16).unwrap()))
    });
    sockets.collect()
}

#[cfg(target_os = "linux")]
#[test]
fn a_rank_opens_one_port_for_all_its_peers_and_only_if_it_needs_one() {
    as_rank(async {
        let world = rankwire::init().await?;
        check_traffic(&world).await?;
        meet(&world, "linked");
        let (sockets, loopback) = (udp_sockets(), u32::from_ne_bytes([127, 0, 0, 1]));
        assert_eq!(sockets.len(), usize::from(transport_under_test() == "quic"), "{sockets:?}");
        for (address, port) in sockets {
            assert_eq!(address, format!("{loopback:08X}"));
            assert!((21_300..=21_399).contains(&port), "port {port}");
        }
        meet(&world, "checked");
        world.close().await
    });
    for allowed in ["quic", "tcp,quic"] {
        let mut job = Processes::of(3);
        let variables = [(ONLY_QUIC.0, allowed), ("RANKWIRE_PORTS", "21300-21399")];
        let ranks = [0, 1, 2].map(|rank| job.start(rank, &variables));
        job.expect_success(ranks);
    }
}

async fn check_traffic_over_quic() -> Result<()> {
    let world = rankwire::init().await?;
    check_traffic(&world).await?;
    let route = world.route(world.rank() ^ 1).await?;
    assert_eq!((route.transport(), route.rails()), ("quic", &["eth0".to_owned()][..]));
    meet(&world, "checked");
    world.close().await
}

#[test]
#[ignore = "needs root, network namespaces and nftables"]
fn two_lost_packets_in_a_hundred_change_no_result_in_either_family() {
    as_rank(check_traffic_over_quic());
    Network::of(2, |network| {
        network.drop_packets("meta l4proto udp numgen random mod 100 < 2");
        for host in 0..2 {
            // Or the kernel would pass whole runs of packets along, to be dropped together.
            network.run_on(host, "ip link set eth0 gso_max_segs 1");
            network.run_on(host, &format!("ip address add fd77::{}/64 dev eth0 nodad", host + 1));
        }
        for subnet in ["10.77.0.0/24", "fd77::/64"] {
            let before = network.dropped_packets();
            network
                .start(&[0, 1, 0, 1], &[ONLY_QUIC, ("RANKWIRE_INTERFACES", subnet)])
                .expect_success(0..4);
            assert!(network.dropped_packets() > before + 100);
        }
    });
}

#[test]
#[ignore = "needs root, network namespaces and nftables"]
fn a_firewall_that_lets_in_only_replies_is_passed_from_either_side() {
    as_rank(async {
        let world = rankwire::init().await?;
        // The rank that sends first dials.
        if world.rank().to_string() != std::env::var("DIALER").unwrap() {
            await_mark("dialled");
        }
        assert_eq!(world.route(1 - world.rank()).await?.transport(), "quic");
        mark("dialled");
        check_traffic(&world).await
    });
    Network::of(2, |network| {
        network.run_on(0, "nft add table inet wall");
        network.run_on(0, "nft add chain inet wall in { type filter hook input priority 0 ; }");
        network.run_on(0, "nft add rule inet wall in meta l4proto udp ct state new drop");
        for dialer in ["0", "1"] {
            network.start(&[0, 1], &[ONLY_QUIC, ("DIALER", dialer)]).expect_success(0..2);
        }
    });
}

/// Heartbeats have a stream of their own, so they must not hide that the bulk's is stuck.
#[test]
#[ignore = "needs root, network namespaces and nftables"]
fn a_link_whose_large_packets_vanish_is_named_as_stalled() {
    as_rank(async {
        let world = rankwire::builder().peer_timeout(Duration::from_secs(2)).init().await?;
        world.barrier().await?;
        mark(&format!("linked-{}", world.rank()));
        await_mark("dropping");
        let outcome = world.allreduce(&mut vec![1u8; 8 * MIB], Sum).await;
        assert_says(&assert_fails(outcome, ErrorKind::Transport, None), &["quic link", "stalled"]);
        meet(&world, "told");
        Ok(())
    });
    Network::of(2, |network| {
        let mut job = network.start(&[0, 1], &[ONLY_QUIC]);
        job.until(|job| (job.is_marked("linked-0") && job.is_marked("linked-1")).then_some(()));
        network.drop_packets("meta l4proto udp meta length > 1000");
        job.mark("dropping");
        job.expect_success(0..2);
    });
}
