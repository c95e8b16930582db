//! TCP between hosts that have two links. `tests/slow` runs these.

use std::{
    env,
    process::Command,
    time::{Duration, Instant},
};

use crate::{harness::*, hosts::check_traffic};

/// Beyond the allowance, so that its frames may be overtaken.
const LONG: usize = 32 * MIB;
/// Names the interfaces that the ranks must find their link on.
const RAILS: &str = "CONFORMANCE_RAILS";

/// Gives both hosts an `eth1`, on a switch of its own.
pub fn add_second_link(network: &Network) {
    let outside =
        |line: &str| assert!(Command::new("ip").args(line.split(' ')).status().unwrap().success());
    outside("link add second up type bridge");
    for host in 0..2 {
        network
            .run_on(host, &format!("ip link add eth1 up type veth peer name spare{host} netns 1"));
        outside(&format!("link set spare{host} master second up"));
        network.run_on(host, &format!("ip address add 10.78.0.{}/24 dev eth1", host + 1));
    }
}

fn limit_rates(network: &Network, rates: [&str; 2]) {
    for (host, link) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let rate = rates[link];
        network.run_on(
            host,
            &format!("tc qdisc replace dev eth{link} root tbf rate {rate} burst 64k latency 20ms"),
        );
    }
}

/// What host 0 has sent on each link, by the interfaces' own counters.
fn bytes_sent(network: &Network) -> [usize; 2] {
    let table = network.run_on(0, "cat /proc/net/dev");
    ["eth0:", "eth1:"].map(|name| {
        let counters = table.lines().find_map(|line| line.trim().strip_prefix(name)).unwrap();
        counters.split_whitespace().nth(8).unwrap().parse().unwrap()
    })
}

async fn assert_rails(world: &Comm) -> Result<()> {
    let mut rails = world.route(1 - world.rank()).await?.rails().to_vec();
    rails.sort();
    assert_eq!(rails.join(","), env::var(RAILS).unwrap());
    Ok(())
}

async fn transfer() -> Result<()> {
    let world = rankwire::init().await?;
    let (tx, rx) = world.channel::<[u8]>("long")?;
    assert_rails(&world).await?;
    match world.rank() {
        0 => tx.send(1, &pattern(LONG, 0)).await?,
        _ => assert_pattern(&rx.recv_from(0).await?, LONG, 0),
    }
    check_traffic(&world).await?;
    world.close().await
}

/// Runs [`transfer`], and returns the part of host 0's bytes that took `eth1`.
fn share_of_second_link(network: &Network, variables: &[(&str, &str)]) -> f64 {
    let before = bytes_sent(network);
    network.start(&[0, 1], variables).expect_success(0..2);
    let [first, second] = [0, 1].map(|link| bytes_sent(network)[link] - before[link]);
    assert!(first + second > LONG);
    second as f64 / (first + second) as f64
}

#[test]
#[ignore = "needs root and network namespaces"]
fn each_link_carries_a_share_that_fits_its_rate() {
    as_rank(transfer());
    Network::of(2, |network| {
        add_second_link(network);
        for (rates, verify, expected) in [
            (["200mbit", "200mbit"], "0", 0.35..0.65),
            (["300mbit", "100mbit"], "1", 0.12..0.40),
            (["400mbit", "10mbit"], "0", 0.0..0.08),
            (["10mbit", "400mbit"], "0", 0.92..1.0),
        ] {
            limit_rates(network, rates);
            let share =
                share_of_second_link(network, &[(RAILS, "eth0,eth1"), ("RANKWIRE_VERIFY", verify)]);
            assert!(expected.contains(&share), "eth1 carried {share} at {rates:?}");
        }
    });
}

#[test]
#[ignore = "needs root and network namespaces"]
fn an_interface_that_is_not_allowed_carries_nothing() {
    as_rank(transfer());
    Network::of(2, |network| {
        add_second_link(network);
        let with_only =
            |name| share_of_second_link(network, &[(RAILS, name), ("RANKWIRE_INTERFACES", name)]);
        assert!(with_only("eth0") < 0.001);
        assert!(with_only("eth1") > 0.999);
    });
}

#[test]
#[ignore = "needs root, network namespaces and nftables"]
fn a_link_that_takes_calls_in_one_direction_only_is_used() {
    as_rank(transfer());
    Network::of(2, |network| {
        add_second_link(network);
        for host in 0..2 {
            network.run_on(host, "nft add table inet wall");
            network
                .run_on(host, "nft add chain inet wall in { type filter hook input priority 0 ; }");
            network.run_on(
                host,
                "nft add rule inet wall in iif eth1 tcp flags & (syn|ack) == syn drop",
            );
            let variables = [(RAILS, "eth0,eth1"), ("RANKWIRE_PORTS", "7001-7002")];
            let share = share_of_second_link(network, &variables);
            assert!((0.02..0.98).contains(&share), "eth1 carried {share}");
            network.run_on(host, "nft delete table inet wall");
        }
    });
}

#[test]
#[ignore = "needs root and network namespaces"]
fn addresses_that_only_look_like_a_path_add_no_rail() {
    as_rank(async {
        let world = rankwire::init().await?;
        let start = Instant::now();
        assert_rails(&world).await?;
        // The kernel gives such an address up after 3 s.
        assert!(start.elapsed() < Duration::from_secs(2), "linked after {:?}", start.elapsed());
        check_traffic(&world).await
    });
    Network::of(2, |network| {
        for host in 0..2 {
            network.run_on(host, "ip link add lonely up type veth peer name nowhere");
            network.run_on(host, "ip link set nowhere up");
            network.run_on(host, "ip address add 172.17.0.1/16 dev lonely");
            network.run_on(host, &format!("ip address add 172.18.0.{}/16 dev lonely", host + 1));
            // A second address of the first link is no second path.
            network.run_on(
                host,
                &format!("ip address add 10.79.0.{}/24 dev eth0 label eth0:1", host + 1),
            );
        }
        network.start(&[0, 1], &[(RAILS, "eth0")]).expect_success(0..2);
    });
}

#[test]
#[ignore = "needs root and network namespaces"]
fn a_rank_that_is_killed_in_mid_transfer_is_lost_without_a_timeout() {
    as_rank(async {
        let world = rankwire::builder().peer_timeout(Duration::from_secs(600)).init().await?;
        let mut buffer = vec![1u8; LONG];
        assert_rails(&world).await?;
        world.allreduce(&mut buffer, Max).await?;
        if world.rank() == 1 {
            tokio::spawn(async {
                tokio::time::sleep(Duration::from_millis(5)).await;
                die()
            });
        }
        while world.allreduce(&mut buffer, Max).await.is_ok() {}
        assert_fails(world.barrier().await, ErrorKind::PeerLost, Some(1));
        Ok(())
    });
    Network::of(2, |network| {
        add_second_link(network);
        let mut job = network.start(&[0, 1], &[(RAILS, "eth0,eth1")]);
        job.expect([(0, Ending::SUCCESS), (1, Ending::KILLED)]);
    });
}

#[test]
#[ignore = "needs root and network namespaces"]
fn either_rail_may_go_down_and_is_used_again_when_it_returns() {
    as_rank(async {
        let world = rankwire::builder().peer_timeout(Duration::from_secs(4)).init().await?;
        for (stage, rails) in [("both", 2), ("one", 1), ("both-again", 2)] {
            loop {
                let mut sums = pattern(LONG, 0);
                world.allreduce(&mut sums, Max).await?;
                assert_pattern(&sums, LONG, 0);
                if world
                    .allreduce_value(
                        u8::from(world.route(1 - world.rank()).await?.rails().len() == rails),
                        Min,
                    )
                    .await?
                    == 1
                {
                    break;
                }
            }
            mark(stage);
        }
        world.close().await
    });
    Network::of(2, |network| {
        add_second_link(network);
        for name in ["eth0", "eth1"] {
            let mut job = network.start(&[0, 1], &[]);
            for (stage, state) in [("both", "down"), ("one", "up")] {
                job.until(|job| job.is_marked(stage).then_some(()));
                network.run_on(0, &format!("ip link set {name} {state}"));
            }
            job.expect_success(0..2);
        }
    });
}
