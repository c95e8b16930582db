//! Ranks that are killed at random moments, and the survivors' way on through `agree` and `shrink`.

use std::{pin::pin, thread, time::Duration};

use fastrand::Rng;
use futures_util::TryFutureExt;
use tokio::join;

use crate::harness::*;

on_every_transport! {
    a_rank_dies_at_a_random_moment: killing(5, &[3]).rounds(3);
    rank_zero_dies_at_a_random_moment: killing(5, &[0]).rounds(3);
    rank_zero_dies_while_the_rest_recover: killing(5, &[2, 0]).rounds(4);
    the_next_coordinator_dies_while_the_rest_recover: killing(5, &[0, 1]).rounds(4);
    a_rank_dies_halfway_through_a_large_write: killing(2, &[0]).rounds(4);
    the_news_passes_ranks_that_only_compute: killing(8, &[3]);
    a_death_in_a_mesh_ends_the_loop_without_a_revoke: killing(4, &[3]);
    one_shrink_ends_the_waits_on_channels: Job::of(4).set("RANKWIRE_BUFFER", "0");
}

/// The timeout is beyond the time limit, so a loss must show by itself.
fn killing(size: usize, victims: &[usize]) -> Job {
    let job = Job::of(size).set("RANKWIRE_PEER_TIMEOUT", "10m");
    victims.iter().fold(job, |job, &victim| job.ending(victim, Ending::KILLED))
}

/// The round is the seed.
fn die_within(longest: Duration) {
    let delay = longest.mul_f64(Rng::with_seed(round() as u64).f64());
    thread::spawn(move || {
        thread::sleep(delay);
        die()
    });
}

/// Makes every call whatever fails, so that no live rank waits for a message that is never sent.
pub async fn mixed_step(group: &Comm, step: usize) -> Result<Vec<rankwire::Error>> {
    use Collective::*;
    let (rank, size) = (group.rank(), group.size());
    let mut random = Rng::with_seed((round() << 32 | step) as u64);
    let block = random.choice([1, 300, 5 * KIB, 60 * KIB]).unwrap();
    let inputs: Vec<_> = (0..size).map(|rank| pattern(size * block, step + rank)).collect();

    let (tx, rx) = group.channel::<[u8]>("mixed")?;
    let (to, from) = ((rank + 1) % size, (rank + size - 1) % size);
    let receiving = rx.recv_from(from).map_ok(|message| assert!(message == inputs[from]));
    let (sent, received) = join!(tx.send(to, &inputs[rank]), receiving);

    let pending = group.start_broadcast(inputs[rank].clone(), 0);
    let collective = random.choice([Allreduce, ReduceScatter, Scan, Allgather, Alltoall]).unwrap();
    let mut memory = group.alloc(2 * size * block)?;
    memory[..size * block].copy_from_slice(&inputs[rank]);
    let called = collective.call(group, &mut memory).await;
    assert!(called.is_err() || collective.is_right(&memory, rank, &inputs), "{collective:?}");
    let started = pending.await.map(|bytes| assert!(bytes == inputs[0]));
    Ok([sent, received, called, started].into_iter().filter_map(Result::err).collect())
}

/// The first victim dies during the work, and a second just as it begins to recover.
async fn work_until_rid_of(world: Comm, victims: &[usize]) -> Result<()> {
    let own = world.rank();
    let survivors: Vec<_> = (0..world.size()).filter(|rank| !victims.contains(rank)).collect();
    link_ring(&world).await?;
    if own == victims[0] {
        die_within(Duration::from_millis(40));
    }
    let (mut group, mut history) = (world, Vec::new());
    for step in 0.. {
        let errors = mixed_step(&group, step).await?;
        for error in &errors {
            assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
            assert!(victims.contains(&error.world_rank().unwrap()), "{error}");
            assert_eq!(error.rank().map(|rank| group.world_rank_of(rank)), error.world_rank());
        }
        if !errors.is_empty() && victims.get(1) == Some(&own) {
            die_within(Duration::from_millis(2));
        }
        let all_ok = group.agree(errors.is_empty()).await?;
        assert!(errors.is_empty() || !all_ok, "this rank's refusal was not counted");
        if !all_ok {
            assert_fails(group.barrier().await, ErrorKind::PeerLost, None);
            group = group.shrink().await?;
            if victims.get(1) == Some(&own) {
                die();
            }
        }
        let members: Vec<_> = (0..group.size()).map(|rank| group.world_rank_of(rank)).collect();
        let is_done = all_ok && members == survivors;
        history.push((all_ok, members));
        if is_done {
            break;
        }
    }
    assert_eq!(group.allgather_values(&history).await?, vec![history; survivors.len()]);
    group.close().await
}

async fn a_rank_dies_at_a_random_moment(world: Comm) -> Result<()> {
    work_until_rid_of(world, &[3]).await
}

async fn rank_zero_dies_at_a_random_moment(world: Comm) -> Result<()> {
    work_until_rid_of(world, &[0]).await
}

async fn rank_zero_dies_while_the_rest_recover(world: Comm) -> Result<()> {
    work_until_rid_of(world, &[2, 0]).await
}

async fn the_next_coordinator_dies_while_the_rest_recover(world: Comm) -> Result<()> {
    work_until_rid_of(world, &[0, 1]).await
}

/// The sender does nothing but write, so that is where the signal finds it.
async fn a_rank_dies_halfway_through_a_large_write(world: Comm) -> Result<()> {
    // Too short to be lent, so that it is copied into the link; and long enough.
    let len = [200 * KIB, 6 * MIB][round() % 2];
    let (messages, (tx, rx)) =
        ([0, 1].map(|seed| pattern(len, seed)), world.channel::<[u8]>("cut")?);
    link_ring(&world).await?;
    if world.rank() == 0 {
        die_within(Duration::from_millis(20));
        for message in messages.iter().cycle() {
            tx.send(1, message).await?;
        }
    }
    for expected in messages.iter().cycle() {
        match rx.recv_from(0).await {
            Ok(message) => assert!(message == *expected, "a torn message was delivered"),
            lost => {
                assert_fails(lost, ErrorKind::PeerLost, Some(0));
                break;
            }
        }
    }
    assert_eq!(world.shrink().await?.size(), 1);
    Ok(())
}

/// Rank 6 waits for ranks that never call the barrier, and has no link to the one that dies.
async fn the_news_passes_ranks_that_only_compute(world: Comm) -> Result<()> {
    link_ring(&world).await?;
    match world.rank() {
        3 => {
            await_mark("waiting");
            die();
        }
        6 => {
            let mut barrier = pin!(world.barrier());
            assert_waits(&mut barrier).await;
            assert_eq!(rankwire::internals::transport_to(&world, 3), None);
            mark("waiting");
            assert_fails(barrier.await, ErrorKind::PeerLost, Some(3));
            mark("told");
        }
        _ => await_mark("told"),
    }
    let (_tx, rx) = world.channel::<u8>("nothing")?;
    assert_fails(rx.recv_from(3).await, ErrorKind::PeerLost, Some(3));
    assert_eq!(world.shrink().await?.allreduce_value(1, Sum).await?, 7);
    Ok(())
}

async fn one_shrink_ends_the_waits_on_channels(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<u8>("idle")?;
    let old = world.duplicate().await?;
    let (old_tx, old_rx) = old.channel::<u8>("idle")?;
    let rank = world.rank();
    if rank == 3 {
        meet(&world, "waiting");
    } else {
        let mut wait = pin!(async {
            match rank {
                0 => old_rx.recv_from(1).await.map(drop),
                1 => old_rx.recv().await.map(drop),
                _ => old_tx.send(0, &0).await,
            }
        });
        assert_waits(&mut wait).await;
        meet(&world, "waiting");
        assert_says(&assert_fails(wait.await, ErrorKind::Cancelled, Some(3)), &["shrink"]);
    }
    assert_eq!(old.shrink().await?.allgather_values(&rank).await?, [0, 1, 2, 3]);
    // The channels of another group are not touched.
    tokio::try_join!(tx.send(rank ^ 1, &0), rx.recv_from(rank ^ 1)).map(drop)
}

/// Rank 2 fails in its row and waits in `agree`, while rank 0 waits for it in their column.
async fn a_death_in_a_mesh_ends_the_loop_without_a_revoke(world: Comm) -> Result<()> {
    let (row, column) =
        (world.split(world.rank() / 2, 0).await?, world.split(world.rank() % 2, 0).await?);
    link_ring(&world).await?;
    if world.rank() == 3 {
        die();
    }
    let attempt = async {
        row.barrier().await?;
        column.barrier().await
    };
    assert_fails(attempt.await, ErrorKind::PeerLost, None);
    assert!(!world.agree(false).await?);
    assert_eq!(world.shrink().await?.allgather_values(&world.rank()).await?, [0, 1, 2]);
    Ok(())
}
