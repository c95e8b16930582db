//! Actors that are restarted, bounded, spawned again, reply later, or are asked too late.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::future::try_join_all;
use rankwire::{ActorOptions, Responder, builder, prelude::*};
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};

use crate::harness::{assert_fails, job, job_with, over};

const HOUR: Duration = Duration::from_secs(3600);

/// Adds numbers up, and panics at 0.
struct Adder(u64);

impl Actor for Adder {
    type Message = u64;
    type Reply = u64;

    async fn handle(&mut self, _: usize, term: u64) -> u64 {
        assert!(term > 0, "nothing to add");
        self.0 += term;
        self.0
    }
}

/// Handles one message for each permit, and counts them.
struct Gated(Arc<Semaphore>, Arc<AtomicUsize>);

impl Actor for Gated {
    type Message = Vec<u8>;
    type Reply = usize;

    async fn handle(&mut self, _: usize, _: Vec<u8>) -> usize {
        self.0.acquire().await.unwrap().forget();
        self.1.fetch_add(1, SeqCst) + 1
    }
}

#[test]
fn a_restarted_actor_keeps_its_references_and_its_mailbox_until_the_policy_gives_up() {
    job(2, |world| async move {
        let options = ActorOptions::new().restart(2, HOUR);
        let running = (world.rank() == 0)
            .then(|| world.spawn_actor_with("adder", options, || Adder(100)))
            .transpose()?;
        let adder = world.actor::<Adder>(0, "adder")?;
        if let Some(running) = running {
            world.barrier().await?;
            assert_eq!(running.restarts(), 2);
            assert_fails(
                running.stopped().await.map(drop),
                ErrorKind::ActorFailed,
                &["nothing to add"],
            );
            return Ok(());
        }
        let (before, poisoned, after) = tokio::join!(adder.ask(&1), adder.ask(&0), adder.ask(&2));
        assert_eq!((before?, after?), (101, 102));
        assert_fails(poisoned, ErrorKind::ActorFailed, &["nothing to add", "restarted"]);
        adder.tell(&0).await?;
        assert_eq!(adder.ask(&3).await?, 103);
        assert_fails(adder.ask(&0).await, ErrorKind::ActorFailed, &["nothing to add"]);
        assert_fails(adder.ask(&1).await, ErrorKind::ActorFailed, &["nothing to add"]);
        world.barrier().await
    });
}

#[test]
fn a_name_is_used_again_by_old_references_and_new_ones() {
    for transport in ["shm", "tcp"] {
        job_with(over(transport), 3, |world| async move {
            let (old, mut earlier) = (world.actor::<Adder>(1, "adder")?, None);
            for round in 0..30 {
                let running = (world.rank() == 1)
                    .then(|| world.spawn_actor("adder", Adder(1000 * round)))
                    .transpose()?;
                // That of a stopped actor has no hold on its successor.
                drop(earlier.take());
                world.barrier().await?;
                old.tell(&1).await?;
                for reference in [&old, &world.actor::<Adder>(1, "adder")?] {
                    assert_eq!(reference.ask(&1).await? / 1000, round);
                }
                world.barrier().await?;
                if world.rank() == round as usize % 3 {
                    let ending =
                        if round % 2 == 0 { old.stop().await } else { old.ask(&0).await.map(drop) };
                    assert_eq!(ending.is_ok(), round % 2 == 0);
                }
                world.barrier().await?;
                if round % 5 < 3 {
                    let kind =
                        if round % 2 == 0 { ErrorKind::Closed } else { ErrorKind::ActorFailed };
                    assert_fails(old.ask(&1).await, kind, &["adder"]);
                }
                match running {
                    Some(running) if round % 4 == 0 => earlier = Some(running),
                    Some(running) => assert_eq!(
                        running.stopped().await.ok().map(|it| it.0),
                        (round % 2 == 0).then_some(1000 * round + 9)
                    ),
                    None => {}
                }
                world.barrier().await?;
            }
            Ok(())
        });
    }
}

#[test]
fn a_flooded_actor_with_a_bound_leaves_room_for_other_messages() {
    const LEN: usize = 10_000;
    let (gate, handled, told) =
        (Arc::new(Semaphore::new(0)), Arc::<AtomicUsize>::default(), Arc::<AtomicUsize>::default());
    job_with(builder().buffer(100 * LEN), 3, |world| {
        let (gate, handled, told) = (gate.clone(), handled.clone(), told.clone());
        async move {
            let (tx, rx) = world.channel::<[u8]>("other")?;
            if world.rank() > 0 {
                let gated = world.actor::<Gated>(0, "gated")?;
                world.barrier().await?;
                let flood = async {
                    for _ in 0..200 {
                        gated.tell(&vec![1; LEN]).await?;
                        told.fetch_add(1, SeqCst);
                    }
                    Ok(())
                };
                let other = async {
                    sleep(Duration::from_millis(100)).await;
                    tx.send(0, &vec![2; 40 * LEN]).await?;
                    world.barrier().await
                };
                tokio::try_join!(flood, other)?;
                return world.barrier().await;
            }
            let (options, shared) =
                (ActorOptions::new().mailbox(5 * LEN), (gate.clone(), handled.clone()));
            let running = world.spawn_actor_with("gated", options, move || {
                Gated(shared.0.clone(), shared.1.clone())
            })?;
            world.barrier().await?;
            // The sends on the channel complete without a receive, which takes room in the buffer.
            world.barrier().await?;
            assert!(told.load(SeqCst) <= 7, "{told:?} messages were let in");
            gate.add_permits(400);
            world.barrier().await?;
            assert_eq!(rx.recv().await?.1.len(), 40 * LEN);
            world.actor::<Gated>(0, "gated")?.stop().await?;
            running.stopped().await?;
            assert_eq!(handled.load(SeqCst), 400);
            Ok(())
        }
    });
}

#[test]
fn a_flood_starves_no_other_caller_of_a_bounded_mailbox() {
    job(3, |world| async move {
        let (gate, options) =
            (Arc::new(Semaphore::new(Semaphore::MAX_PERMITS)), ActorOptions::new().mailbox(3000));
        let _running = world
            .spawn_actor_with("gated", options, move || Gated(gate.clone(), Arc::default()))?;
        let (gated, (tx, rx)) = (world.actor::<Gated>(0, "gated")?, world.channel::<u8>("served")?);
        gated.ask(&vec![]).await?;
        world.barrier().await?;
        match world.rank() {
            1 => {
                let flood = async {
                    loop {
                        gated.tell(&vec![1; 100]).await?
                    }
                };
                tokio::select! { failed = flood => return failed, served = rx.recv_from(2) => drop(served?) }
            }
            2 => {
                for _ in 0..20 {
                    gated.ask(&vec![2; 5000]).await?;
                }
                tx.send(1, &0).await?;
            }
            _ => {}
        }
        world.barrier().await
    });
}

/// Answers all once three have asked. It drops the responder of a 0.
#[derive(Default)]
struct Meeting(Vec<Responder<u64>>, u64);

impl Actor for Meeting {
    type Message = u64;
    type Reply = u64;

    async fn handle(&mut self, _: usize, _: u64) -> u64 {
        self.1
    }

    async fn handle_ask(&mut self, _: usize, term: u64, responder: Responder<u64>) {
        self.1 += term;
        self.0.extend((term > 0).then_some(responder));
        if self.0.len() == 3 {
            self.0.drain(..).for_each(|responder| responder.send(&self.1));
        }
    }
}

#[test]
fn a_handler_replies_later() {
    job(3, |world| async move {
        let running = (world.rank() == 0)
            .then(|| world.spawn_actor("meeting", Meeting::default()))
            .transpose()?;
        let meeting = world.actor::<Meeting>(0, "meeting")?;
        assert_fails(meeting.ask(&0).await, ErrorKind::Cancelled, &["Responder"]);
        assert_eq!(meeting.ask(&(1 << world.rank())).await?, 7);
        world.barrier().await?;
        if world.rank() == 1 {
            let (unanswered, stopped) = tokio::join!(meeting.ask(&1), meeting.stop());
            assert_fails(unanswered, ErrorKind::Closed, &["has stopped"]);
            stopped?;
        }
        world.barrier().await.map(|()| drop(running))
    });
}

#[test]
fn an_ask_that_timed_out_before_its_turn_is_not_run() {
    const SHORT: Duration = Duration::from_millis(20);
    for transport in ["shm", "tcp"] {
        job_with(over(transport), 2, |world| async move {
            let (gate, (tx, rx)) = (Arc::new(Semaphore::new(0)), world.channel::<()>("opened")?);
            let running = world.spawn_actor("gated", Gated(gate.clone(), Arc::default()))?;
            let other = 1 - world.rank();
            let (gated, timed) = (
                world.actor::<Gated>(other, "gated")?,
                world.with_deadline(SHORT).actor::<Gated>(other, "gated")?,
            );
            gated.tell(&vec![]).await?;
            let asks = [0, 10, 100_000].map(|len| gated.ask(&vec![0; len]));
            assert!(timeout(SHORT, try_join_all(asks)).await.is_err());
            assert_eq!(
                assert_fails(timed.ask(&vec![]).await, ErrorKind::TimedOut, &["deadline"])
                    .missing(),
                [other]
            );
            // It follows the withdrawals on the link.
            tokio::try_join!(tx.send(other, &()), rx.recv_from(other))?;
            gate.add_permits(10);
            assert_eq!(gated.ask(&vec![]).await?, 2);
            world.barrier().await.map(|()| drop(running))
        });
    }
}
