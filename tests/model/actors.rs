//! Actors and their references.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, future::try_join_all};
use rankwire::{Result, builder, prelude::*};
use rankwire_testkit::wrapped;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::{
    harness::{assert_fails, block_until, job, job_alone, job_with, over},
    heap::live_bytes,
};

/// Keeps its messages, and replies with their number.
#[derive(Default)]
struct Log(Vec<(usize, u64)>);

const POISON: u64 = u64::MAX;

impl Actor for Log {
    type Message = u64;
    type Reply = usize;

    async fn handle(&mut self, from: usize, entry: u64) -> usize {
        assert!(entry != POISON, "poisoned by rank {from}");
        self.0.push((from, entry));
        self.0.len()
    }
}

#[derive(Default)]
struct Echo(Arc<AtomicUsize>);

impl Actor for Echo {
    type Message = String;
    type Reply = String;

    async fn handle(&mut self, _: usize, text: String) -> String {
        self.0.fetch_add(1, SeqCst);
        text
    }
}

fn spawn_on<A: Actor>(world: &Comm, rank: usize, actor: A) -> Result<Option<Running<A>>> {
    (world.rank() == rank).then(|| world.spawn_actor("actor", actor)).transpose()
}

#[test]
fn messages_wait_for_the_spawn_and_keep_each_senders_order() {
    for transport in ["shm", "tcp"] {
        job_with(over(transport), 4, |world| async move {
            let log = world.actor::<Log>(2, "actor")?;
            for entry in 0..100 {
                log.clone().tell(&entry).await?;
            }
            world.barrier().await?;
            let running = spawn_on(&world, 2, Log::default())?;
            let counts = try_join_all((100..300).map(|entry| log.ask(&entry))).await?;
            assert!(counts.is_sorted_by(|a, b| a < b));
            world.barrier().await?;
            if world.rank() == 0 {
                log.tell(&300).await?;
                log.stop().await?;
            }
            if let Some(running) = running {
                let Log(entries) = running.stopped().await?;
                for rank in 0..4 {
                    let own = entries.iter().filter(|entry| entry.0 == rank).map(|entry| entry.1);
                    assert!(own.eq(0..300 + u64::from(rank == 0)), "from rank {rank}");
                }
            }
            world.barrier().await
        });
    }
}

#[test]
fn an_actor_that_was_stopped_or_dropped_gives_closed() {
    for dropped in [false, true] {
        job(3, |world| async move {
            let (running, log) =
                (spawn_on(&world, 0, Log::default())?, world.actor::<Log>(0, "actor")?);
            // Rank 2 calls it for the first time when it is gone.
            if world.rank() < 2 {
                log.ask(&1).await?;
            }
            world.barrier().await?;
            if world.rank() == 1 && !dropped {
                log.stop().await?;
                assert_fails(log.tell(&1).await, ErrorKind::Closed, &[]);
            }
            let _kept = running.filter(|_| !dropped);
            world.barrier().await?;
            assert_fails(log.tell(&1).await, ErrorKind::Closed, &["actor"]);
            let error = assert_fails(log.ask(&1).await, ErrorKind::Closed, &["actor"]);
            assert_eq!(error.rank(), Some(0));
            assert_fails(log.stop().await, ErrorKind::Closed, &[]);
            world.barrier().await
        });
    }
}

#[test]
fn a_panic_fails_the_callers_with_its_text_and_the_rank_lives_on() {
    job(3, |world| async move {
        let (running, log) =
            (spawn_on(&world, 0, Log::default())?, world.actor::<Log>(0, "actor")?);
        let (failed, text) = (ErrorKind::ActorFailed, ["poisoned by rank 1"]);
        if world.rank() == 1 {
            let (before, fatal, after) =
                futures_util::join!(log.ask(&1), log.ask(&POISON), log.ask(&2));
            assert_eq!(before?, 1);
            assert_eq!(assert_fails(fatal, failed, &text).rank(), Some(0));
            assert_fails(after, failed, &text);
        }
        if let Some(running) = running {
            assert_fails(running.stopped().await, failed, &text);
        }
        world.barrier().await?;
        assert_fails(log.tell(&1).await, failed, &text);
        assert_fails(log.ask(&1).await, failed, &text);
        world.barrier().await
    });
}

#[test]
fn a_full_mailbox_holds_the_sender_up() {
    job_with(builder().buffer(64 << 10), 2, |world| async move {
        let (echo, text) = (world.actor::<Echo>(0, "actor")?, "x".repeat(1000));
        let mut accepted = 0;
        while world.rank() == 1
            && let Ok(told) = timeout(Duration::from_millis(200), echo.tell(&text)).await
        {
            told?;
            accepted += 1;
            assert!(accepted < 100, "the mailbox exceeds the buffer");
        }
        world.barrier().await?;
        let handled = Arc::new(AtomicUsize::new(0));
        let _running = spawn_on(&world, 0, Echo(handled.clone()))?;
        if world.rank() == 1 {
            assert_eq!(echo.ask(&text).await?, text);
        }
        let counts = world.allgather_values(&accepted).await?;
        assert_eq!(handled.load(SeqCst), if world.rank() == 0 { counts[1] + 1 } else { 0 });
        Ok(())
    });
}

#[test]
fn asks_in_flight_get_their_own_replies_even_beyond_the_buffer() {
    for transport in ["shm", "tcp"] {
        job_with(over(transport).buffer(64 << 10), 3, |world| async move {
            let _running = spawn_on(&world, 0, Echo::default())?;
            let echo = world.actor::<Echo>(0, "actor")?;
            let text =
                |n: usize| format!("{n} of {}", world.rank()).repeat([1, 900, 50_000][n % 3]);
            let texts: Vec<_> = (0..45).map(text).collect();
            assert!(try_join_all(texts.iter().map(|text| echo.ask(text))).await? == texts);
            world.barrier().await
        });
    }
}

#[test]
fn replies_that_nobody_takes_do_not_hold_the_actor_up() {
    job_with(builder().buffer(64 << 10), 3, |world| async move {
        let _running = spawn_on(&world, 0, Inflater)?;
        let inflater = world.actor::<Inflater>(0, "actor")?;
        assert_eq!(inflater.ask(&1).await?.len(), 1);
        // Every rank has credit now, so its next request leaves in one poll.
        world.barrier().await?;
        let mut unpolled = Box::pin(inflater.ask(&400_000));
        let early = (&mut unpolled).now_or_never();
        world.barrier().await?;
        if world.rank() == 2 {
            drop(unpolled);
            assert_eq!(inflater.ask(&2).await?.len(), 2);
            world.barrier().await?;
            return world.barrier().await;
        }
        world.barrier().await?;
        let reply = match early {
            Some(reply) => reply,
            None => unpolled.await,
        };
        assert_eq!(reply?.len(), 400_000);
        world.barrier().await
    });
}

/// Replies with as many bytes as it is asked for.
struct Inflater;

impl Actor for Inflater {
    type Message = usize;
    type Reply = String;

    async fn handle(&mut self, _: usize, len: usize) -> String {
        "x".repeat(len)
    }
}

#[test]
fn a_dropped_ask_leaks_nothing() {
    job_alone(2, |world| async move {
        let _running = spawn_on(&world, 0, Inflater)?;
        let inflater = world.actor::<Inflater>(0, "actor")?;
        let mut levels = Vec::new();
        for _batch in 0..3 {
            for round in 0..1000 {
                inflater.ask(&if round % 100 == 0 { 300_000 } else { 100 }).now_or_never();
                if round % 10 == 9 {
                    assert_eq!(inflater.ask(&3).await?, "xxx");
                }
            }
            levels.push(live_bytes(&world).await?);
        }
        // The codec keeps a few spare buffers, of which it may take on another in any one batch.
        assert!(
            levels.windows(2).any(|pair| pair[1] - pair[0] < 8 << 10),
            "the heap grew: {levels:?}"
        );
        Ok(())
    });
}

#[test]
fn a_local_call_needs_no_connection() {
    let links = Arc::new(AtomicUsize::new(0));
    let made = links.clone();
    let builder = wrapped("shm", move |real| {
        made.fetch_add(1, SeqCst);
        real
    });
    let meetings = Arc::new(AtomicUsize::new(0));
    job_with(builder, 2, |world| {
        let (links, meetings) = (links.clone(), meetings.clone());
        // A barrier would make a link.
        let meet = move |number: usize| {
            meetings.fetch_add(1, SeqCst);
            block_until(|| meetings.load(SeqCst) >= 2 * number);
        };
        async move {
            let _running = world.spawn_actor("own", Log::default())?;
            assert_eq!(world.actor::<Log>(world.rank(), "own")?.ask(&1).await?, 1);
            meet(1);
            let after_local_calls = links.load(SeqCst);
            meet(2);
            assert_eq!(after_local_calls, 0);
            assert_eq!(world.actor::<Log>(1 - world.rank(), "own")?.ask(&2).await?, 2);
            assert!(links.load(SeqCst) > 0, "the links are not being counted");
            world.barrier().await
        }
    });
}

#[derive(Serialize, Deserialize)]
struct Route(Vec<ActorRef<Relay>>, ActorRef<Log>);

/// Passes a message along its route, to the log at the end.
struct Relay;

impl Actor for Relay {
    type Message = Route;
    type Reply = ActorRef<Log>;

    async fn handle(&mut self, from: usize, Route(mut rest, log): Route) -> ActorRef<Log> {
        log.ask(&(from as u64)).await.unwrap();
        match rest.pop() {
            Some(next) => next.ask(&Route(rest, log)).await.unwrap(),
            None => log,
        }
    }
}

#[test]
fn references_travel_in_messages_replies_channels_and_collectives() {
    job(3, |world| async move {
        let reversed = world.split(0, 9 - world.rank()).await?;
        let _relay = world.spawn_actor("relay", Relay)?;
        let running = spawn_on(&reversed, 2, Log::default())?;
        let relays = world.allgather_values(&world.actor::<Relay>(world.rank(), "relay")?).await?;
        let (tx, rx) = world.channel::<ActorRef<Log>>("log")?;
        if let Some(running) = running {
            let route = Route(vec![relays[2].clone()], reversed.actor(2, "actor")?);
            tx.send(1, &relays[1].ask(&route).await?).await?;
            // The relays on world ranks 1 and 2 are ranks 1 and 0 of the log's group.
            assert_eq!(running.stopped().await?.0, [(1, 0), (0, 1)]);
        } else if world.rank() == 1 {
            rx.recv_from(0).await?.stop().await?;
        }
        world.barrier().await
    });
}

#[test]
fn an_actor_outlives_wrong_calls_a_broken_group_and_callers_that_leave() {
    job(3, |world| async move {
        let running = spawn_on(&world, 0, Log::default())?;
        assert_fails(world.actor::<Log>(3, "actor"), ErrorKind::InvalidArgument, &["0 to 2"]);
        let wrong = world.actor::<Echo>(0, "actor")?;
        assert_fails(wrong.ask(&"x".into()).await, ErrorKind::Mismatch, &["Log", "Echo"]);
        drop(world.barrier());
        let (log, (_tx, rx)) = (world.actor::<Log>(0, "actor")?, world.channel::<u8>("presence")?);
        log.ask(&1).await?;
        if let Some(running) = running {
            assert_fails(rx.recv().await, ErrorKind::Closed, &[]);
            assert_eq!(log.ask(&1).await?, 4);
            log.stop().await?;
            assert_eq!(running.stopped().await?.0.len(), 4);
        }
        Ok(())
    });
}

#[test]
fn an_ask_fails_when_the_actors_rank_leaves_without_spawning_it() {
    job(2, |world| async move {
        if world.rank() == 1 {
            let outcome = world.actor::<Log>(0, "actor")?.ask(&1).await;
            assert_eq!(assert_fails(outcome, ErrorKind::Closed, &[]).rank(), Some(0));
        }
        Ok(())
    });
}

#[test]
fn a_receiver_converts_to_a_stream_that_ends() {
    job(3, |world| async move {
        let (tx, rx) = world.channel::<usize>("stream")?;
        if world.rank() > 0 {
            return tx.send(0, &(10 * world.rank())).await;
        }
        let mut messages: Vec<_> = rx.into_stream().map(Result::unwrap).collect().await;
        messages.sort();
        assert_eq!(messages, [(1, 10), (2, 20)]);
        Ok(())
    });
}

#[test]
fn a_caller_that_stops_polling_halfway_holds_nobody_else_up() {
    for transport in ["shm", "tcp"] {
        job_with(over(transport), 3, |world| async move {
            let _running = spawn_on(&world, 0, Echo::default())?;
            let echo = world.actor::<Echo>(0, "actor")?;
            echo.ask(&String::new()).await?;
            // Beyond the credit, so that it takes a rendezvous and needs further polls.
            let long = "x".repeat(8 << 20);
            let mut stalled = (world.rank() == 1).then(|| Box::pin(echo.ask(&long)));
            if let Some(stalled) = &mut stalled {
                assert!(futures_util::poll!(stalled).is_pending());
            }
            world.barrier().await?;
            for _ in 0..if world.rank() == 2 { 50 } else { 0 } {
                assert_eq!(echo.ask(&"short".to_owned()).await?, "short");
            }
            world.barrier().await?;
            if let Some(stalled) = stalled {
                assert!(stalled.await? == long);
            }
            world.barrier().await
        });
    }
}
