//! Links that go down, and ranks that are stopped or cut off.

use std::{process, thread, time::Duration};

use crate::harness::*;

const TIMEOUT: &str = "RANKWIRE_PEER_TIMEOUT";

#[test]
fn a_whole_job_that_is_stopped_while_it_links_loses_nobody() {
    as_rank(async {
        let world = rankwire::init().await?;
        meet(&world, "joined");
        if world.rank() > 0 {
            signal(process::id(), SIGSTOP);
        }
        // Rank 0 is left calling ranks that do not answer.
        let calling = async {
            tokio::time::sleep(Duration::from_millis(50)).await;
            mark("calling");
        };
        let (sum, ()) = tokio::join!(world.allreduce_value(1, Sum), calling);
        assert!(sum? == 4 && world.agree(true).await?);
        assert_eq!(world.shrink().await?.size(), 4);
        Ok(())
    });
    let mut job = Processes::of(4);
    (0..4).for_each(|rank| _ = job.start(rank, &[(TIMEOUT, "1500ms")]));
    job.until(|job| job.is_marked("calling").then_some(()));
    signal(job.id(0), SIGSTOP);
    thread::sleep(Duration::from_secs(3));
    (0..4).for_each(|rank| signal(job.id(rank), SIGCONT));
    job.expect_success(0..4);
}

#[test]
fn rank_0_wakes_after_it_was_given_up_without_links_and_evicts_nobody() {
    as_rank(async {
        let world = rankwire::init().await?;
        if world.rank() == 0 {
            signal(process::id(), SIGSTOP);
            assert!(world.barrier().await.is_err());
            assert_fails(world.shrink().await, ErrorKind::PeerLost, Some(0));
            return Ok(());
        }
        assert_fails(world.barrier().await, ErrorKind::PeerLost, Some(0));
        let rest = world.shrink().await?;
        meet(&rest, "shrunk");
        if round() == 0 {
            await_mark("ended-0");
        }
        assert_eq!(rest.allreduce_value(1, Sum).await?, 5);
        rest.close().await
    });
    // In the second round, the others have ended by then.
    for round in ["0", "1"] {
        let mut job = Processes::of(6);
        (0..6).for_each(|rank| {
            _ = job.start(rank, &[(TIMEOUT, "800ms"), ("CONFORMANCE_ROUND", round)])
        });
        job.until(|job| (1..6).all(|rank| job.is_marked(&format!("shrunk-{rank}"))).then_some(()));
        if round == "1" {
            job.expect_success(1..6);
        }
        signal(job.id(0), SIGCONT);
        job.expect_success(0..6);
    }
}

#[test]
fn a_stopped_rank_is_named_at_a_deadline_and_a_minority_goes_on_only_if_it_asks() {
    as_rank(async {
        let world = rankwire::init().await?;
        world.barrier().await?;
        meet(&world, "running");
        if world.rank() == 0 {
            signal(process::id(), SIGSTOP);
            assert_fails(world.shrink().await, ErrorKind::PeerLost, Some(0));
            return Ok(());
        }
        let error = assert_fails(
            world.with_deadline(Duration::from_millis(100)).barrier().await,
            ErrorKind::TimedOut,
            Some(0),
        );
        assert_says(
            &assert_fails(
                world.shrink_without(error.missing()).await,
                ErrorKind::PeerLost,
                Some(1),
            ),
            &["minority"],
        );
        assert_eq!(world.allowing_minority().shrink().await?.size(), 1);
        Ok(())
    });
    let mut job = Processes::of(2);
    (0..2).for_each(|rank| _ = job.start(rank, &[]));
    job.expect_success([1]);
    signal(job.id(0), SIGCONT);
    job.expect_success([0]);
}

#[test]
#[ignore = "needs root and network namespaces"]
fn between_hosts_a_first_link_is_tried_until_the_network_is_back() {
    as_rank(async {
        let world = rankwire::init().await?;
        let (tx, rx) = world.channel::<u8>("first")?;
        meet(&world, "joined");
        await_mark("down");
        // Rank 1 watches only rank 2, and rank 3 only rank 0.
        match world.rank() {
            1 => tx.send(3, &7).await?,
            3 => assert_eq!(rx.recv_from(1).await?, 7),
            _ => {}
        }
        world.barrier().await?;
        world.close().await
    });
    Network::of(2, |network| {
        let mut job = network.start(&[0, 0, 1, 1], &[]);
        job.until(|job| (0..4).all(|rank| job.is_marked(&format!("joined-{rank}"))).then_some(()));
        network.run_on(0, "ip link set eth0 down");
        job.mark("down");
        thread::sleep(Duration::from_secs(8));
        network.run_on(0, "ip link set eth0 up");
        job.expect_success(0..4);
    });
}

#[test]
#[ignore = "needs root and network namespaces"]
fn between_hosts_only_one_side_of_a_partition_goes_on() {
    as_rank(async {
        let world = rankwire::init().await?;
        world.barrier().await?;
        mark("running");
        while world.barrier().await.is_ok() {}
        match world.shrink().await {
            Ok(rest) => assert!(world.rank() < 2 && rest.allreduce_value(1, Sum).await? == 2),
            Err(error) => {
                assert!(world.rank() >= 2 && error.to_string().contains("minority"), "{error}")
            }
        }
        Ok(())
    });
    Network::of(2, |network| {
        let mut job = network.start(&[0, 0, 1, 1], &[(TIMEOUT, "1s")]);
        job.until(|job| job.is_marked("running").then_some(()));
        network.drop_packets("meta l4proto tcp");
        job.expect_success(0..4);
    });
}

#[cfg(feature = "quic")]
#[test]
#[ignore = "needs root and network namespaces"]
fn between_hosts_quic_survives_the_overflow_of_a_deep_queue_on_its_connection() {
    as_rank(async {
        let world = rankwire::init().await?;
        let (tx, rx) = world.channel::<[u8]>("long")?;
        match world.rank() {
            0 => tx.send(1, &pattern(48 * MIB, 0)).await?,
            _ => assert_pattern(&rx.recv_from(0).await?, 48 * MIB, 0),
        }
        world.barrier().await
    });
    Network::of(2, |network| {
        network.run_on(0, "tc qdisc replace dev eth0 root tbf rate 250mbit burst 64k limit 64m");
        let narrow = "qdisc replace dev port1 root tbf rate 100mbit burst 64k limit 6m";
        assert!(process::Command::new("tc").args(narrow.split(' ')).status().unwrap().success());
        let mut job =
            network.start(&[0, 1], &[("RANKWIRE_TRANSPORTS", "quic"), ("RANKWIRE_LOG", "info")]);
        job.expect_success(0..2);
        assert!(!job.output(1).contains("again"), "it took a new connection");
    });
}
