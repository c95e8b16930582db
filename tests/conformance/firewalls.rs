//! Hosts that drop inbound traffic. `tests/slow` runs these.

use std::{thread, time::Duration};

use rankwire_base::settings::Variables;
use rankwire_core::{bootstrap::observe, survey::Sighting};

use crate::{harness::*, hosts::check_traffic};

const PLACEMENT: [usize; 7] = [0, 0, 1, 1, 2, 1, 0];
/// Longer than the test's time limit, so nothing may wait for a call to time out.
const PATIENT: [(&str, &str); 1] = [("RANKWIRE_PEER_TIMEOUT", "10m")];

/// From now on, `host` takes no connection from other hosts, but on the root's port.
fn wall(network: &Network, host: usize, verdict: &str) {
    const NEW_CALLS: &str = "tcp dport != 7000 tcp flags syn / syn,ack";
    for line in [
        "nft add table inet wall",
        "nft add chain inet wall in { type filter hook input priority 0 ; }",
        &format!("nft add rule inet wall in iif eth0 {NEW_CALLS} counter {verdict}"),
    ] {
        network.run_on(host, line);
    }
}

/// Runs the job with each of two hosts walled in turn, one of them rank 0's.
fn with_each_wall(verdict: &str, run: impl Fn(&Network)) {
    Network::of(3, |network| {
        for host in [1, 0] {
            eprintln!("host {host} is walled");
            wall(network, host, verdict);
            run(network);
            let rules = network.run_on(host, "nft list table inet wall");
            assert!(!rules.contains("packets 0 "), "no call met the wall: {rules}");
            network.run_on(host, "nft delete table inet wall");
        }
    });
}

fn run_without_warnings(network: &Network, variables: &[(&str, &str)]) {
    let mut job = network.start(&PLACEMENT, variables);
    job.expect_success(0..PLACEMENT.len());
    for output in (0..PLACEMENT.len()).map(|process| job.output(process)) {
        assert!(!output.contains("WARN"), "{output}");
    }
}

/// Ranks take turns, so that each pair is asked for by one end alone.
async fn link_in_turns() -> Result<()> {
    let world = rankwire::init().await?;
    for caller in [4, 0, 3, 1, 2, 5, 6] {
        for peer in (0..world.size()).filter(|_| caller == world.rank()) {
            world.route(peer).await?;
        }
        meet(&world, &format!("turn-{caller}"));
    }
    check_traffic(&world).await?;
    world.close().await
}

#[test]
#[ignore = "needs root, network namespaces and nftables"]
fn hosts_that_drop_inbound_calls_call_back() {
    as_rank(link_in_turns());
    with_each_wall("drop", |network| run_without_warnings(network, &PATIENT));
}

#[test]
#[ignore = "needs root, network namespaces and nftables"]
fn hosts_that_reject_inbound_calls_call_back() {
    as_rank(link_in_turns());
    with_each_wall("reject with tcp reset", |network| run_without_warnings(network, &PATIENT));
}

#[test]
#[ignore = "needs root, network namespaces and nftables"]
fn hosts_behind_a_one_way_firewall_answer_heartbeats_and_surveys() {
    as_rank(async {
        let world = rankwire::init().await?;
        thread::sleep(Duration::from_secs(3));
        if world.rank() == 0 {
            let survey = observe(&Variables::from_environment()).await?;
            let is_running = |sighting| matches!(sighting, &Sighting::Running(_));
            assert!(survey.ranks.iter().all(is_running), "{}", survey.explain());
        }
        assert_eq!(world.allreduce_value(1, Sum).await?, PLACEMENT.len());
        world.close().await
    });
    with_each_wall("drop", |network| {
        run_without_warnings(network, &[("RANKWIRE_PEER_TIMEOUT", "2s")])
    });
}

/// Behind a firewall, a rank that has gone is as silent as one that is there.
#[test]
#[ignore = "needs root, network namespaces and nftables"]
fn hosts_behind_a_one_way_firewall_tell_who_left_from_who_died() {
    as_rank(async {
        let world = rankwire::init().await?;
        match world.rank() {
            1 | 2 => return world.close().await,
            3 | 6 => {
                ["ended-1", "ended-2"].into_iter().for_each(await_mark);
                die();
            }
            _ => ["ended-3", "ended-6"].into_iter().for_each(await_mark),
        }
        let (_tx, rx) = world.channel::<u8>("silence")?;
        for peer in [1, 2] {
            assert_fails(rx.recv_from(peer).await, ErrorKind::Closed, Some(peer));
        }
        for peer in [3, 6] {
            assert_fails(rx.recv_from(peer).await, ErrorKind::PeerLost, Some(peer));
        }
        world.close().await
    });
    with_each_wall("drop", |network| {
        let ending = |rank| if [3, 6].contains(&rank) { Ending::KILLED } else { Ending::SUCCESS };
        network.start(&PLACEMENT, &PATIENT).expect((0..7).map(|rank| (rank, ending(rank))));
    });
}

#[test]
#[ignore = "needs root, network namespaces and nftables"]
fn hosts_with_a_firewall_both_ways_name_all_that_was_tried() {
    as_rank(async {
        let world = rankwire::init().await?;
        if world.rank() > 0 {
            let peer = 3 - world.rank();
            let error = assert_fails(world.route(peer).await, ErrorKind::PeerLost, Some(peer));
            let own = peer + 1;
            let tried = [77, 88].map(|net| format!("10.{net}.0.{own}:7100: timed out"));
            assert_says(&error, &["rank 1 on host1", "rank 2 on host2", &tried[0], &tried[1]]);
            assert_says(&error, &["firewall", "RANKWIRE_PORTS"]);
        }
        meet(&world, "told");
        Ok(())
    });
    Network::of(3, |network| {
        for host in [1, 2] {
            network.run_on(host, &format!("ip address add 10.88.0.{}/24 dev eth0", host + 1));
            wall(network, host, "drop");
        }
        let variables = [("RANKWIRE_PEER_TIMEOUT", "2s"), ("RANKWIRE_PORTS", "7100")];
        network.start(&[0, 1, 2], &variables).expect_success(0..3);
    });
}

#[test]
#[ignore = "needs root, network namespaces and nftables"]
fn hosts_that_refuse_each_others_calls_are_not_taken_for_dead() {
    as_rank(async {
        let world = rankwire::init().await?;
        if world.rank() > 0 {
            let peer = 3 - world.rank();
            let error = assert_fails(world.route(peer).await, ErrorKind::Transport, Some(peer));
            assert_says(
                &error,
                &["rank 1 on host1", "rank 2 on host2", "firewall", "RANKWIRE_PORTS"],
            );
        }
        meet(&world, "told");
        let (tx, rx) = world.channel::<u8>("alive")?;
        match world.rank() {
            0 => assert_eq!((rx.recv_from(1).await?, rx.recv_from(2).await?), (1, 2)),
            rank => tx.send(0, &(rank as u8)).await?,
        }
        meet(&world, "heard");
        Ok(())
    });
    Network::of(3, |network| {
        for host in [1, 2] {
            // The other walled host's address ends in 3 or in 2.
            wall(network, host, &format!("ip saddr 10.77.0.{} reject with tcp reset", 4 - host));
        }
        network.start(&[0, 1, 2], &PATIENT).expect_success(0..3);
    });
}
