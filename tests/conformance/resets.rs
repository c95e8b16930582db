//! Connections that are reset, which only Linux lets a test do to its own.

use crate::{harness::*, recovery::mixed_step};
use fastrand::Rng;
use std::{
    process,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

macro_rules! on_sockets {
    ($($case:ident: $job:expr;)*) => {$(
        on_transports!($case, $job, {
            tcp: Transport::TCP_V4,
            #[cfg(feature = "quic")]
            quic: Transport::QUIC,
        });
    )*};
}

on_sockets! {
    resets_lose_and_repeat_nothing: Job::of(3);
    resets_lose_nothing_under_checksums: Job::of(2).set("RANKWIRE_VERIFY", "1");
    a_rank_that_leaves_during_a_reset_delivers_its_last_messages: Job::of(2).parting().rounds(5);
}

on_transports!(a_rank_that_is_killed_after_a_reset_is_named_at_once, Job::of(2).ending(1, Ending::KILLED), {
    tcp: Transport::TCP_V4,
    #[ignore = "needs tests/softroce-vm"]
    rdma: Transport::RDMA,

});

async fn a_rank_that_is_killed_after_a_reset_is_named_at_once(world: Comm) -> Result<()> {
    world.barrier().await?;
    if world.rank() == 0 {
        assert!(reset_connections() > 0);
    }
    for step in 0..10 {
        mixed_step(&world, step).await?.into_iter().next().map_or(Ok(()), Err)?;
    }
    assert_carried(&world, 1 - world.rank());
    meet(&world, "worked");
    if world.rank() == 1 {
        signal(process::id(), SIGKILL);
    }
    let error = assert_fails(world.barrier().await, ErrorKind::PeerLost, Some(1));
    assert_says(&error, &["ended without leaving"]);
    Ok(())
}

/// Works until rank 0 has had so many connections reset.
async fn work_through_resets(world: &Comm, count: usize) -> Result<()> {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    let (mut random, mut resets) = (Rng::with_seed(world.rank() as u64), 0);
    world.barrier().await?;
    let resetting = thread::spawn(move || {
        while resets < count {
            thread::sleep(Duration::from_micros(random.u64(..60_000)));
            resets += reset_connections();
        }
        IS_DONE.store(true, Relaxed);
    });
    let ((tx, rx), other) = (world.channel::<[u8]>("long")?, (world.rank() + 1) % world.size());
    for step in 0.. {
        mixed_step(world, step).await?.into_iter().next().map_or(Ok(()), Err)?;
        let (len, from) =
            (step * 77_777 % (3 * MIB), (world.rank() + world.size() - 1) % world.size());
        let message = pattern(len, step);
        assert_pattern(
            &tokio::try_join!(tx.send(other, &message), rx.recv_from(from))?.1,
            len,
            step,
        );
        if world.allreduce_value(u8::from(IS_DONE.load(Relaxed)), Min).await? == 1 {
            break;
        }
    }
    resetting.join().unwrap();
    Ok(())
}

async fn resets_lose_and_repeat_nothing(world: Comm) -> Result<()> {
    work_through_resets(&world, 40).await
}

async fn resets_lose_nothing_under_checksums(world: Comm) -> Result<()> {
    work_through_resets(&world, 15).await
}

async fn a_rank_that_leaves_during_a_reset_delivers_its_last_messages(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<[u8]>("last")?;
    link_ring(&world).await?;
    if world.rank() == 0 {
        for number in 0..20 {
            tx.send(1, &pattern(100 * KIB, number)).await?;
        }
        reset_connections();
        return world.close().await;
    }
    for number in 0..20 {
        assert_pattern(&rx.recv_from(0).await?, 100 * KIB, number);
    }
    assert_fails(rx.recv_from(0).await, ErrorKind::Closed, Some(0));
    Ok(())
}

#[test]
#[ignore = "needs root and network namespaces"]
fn between_hosts_resets_lose_nothing_encrypted_or_not_on_one_rail_or_two() {
    as_rank(async {
        let world = rankwire::init().await?;
        work_through_resets(&world, 20).await?;
        world.close().await
    });
    Network::of(2, |network| {
        for (rails, encrypt) in [(1, "1"), (1, "0"), (2, "1")] {
            if rails == 2 {
                crate::rails::add_second_link(network);
            }
            network
                .start(&[0, 1], &[("RANKWIRE_ENCRYPT", encrypt), ("CONFORMANCE_ROUND", "0")])
                .expect_success(0..2);
        }
    });
}
