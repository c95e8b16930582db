//! `Closed`, when the halves of a channel are dropped.

use std::pin::pin;

use crate::harness::*;

on_every_transport! {
    queued_messages_come_before_closed: Job::of(2);
    the_last_clone_of_a_sender_closes: Job::of(2);
    recv_is_closed_once_every_other_rank_is: Job::of(3);
    in_a_group_of_one_the_own_sender_counts: Job::of(2);
    sends_to_a_dropped_receiver_give_closed: Job::of(2);
    a_waiting_send_learns_of_a_dropped_receiver: Job::of(2).set("RANKWIRE_BUFFER", "0");
}

async fn queued_messages_come_before_closed(world: Comm) -> Result<()> {
    let ((tx, rx), peer) = (world.channel::<[u8]>("queued")?, 1 - world.rank());
    for len in [10, MIB] {
        tx.send(peer, &pattern(len, 0)).await?;
    }
    drop(tx);
    world.barrier().await?;
    for len in [10, MIB] {
        assert_pattern(&rx.recv_from(peer).await?, len, 0);
    }
    for _ in 0..2 {
        assert_fails(rx.recv_from(peer).await, ErrorKind::Closed, Some(peer));
    }
    Ok(())
}

async fn the_last_clone_of_a_sender_closes(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<u8>("clones")?;
    let clone = tx.clone();
    drop(tx);
    if world.rank() == 0 {
        await_mark("waited");
        drop(clone);
    } else {
        let mut receive = pin!(rx.recv_from(0));
        assert_waits(&mut receive).await;
        mark("waited");
        assert_fails(receive.await, ErrorKind::Closed, Some(0));
    }
    Ok(())
}

async fn recv_is_closed_once_every_other_rank_is(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<u8>("all")?;
    match world.rank() {
        0 => {
            assert_fails(rx.recv_from(1).await, ErrorKind::Closed, Some(1));
            let mut receive = pin!(rx.recv());
            assert_waits(&mut receive).await;
            mark("waited");
            assert_eq!(receive.await?, (2, 7));
            assert_fails(rx.recv().await, ErrorKind::Closed, None);
        }
        1 => drop(tx),
        _ => {
            await_mark("waited");
            tx.send(0, &7).await?;
        }
    }
    Ok(())
}

async fn in_a_group_of_one_the_own_sender_counts(world: Comm) -> Result<()> {
    let alone = world.split(world.rank(), 0).await?;
    let (tx, rx) = alone.channel::<u8>("alone")?;
    let mut receive = pin!(rx.recv());
    assert_waits(&mut receive).await;
    tx.send(0, &7).await?;
    drop(tx);
    assert_eq!(receive.await?, (0, 7));
    assert_fails(rx.recv().await, ErrorKind::Closed, None);
    Ok(())
}

async fn sends_to_a_dropped_receiver_give_closed(world: Comm) -> Result<()> {
    let ((tx, _), peer) = (world.channel::<u8>("dropped")?, 1 - world.rank());
    let refused = loop {
        if let refused @ Err(_) = tx.send(peer, &0).await {
            break refused;
        }
    };
    assert_fails(refused, ErrorKind::Closed, Some(peer));
    Ok(())
}

async fn a_waiting_send_learns_of_a_dropped_receiver(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<u8>("dropped")?;
    if world.rank() == 0 {
        let mut send = pin!(tx.send(1, &0));
        assert_waits(&mut send).await;
        mark("waited");
        assert_fails(send.await, ErrorKind::Closed, Some(1));
    } else {
        await_mark("waited");
        drop(rx);
    }
    Ok(())
}
