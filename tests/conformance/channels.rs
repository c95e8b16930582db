//! Which receive gets which message.

use futures_util::future::try_join_all;
use tokio::try_join;

use crate::harness::*;

on_every_transport! {
    openings_pair_by_name_and_count: Job::of(2);
    early_messages_wait_for_the_opening: Job::of(2);
    order_holds_per_sender: Job::of(3);
    a_rank_sends_to_itself: Job::of(2);
    concurrent_sends_go_in_call_order: Job::of(2);
    concurrent_receives_go_in_call_order: Job::of(2);
    recv_takes_senders_in_turn: Job::of(4);
    a_message_too_long_for_recv_into_stays_queued: Job::of(2);
    a_rank_out_of_range_is_refused: Job::of(2);
}

/// Small, multi-frame, read-in-place and rendezvous messages, mixed so that any could overtake another.
const MIXED: [usize; 7] = [5 * MIB, 1, 100 * KIB, 0, 300 * KIB, 4096, 17];

async fn openings_pair_by_name_and_count(world: Comm) -> Result<()> {
    let open = |name| world.channel::<u32>(name);
    if world.rank() == 0 {
        let (first, second, other) = (open("a")?.0, open("a")?.0, open("b")?.0);
        other.send(1, &3).await?;
        second.send(1, &2).await?;
        first.send(1, &1).await
    } else {
        let (other, first, second) = (open("b")?.1, open("a")?.1, open("a")?.1);
        assert_eq!(first.recv_from(0).await?, 1);
        assert_eq!(second.recv_from(0).await?, 2);
        assert_eq!(other.recv_from(0).await?, 3);
        Ok(())
    }
}

async fn early_messages_wait_for_the_opening(world: Comm) -> Result<()> {
    if world.rank() == 0 {
        let (tx, _) = world.channel::<[u8]>("early")?;
        for (seed, len) in MIXED.into_iter().enumerate() {
            tx.send(1, &pattern(len, seed)).await?;
        }
    }
    world.barrier().await?;
    if world.rank() == 1 {
        let (_, rx) = world.channel::<[u8]>("early")?;
        for (seed, len) in MIXED.into_iter().enumerate() {
            assert_pattern(&rx.recv_from(0).await?, len, seed);
        }
    }
    Ok(())
}

async fn order_holds_per_sender(world: Comm) -> Result<()> {
    const COUNT: usize = 3000;
    let len_of = |seed: usize| if seed % 100 == 7 { MIXED[seed / 100 % 7] } else { seed % 200 };
    let (tx, rx) = world.channel::<[u8]>("order")?;
    if world.rank() > 0 {
        for seed in 0..COUNT {
            tx.send(0, &pattern(len_of(seed), seed)).await?;
        }
        return Ok(());
    }
    let mut next = [0; 3];
    for _ in 0..2 * COUNT {
        let (from, message) = rx.recv().await?;
        assert_pattern(&message, len_of(next[from]), next[from]);
        next[from] += 1;
    }
    Ok(())
}

async fn a_rank_sends_to_itself(world: Comm) -> Result<()> {
    let ((tx, rx), own) = (world.channel::<[u8]>("self")?, world.rank());
    for (seed, len) in MIXED.into_iter().enumerate() {
        tx.send(own, &pattern(len, seed)).await?;
    }
    for (seed, len) in MIXED.into_iter().enumerate() {
        let (from, message) = rx.recv().await?;
        assert_eq!(from, own);
        assert_pattern(&message, len, seed);
    }
    Ok(())
}

async fn concurrent_sends_go_in_call_order(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<[u8]>("sends")?;
    let messages: Vec<_> = (0..).zip(MIXED).map(|(seed, len)| pattern(len, seed)).collect();
    let peer = 1 - world.rank();
    let sends: Vec<_> = messages.iter().map(|message| tx.send(peer, message)).collect();
    try_join_all(sends.into_iter().rev()).await?;
    for (seed, len) in MIXED.into_iter().enumerate() {
        assert_pattern(&rx.recv_from(peer).await?, len, seed);
    }
    Ok(())
}

async fn concurrent_receives_go_in_call_order(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<[u8]>("receives")?;
    if world.rank() == 0 {
        for (seed, &len) in MIXED[..4].iter().enumerate() {
            tx.send(1, &pattern(len, seed)).await?;
        }
        return Ok(());
    }
    let (first, second, third, fourth) = (rx.recv(), rx.recv_from(0), rx.recv(), rx.recv_from(0));
    let (fourth, third, second, first) = try_join!(fourth, third, second, first)?;
    for (seed, message) in [first.1, second, third.1, fourth].iter().enumerate() {
        assert_pattern(message, MIXED[seed], seed);
    }
    Ok(())
}

async fn recv_takes_senders_in_turn(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<u32>("fair")?;
    let (queued_tx, queued_rx) = world.channel::<u32>("queued")?;
    if world.rank() > 0 {
        for value in 0..50 {
            tx.send(0, &value).await?;
        }
        return queued_tx.send(0, &0).await;
    }
    try_join_all((1..4).map(|from| queued_rx.recv_from(from))).await?;
    for round in 0..50 {
        let mut turn = [rx.recv().await?, rx.recv().await?, rx.recv().await?];
        turn.sort_unstable();
        assert_eq!(turn, [(1, round), (2, round), (3, round)]);
    }
    Ok(())
}

async fn a_message_too_long_for_recv_into_stays_queued(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<[u8]>("long")?;
    for len in MIXED.into_iter().filter(|&len| len > 0) {
        if world.rank() == 0 {
            tx.send(1, &pattern(len, len)).await?;
            continue;
        }
        let mut buffer = vec![0; len + 1];
        let refused = rx.recv_into(0, &mut buffer[..len - 1]).await;
        let error = assert_fails(refused, ErrorKind::InvalidArgument, None);
        assert_says(&error, &[&len.to_string(), &(len - 1).to_string()]);
        let received = rx.recv_into(0, &mut buffer).await?;
        assert_pattern(&buffer[..received], len, len);
    }
    Ok(())
}

async fn a_rank_out_of_range_is_refused(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<u8>("range")?;
    let error = assert_fails(tx.send(2, &0).await, ErrorKind::InvalidArgument, None);
    assert_says(&error, &["rank 2"]);
    assert_fails(rx.recv_from(usize::MAX).await, ErrorKind::InvalidArgument, None);
    Ok(())
}
