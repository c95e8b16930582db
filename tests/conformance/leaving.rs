//! Ranks that close their groups or end: nothing is lost, and nobody takes them for dead.

use std::pin::pin;

use tokio::join;

use crate::harness::*;

on_every_transport! {
    returning_without_close_loses_nothing: Job::of(2).parting();
    exiting_without_close_loses_nothing: Job::of(2).ending(0, Ending::Status(3));
    dying_after_close_loses_nothing: Job::of(2).ending(0, Ending::KILLED);
    dying_after_closing_one_group_loses_nothing: Job::of(2).ending(0, Ending::KILLED);
    close_covers_every_clone_and_channel: Job::of(2).parting();
    close_works_on_a_broken_group: Job::of(2).parting();
    a_rank_stays_until_its_last_group_is_closed: Job::of(2).parting();
    a_rank_leaves_before_it_ever_connected: Job::of(4).parting();
    many_ranks_leave_at_once: Job::of(12).parting();
    the_peers_of_a_rank_that_left_stay_reachable: Job::of(8).parting();
}

fn last_messages() -> impl Iterator<Item = (usize, usize)> {
    [10; 300].into_iter().chain([6 * MIB, 200 * KIB, 3 * MIB, 1]).enumerate()
}

/// Rank 0 sends and then ends by `end`. Rank 1 reads only once that process is gone.
async fn send_and_end(group: Comm, end: impl AsyncFnOnce(Comm), then: ErrorKind) -> Result<()> {
    let (tx, rx) = group.channel::<[u8]>("last")?;
    if group.rank() == 0 {
        for (seed, len) in last_messages() {
            tx.send(1, &pattern(len, seed)).await?;
        }
        assert_carried(&group, 1);
        end(group).await;
        return Ok(());
    }
    await_mark("ended-0");
    for (seed, len) in last_messages() {
        assert_pattern(&rx.recv_from(0).await?, len, seed);
    }
    assert_fails(rx.recv_from(0).await, then, Some(0));
    Ok(())
}

async fn close_and_die(group: Comm) {
    group.close().await.unwrap();
    die();
}

async fn returning_without_close_loses_nothing(world: Comm) -> Result<()> {
    send_and_end(world, async |world| drop(world), ErrorKind::Closed).await
}

async fn exiting_without_close_loses_nothing(world: Comm) -> Result<()> {
    send_and_end(world, async |_world| exit(3), ErrorKind::PeerLost).await
}

async fn dying_after_close_loses_nothing(world: Comm) -> Result<()> {
    send_and_end(world, close_and_die, ErrorKind::Closed).await
}

async fn dying_after_closing_one_group_loses_nothing(world: Comm) -> Result<()> {
    send_and_end(world.duplicate().await?, close_and_die, ErrorKind::PeerLost).await
}

async fn close_covers_every_clone_and_channel(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<u8>("closed")?;
    world.barrier().await?;
    if world.rank() == 1 {
        assert_carried(&world, 0);
        mark("checked");
        assert_fails(rx.recv_from(0).await, ErrorKind::Closed, Some(0));
        assert_fails(world.barrier().await, ErrorKind::Closed, Some(0));
        return Ok(());
    }
    await_mark("checked");
    let (clone, mut receive) = (world.clone(), pin!(rx.recv()));
    assert_waits(&mut receive).await;
    let (received, closed) = join!(receive, clone.close());
    closed?;
    assert_fails(received, ErrorKind::Closed, None);
    assert_fails(tx.send(1, &0).await, ErrorKind::Closed, None);
    assert_fails(rx.recv_from(1).await, ErrorKind::Closed, None);
    assert_fails(world.barrier().await, ErrorKind::Closed, None);
    assert_fails(world.channel::<u8>("later"), ErrorKind::Closed, None);
    world.close().await
}

async fn close_works_on_a_broken_group(world: Comm) -> Result<()> {
    let mut uneven = vec![0u8; 1 + world.rank()];
    assert_fails(world.allreduce(&mut uneven, Sum).await, ErrorKind::Mismatch, None);
    let close = async |world: Comm| world.close().await.unwrap();
    send_and_end(world, close, ErrorKind::Closed).await
}

async fn a_rank_stays_until_its_last_group_is_closed(world: Comm) -> Result<()> {
    let copy = world.duplicate().await?;
    world.close().await?;
    assert_carried(&copy, 1 - copy.rank());
    assert_eq!(copy.allreduce_value(1, Sum).await?, 2);
    copy.close().await
}

/// A first exchange between two ranks that stay.
async fn meet(world: &Comm, peer: usize) -> Result<()> {
    let (tx, rx) = world.channel::<usize>(&format!("meeting {}", peer + world.rank()))?;
    tx.send(peer, &world.rank()).await?;
    assert_carried(world, peer);
    assert_eq!(rx.recv_from(peer).await?, peer);
    tx.send(peer, &0).await?;
    rx.recv_from(peer).await.map(drop)
}

async fn a_rank_leaves_before_it_ever_connected(world: Comm) -> Result<()> {
    let rank = world.rank();
    if rank.is_multiple_of(2) {
        return Ok(());
    }
    let (tx, rx) = world.channel::<u8>("absent")?;
    await_mark("ended-0");
    await_mark("ended-2");
    assert_fails(rx.recv_from(0).await, ErrorKind::Closed, Some(0));
    assert_fails(tx.send(2, &0).await, ErrorKind::Closed, Some(2));
    meet(&world, 4 - rank).await
}

async fn many_ranks_leave_at_once(world: Comm) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let (tx, rx) = world.channel::<u8>("leaving")?;
    let staying = [3, 8];
    if !staying.contains(&rank) {
        // Some have links to others that leave, and some have none at all.
        if rank % 3 != 0
            && let refused @ Err(_) = tx.send((rank + 3) % size, &0).await
        {
            assert_fails(refused, ErrorKind::Closed, None);
        }
        return Ok(());
    }
    // One looks while the others are leaving, and one afterwards.
    for peer in (0..size).filter(|peer| !staying.contains(peer)) {
        if rank == 8 {
            await_mark(&format!("ended-{peer}"));
        }
        let outcome = match rx.recv_from(peer).await {
            Ok(_) => rx.recv_from(peer).await,
            failed => failed,
        };
        assert_fails(outcome, ErrorKind::Closed, Some(peer));
    }
    meet(&world, 11 - rank).await
}

/// Rank 6 sees its link to rank 0 close as it leaves. It must not tell others that rank 0 died.
async fn the_peers_of_a_rank_that_left_stay_reachable(world: Comm) -> Result<()> {
    match world.rank() {
        0 => {
            meet(&world, 6).await?;
            await_mark("ended-6");
            meet(&world, 1).await
        }
        1 => {
            await_mark("ended-6");
            meet(&world, 0).await
        }
        6 => {
            // Its news then has to travel past these ranks, which takes a while.
            (2..6).for_each(|rank| await_mark(&format!("ended-{rank}")));
            meet(&world, 0).await
        }
        _ => Ok(()),
    }
}
