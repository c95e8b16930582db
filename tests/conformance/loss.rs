//! Ranks that are killed: every wait on them fails, and names them.

use std::{pin::pin, time::Duration};

use futures_util::poll;
use tokio::{join, time::sleep};

use crate::harness::*;

on_every_transport! {
    waiting_calls_fail: killing(2, 1).set("RANKWIRE_BUFFER", "0");
    recv_reports_each_lost_rank_once: killing(4, 1).ending(2, Ending::KILLED);
    a_sender_dies_in_mid_transfer: killing(2, 0).set("RANKWIRE_BUFFER", "0");
    a_receiver_dies_in_mid_transfer: killing(2, 1).set("RANKWIRE_BUFFER", "0");
    a_rank_dies_before_it_ever_connected: killing(3, 0);
    every_member_of_a_collective_names_the_dead_rank: killing(7, 3);
    a_rank_dies_in_a_large_allreduce: killing(5, 2);
}

/// The loss must show by itself, and not through a timeout.
fn killing(size: usize, victim: usize) -> Job {
    Job::of(size).ending(victim, Ending::KILLED).set("RANKWIRE_PEER_TIMEOUT", "10m")
}

#[track_caller]
fn assert_lost<T>(outcome: Result<T>, rank: usize) {
    assert_eq!(assert_fails(outcome, ErrorKind::PeerLost, Some(rank)).world_rank(), Some(rank));
}

async fn waiting_calls_fail(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<u8>("waits")?;
    world.barrier().await?;
    assert_carried(&world, 1 - world.rank());
    if world.rank() == 1 {
        await_mark("waited");
        die();
    }
    let mut calls = pin!(async { join!(tx.send(1, &0), rx.recv_from(1), world.barrier()) });
    assert_waits(&mut calls).await;
    mark("waited");
    let (sent, received, met) = calls.await;
    assert_lost(sent, 1);
    assert_lost(received, 1);
    assert_lost(met, 1);
    world.close().await
}

async fn recv_reports_each_lost_rank_once(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<u8>("losses")?;
    let (queued_tx, queued_rx) = world.channel::<u8>("queued")?;
    if world.rank() == 3 {
        await_mark("reported");
        return tx.send(0, &9).await;
    }
    if world.rank() > 0 {
        for value in 0..3 {
            tx.send(0, &value).await?;
        }
        queued_tx.send(0, &0).await?;
        assert_carried(&world, 0);
        await_mark("queued");
        die();
    }
    for from in [1, 2] {
        queued_rx.recv_from(from).await?;
    }
    mark("queued");
    await_mark("ended-1");
    let mut histories = [const { Vec::new() }; 3];
    for _ in 0..8 {
        match rx.recv().await {
            Ok((from, value)) => histories[from].push(Ok(value)),
            Err(error) => histories[error.rank().unwrap()].push(Err(error.kind())),
        }
    }
    for history in &histories[1..] {
        assert_eq!(history, &[Ok(0), Ok(1), Ok(2), Err(ErrorKind::PeerLost)]);
    }
    mark("reported");
    assert_eq!(rx.recv().await?, (3, 9));
    assert_fails(rx.recv().await, ErrorKind::Closed, None);
    Ok(())
}

/// The two ranks take turns to move a little of a long message, and then the `victim` dies.
async fn die_in_mid_transfer(world: Comm, victim: usize) -> Result<()> {
    let (rank, (tx, rx)) = (world.rank(), world.channel::<[u8]>("cut")?);
    let mut buffer = vec![1; 64 * MIB];
    world.barrier().await?;
    assert_carried(&world, 1 - rank);
    let mut transfer = pin!(async {
        match rank {
            0 => tx.send(1, &buffer).await,
            _ => rx.recv_into(0, &mut buffer).await.map(drop),
        }
    });
    for turn in 0..6 {
        if turn % 2 == rank {
            for _ in 0..2 {
                assert!(poll!(&mut transfer).is_pending());
            }
            mark(&format!("turn-{turn}"));
        }
        await_mark(&format!("turn-{turn}"));
    }
    if rank == victim {
        die();
    }
    await_mark(&format!("ended-{victim}"));
    assert_lost(transfer.await, victim);
    Ok(())
}

async fn a_sender_dies_in_mid_transfer(world: Comm) -> Result<()> {
    die_in_mid_transfer(world, 0).await
}

async fn a_receiver_dies_in_mid_transfer(world: Comm) -> Result<()> {
    die_in_mid_transfer(world, 1).await
}

async fn a_rank_dies_before_it_ever_connected(world: Comm) -> Result<()> {
    if world.rank() == 0 {
        die();
    }
    let ((tx, rx), peer) = (world.channel::<u8>("absent")?, 3 - world.rank());
    await_mark("ended-0");
    assert_lost(rx.recv().await, 0);
    assert_lost(tx.send(0, &0).await, 0);
    assert_lost(world.barrier().await, 0);
    mark(&format!("told-{}", world.rank()));
    await_mark(&format!("told-{peer}"));
    tx.send(peer, &7).await?;
    if world.rank() == 1 {
        assert_carried(&world, peer);
        mark("checked");
    }
    await_mark("checked");
    assert_eq!(rx.recv().await?, (peer, 7));
    Ok(())
}

/// The survivors leave as soon as they know, which must not make the others name them instead.
async fn every_member_of_a_collective_names_the_dead_rank(world: Comm) -> Result<()> {
    let (tx, _rx) = world.channel::<u8>("link")?;
    if world.rank() == 3 {
        tx.send(4, &0).await?;
        assert_carried(&world, 4);
        die();
    }
    for _ in 0..2 {
        assert_lost(world.allreduce_value(1u32, Sum).await, 3);
    }
    world.close().await
}

async fn a_rank_dies_in_a_large_allreduce(world: Comm) -> Result<()> {
    let mut buffer = vec![1u8; 16 * MIB];
    if world.rank() == 2 {
        world.channel::<u8>("link")?.0.send(3, &0).await?;
        assert_carried(&world, 3);
        world.allreduce(&mut buffer, Max).await?;
        tokio::spawn(async {
            sleep(Duration::from_millis(3)).await;
            die()
        });
    }
    let failure = loop {
        if let failure @ Err(_) = world.allreduce(&mut buffer, Max).await {
            break failure;
        }
    };
    assert_lost(failure, 2);
    Ok(())
}
