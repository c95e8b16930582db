//! A rank that is stopped is lost after the peer timeout. One that only computes never is.

use std::{
    process, thread,
    time::{Duration, Instant},
};

use crate::harness::*;

on_every_transport! {
    a_stopped_rank_is_lost_and_later_learns_so: Job::of(4).parting().set(TIMEOUT, "600ms");
    a_rank_that_blocks_its_threads_is_never_lost: Job::of(3).set(TIMEOUT, "300ms");
}

const TIMEOUT: &str = "RANKWIRE_PEER_TIMEOUT";

fn peer_timeout() -> Duration {
    Duration::from_millis(std::env::var(TIMEOUT).unwrap().trim_end_matches("ms").parse().unwrap())
}

async fn a_stopped_rank_is_lost_and_later_learns_so(world: Comm) -> Result<()> {
    const STOPPED: usize = 2;
    let (_tx, rx) = world.channel::<u8>("nothing")?;
    link_ring(&world).await?;
    let before = Instant::now();
    let ids = world.allgather_values(&process::id()).await?;
    meet(&world, "running");
    if world.rank() == STOPPED {
        signal(process::id(), SIGSTOP);
        await_mark("continued");
        // Until it has heard, the others' parts of the barrier could complete its own.
        assert_fails(rx.recv_from(0).await, ErrorKind::PeerLost, Some(STOPPED));
        let error = assert_fails(world.barrier().await, ErrorKind::PeerLost, Some(STOPPED));
        assert_says(&error, &["without this rank"]);
        assert_fails(world.agree(true).await, ErrorKind::PeerLost, Some(STOPPED));
        assert_fails(world.shrink().await, ErrorKind::PeerLost, Some(STOPPED));
        return world.close().await;
    }
    let error = assert_fails(world.barrier().await, ErrorKind::PeerLost, Some(STOPPED));
    // Silence is counted in whole beats.
    assert!(before.elapsed() >= peer_timeout() * 7 / 8, "lost after {:?}", before.elapsed());
    assert_says(&error, &[TIMEOUT]);
    assert_fails(rx.recv_from(STOPPED).await, ErrorKind::PeerLost, Some(STOPPED));
    let survivors = world.shrink().await?;
    if world.rank() == 0 {
        signal(ids[STOPPED], SIGCONT);
        mark("continued");
    }
    // Whatever it said on waking has harmed nobody.
    await_mark(&format!("ended-{STOPPED}"));
    assert_eq!(survivors.allgather_values(&world.rank()).await?, [0, 1, 3]);
    Ok(())
}

/// It blocks with a collective half done and a long message on its way to it.
async fn a_rank_that_blocks_its_threads_is_never_lost(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<[u8]>("meanwhile")?;
    let mut buffer = vec![1u8; 3 * MIB];
    world.barrier().await?;
    let mut allreduce = Box::pin(world.allreduce(&mut buffer, Sum));
    match world.rank() {
        0 => tx.send(1, &pattern(5 * MIB, 0)).await?,
        1 => {
            assert!(futures_util::poll!(&mut allreduce).is_pending());
            thread::sleep(10 * peer_timeout());
            assert_pattern(&rx.recv_from(0).await?, 5 * MIB, 0);
        }
        _ => {}
    }
    allreduce.await?;
    assert!(buffer.iter().all(|&sum| sum == 3));
    Ok(())
}
