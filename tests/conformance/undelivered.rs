//! What was accepted arrives, or somebody gets an error, however its sender goes on.

use std::{pin::pin, thread, time::Duration};

use futures_util::{StreamExt, TryStreamExt, poll};
use rankwire::Sender;

use crate::harness::*;

on_every_transport! {
    dropped_sends_arrive_before_a_close_or_an_exit: Job::of(2).parting().rounds(2);
    a_dropped_send_that_fails_is_reported_by_close: Job::of(2).ending(1, Ending::KILLED);
    a_worker_that_panics_is_named_to_the_collector: Job::of(3);
    a_slow_rank_gets_all_of_a_shuffle: Job::of(3);
    a_send_that_is_dropped_in_flight_leaves_nothing_past_the_next_message: Job::of(2);
    tells_are_handled_before_a_stop_or_a_close: Job::of(3).parting().rounds(2);
    a_first_tell_to_a_rank_that_is_closing_is_refused: Job::of(2).parting();
    an_actor_that_panics_does_not_end_its_stream: Job::of(2).parting();
    close_answers_for_a_running_and_a_pending_that_are_kept: Job::of(2).parting().rounds(2);
    an_ask_after_a_shrink_is_applied_once: Job::of(3).ending(2, Ending::KILLED);
}

async fn dropped_sends_arrive_before_a_close_or_an_exit(world: Comm) -> Result<()> {
    link_ring(&world).await?;
    let (tx, rx) = world.channel::<[u8]>("started")?;
    if world.rank() == 0 {
        (0..8).for_each(|seed| drop(tx.start_send(1, pattern(2 * MIB, seed))));
        mark("started");
        return if round() == 0 { world.close().await } else { Ok(()) };
    }
    drop(tx);
    await_mark("started");
    let messages: Vec<_> = rx.into_stream().try_collect().await?;
    assert_eq!(messages.len(), 8);
    (0..8).for_each(|seed| assert_pattern(&messages[seed].1, 2 * MIB, seed));
    Ok(())
}

async fn a_dropped_send_that_fails_is_reported_by_close(world: Comm) -> Result<()> {
    link_ring(&world).await?;
    let (tx, _rx) = world.channel::<[u8]>("started")?;
    if world.rank() == 1 {
        await_mark("started");
        die();
    }
    drop(tx.start_send(1, vec![0; 64 * MIB]));
    mark("started");
    assert_fails(world.close().await, ErrorKind::PeerLost, Some(1));
    Ok(())
}

async fn a_worker_that_panics_is_named_to_the_collector(world: Comm) -> Result<()> {
    let (rank, (tx, rx)) = (world.rank(), world.channel::<u32>("results")?);
    if rank > 0 {
        let work = tokio::spawn(async move {
            for result in 0..100 {
                assert!(rank == 1 || result < 50, "the worker fails halfway");
                tx.send(0, &result).await.unwrap();
            }
        });
        assert_eq!(work.await.is_err(), rank == 2);
        return world.barrier().await;
    }
    drop(tx);
    let (mut results, mut from_failed) = (pin!(rx.into_stream()), 0);
    let error = loop {
        match results.next().await.expect("the stream ended normally") {
            Ok((from, _)) => from_failed += usize::from(from == 2),
            Err(error) => break error,
        }
    };
    assert_says(&assert_fails::<()>(Err(error), ErrorKind::Cancelled, Some(2)), &["panic"]);
    assert_eq!(from_failed, 50);
    // The other worker's sends must not fail for want of a receiver.
    world.barrier().await
}

async fn a_slow_rank_gets_all_of_a_shuffle(world: Comm) -> Result<()> {
    let (rank, (tx, rx)) = (world.rank(), world.channel::<u32>("shuffle")?);
    let sending = async move {
        for item in 0..100 {
            if (rank, item) == (1, 50) {
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
            for to in 0..3 {
                tx.send(to, &item).await?;
            }
        }
        Ok(())
    };
    let ((), items) = tokio::try_join!(sending, rx.into_stream().try_collect::<Vec<_>>())?;
    assert_eq!(items.len(), 300);
    Ok(())
}

async fn a_send_that_is_dropped_in_flight_leaves_nothing_past_the_next_message(
    world: Comm,
) -> Result<()> {
    link_ring(&world).await?;
    let (tx, rx) = world.channel::<[u8]>("dropped")?;
    for (len, polls) in [MIB, 16 * MIB].into_iter().flat_map(|len| [1, 2, 3, 6].map(|n| (len, n))) {
        let mut room = vec![SCRIBBLE; len];
        world.barrier().await?;
        if world.rank() == 0 {
            let message = pattern(len, polls);
            let mut sending = Box::pin(tx.send(1, &message));
            for _ in 0..polls {
                thread::sleep(Duration::from_millis(1));
                if poll!(&mut sending).is_ready() {
                    break;
                }
            }
            drop(sending);
            tx.send(1, b"four").await?;
            continue;
        }
        let mut received = rx.recv_into(0, &mut room).await?;
        if received == len {
            assert_pattern(&room, len, polls);
            room.fill(SCRIBBLE);
            received = rx.recv_into(0, &mut room).await?;
        }
        assert_eq!(&room[..received], b"four");
        assert!(is_all(&room[4..], SCRIBBLE), "after {polls} polls of {len}");
    }
    Ok(())
}

/// Counts its messages, slowly.
struct Counter(u32);

impl Actor for Counter {
    type Message = u32;
    type Reply = u32;

    async fn handle(&mut self, _: usize, step: u32) -> u32 {
        tokio::time::sleep(Duration::from_millis(3)).await;
        self.0 += step;
        self.0
    }
}

async fn tells_are_handled_before_a_stop_or_a_close(world: Comm) -> Result<()> {
    link_ring(&world).await?;
    let running =
        (world.rank() == 0).then(|| world.spawn_actor("count", Counter(0))).transpose()?;
    let counter = world.actor::<Counter>(0, "count")?;
    for _ in 0..10 {
        counter.tell(&1).await?;
    }
    world.barrier().await?;
    let Some(running) = running else { return world.close().await };
    match round() {
        0 => counter.stop().await?,
        _ => world.close().await?,
    }
    assert_eq!(running.stopped().await?.0, 30);
    Ok(())
}

/// Holds its rank's `close` up until the mark `told`, and then tries to start more work.
struct Lingering(Comm);

impl Actor for Lingering {
    type Message = ();
    type Reply = ();

    async fn handle(&mut self, _: usize, (): ()) {
        let (_, late) = self.0.channel::<u8>("early").unwrap();
        assert_fails(late.recv().await, ErrorKind::Closed, None);
        mark("closing");
        tokio::task::spawn_blocking(|| await_mark("told")).await.unwrap();
        assert_fails(self.0.spawn_actor("late", Counter(0)), ErrorKind::Closed, None);
        let (_, late) = self.0.channel::<u8>("late").unwrap();
        assert_fails(late.recv().await, ErrorKind::Closed, None);
    }
}

async fn a_first_tell_to_a_rank_that_is_closing_is_refused(world: Comm) -> Result<()> {
    link_ring(&world).await?;
    if world.rank() == 1 {
        await_mark("closing");
        let told = world.actor::<Counter>(0, "absent")?.tell(&1).await;
        mark("told");
        assert_fails(told, ErrorKind::Closed, Some(0));
        return Ok(());
    }
    let running = world.spawn_actor("lingering", Lingering(world.clone()))?;
    world.actor::<Lingering>(0, "lingering")?.tell(&()).await?;
    world.close().await?;
    running.stopped().await.map(drop)
}

struct Fragile(Sender<u32>);

impl Actor for Fragile {
    type Message = ();
    type Reply = ();

    async fn handle(&mut self, _: usize, (): ()) {
        self.0.send(1, &7).await.unwrap();
        panic!("the batch fails halfway");
    }
}

async fn an_actor_that_panics_does_not_end_its_stream(world: Comm) -> Result<()> {
    link_ring(&world).await?;
    let (tx, rx) = world.channel::<u32>("batch")?;
    if world.rank() == 0 {
        let running = world.spawn_actor("fragile", Fragile(tx))?;
        world.actor::<Fragile>(0, "fragile")?.tell(&()).await?;
        assert_fails(running.stopped().await.map(drop), ErrorKind::ActorFailed, Some(0));
    } else {
        assert_eq!(rx.recv_from(0).await?, 7);
        assert_fails(rx.recv_from(0).await, ErrorKind::Cancelled, Some(0));
    }
    world.barrier().await
}

async fn close_answers_for_a_running_and_a_pending_that_are_kept(world: Comm) -> Result<()> {
    link_ring(&world).await?;
    let (tx, rx) = world.channel::<[u8]>("refused")?;
    drop(rx);
    let _running = world.spawn_actor("count", Counter(0))?;
    if world.rank() == 1 && round() == 0 {
        world.actor::<Fragile>(0, "count")?.tell(&()).await?;
    }
    world.barrier().await?;
    match (world.rank(), round()) {
        (0, 0) => drop(assert_fails(world.close().await, ErrorKind::Mismatch, None)),
        (0, _) => {
            std::mem::forget(tx.start_send(1, vec![0; 64 * MIB]));
            assert_fails(world.close().await, ErrorKind::Closed, Some(1));
        }
        _ => world.close().await?,
    }
    Ok(())
}

async fn an_ask_after_a_shrink_is_applied_once(world: Comm) -> Result<()> {
    link_ring(&world).await?;
    let _running =
        (world.rank() == 0).then(|| world.spawn_actor("count", Counter(0))).transpose()?;
    let counter = world.actor::<Counter>(0, "count")?;
    if world.rank() == 1 {
        assert_eq!(counter.ask(&1).await?, 1);
    }
    world.barrier().await?;
    meet(&world, "asked");
    if world.rank() == 2 {
        die();
    }
    assert_fails(world.barrier().await, ErrorKind::PeerLost, Some(2));
    let applied = world.rank() == 1 && counter.ask(&10).await.is_ok();
    let survivors = world.shrink().await?;
    if world.rank() == 1 {
        assert_eq!(counter.ask(&100).await?, if applied { 111 } else { 101 });
    }
    survivors.barrier().await
}
