//! What the engine keeps, and what it does when its own code or a link's goes wrong.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    task::Waker,
    thread,
};

use futures_util::future::try_join;
use rankwire::{
    internals::{Algorithm, last_algorithm},
    prelude::*,
};
use rankwire_testkit::wrapped;
use rankwire_transport_api::{
    frame::Header,
    link::{Arrival, Link, Sent},
    span::Span,
};

use crate::{harness::*, heap::live_bytes};

struct Echo;

impl Actor for Echo {
    type Message = u8;
    type Reply = u8;

    async fn handle(&mut self, _from: usize, byte: u8) -> u8 {
        byte
    }
}

#[test]
fn a_stopped_actor_leaves_only_that_it_has_stopped() {
    job_alone(2, |world| async move {
        let (other, mut live) = (1 - world.rank(), Vec::new());
        for index in 0..600 {
            let name = format!("task {index}");
            let (running, actor) =
                (world.spawn_actor(&name, Echo)?, world.actor::<Echo>(other, &name)?);
            actor.ask(&1).await?;
            try_join(actor.stop(), running.stopped()).await?;
            if index % 500 == 99 {
                live.push(live_bytes(&world).await?);
            }
        }
        assert!(live[1] - live[0] < 2 * 500 * 64, "{live:?}");
        assert_fails(
            world.actor::<Echo>(other, "task 0")?.ask(&1).await,
            ErrorKind::Closed,
            &["has stopped"],
        );

        world.barrier().await
    });
}

/// Runs `hook` with the length of each body that is sent, and with 0 at each peek.
struct Hooked<F>(Box<dyn Link>, F);

impl<F: Fn(usize) + Send> Link for Hooked<F> {
    fn send(&mut self, header: Header, prefix: &[u8], body: &[u8]) -> Sent {
        self.1(body.len());
        self.0.send(header, prefix, body)
    }

    fn flush(&mut self) -> bool {
        self.0.flush()
    }

    fn peek(&mut self) -> io::Result<Option<Arrival>> {
        self.1(0);
        self.0.peek()
    }

    fn payload(&mut self) -> io::Result<Span<'_>> {
        self.0.payload()
    }

    fn consume(&mut self, len: usize) {
        self.0.consume(len);
    }

    fn arm(&mut self, waker: &Waker, room: bool) {
        self.0.arm(waker, room);
    }

    fn disarm(&mut self) {
        self.0.disarm();
    }

    fn peek_nanos(&self) -> u32 {
        self.0.peek_nanos()
    }
}

#[test]
fn a_thread_that_is_stuck_in_a_bulk_copy_holds_no_lock() {
    static IS_STUCK: AtomicBool = AtomicBool::new(false);
    static IS_RELEASED: AtomicBool = AtomicBool::new(false);
    let stick = |len| {
        if len == 9999 {
            IS_STUCK.store(true, SeqCst);
            block_until(|| IS_RELEASED.load(SeqCst));
        }
    };
    job_with(wrapped("shm", move |link| Box::new(Hooked(link, stick))), 3, |world| async move {
        let apart = world.split((world.rank() == 1).into(), 0).await?;
        let (tx, rx) = world.channel::<[u8]>("bulk")?;
        let sender = (world.rank() == 0).then(|| {
            let tx = tx.clone();
            thread::spawn(move || rankwire::block_on(tx.send(1, &[1; 9999])))
        });
        block_until(|| IS_STUCK.load(SeqCst));
        if let Some(sender) = sender {
            assert_eq!(apart.allreduce_value(1, Sum).await?, 2);
            // Even a call to the same peer returns, and waits its turn.
            let later = tx.send(1, &[2]);
            IS_RELEASED.store(true, SeqCst);
            later.await?;
            sender.join().unwrap()?;
        } else if world.rank() == 1 {
            assert_eq!((rx.recv_from(0).await?.len(), rx.recv_from(0).await?), (9999, vec![2]));
        } else {
            apart.allreduce_value(1, Sum).await?;
        }
        world.barrier().await
    });
}

#[test]
fn a_panic_on_the_progress_thread_is_an_error_of_the_calls() {
    let is_due = Arc::new(AtomicBool::new(false));
    let (due, passed) = (is_due.clone(), Arc::new(AtomicUsize::new(0)));
    let builder = wrapped("tcp", move |link| {
        let due = due.clone();
        Box::new(Hooked(link, move |_| {
            assert!(
                thread::current().name() != Some("rankwire") || !due.swap(false, SeqCst),
                "a faulty link"
            )
        }))
    });
    job_with(builder.peer_timeout(std::time::Duration::from_secs(2)), 2, |world| {
        let (is_due, passed) = (is_due.clone(), passed.clone());
        async move {
            let (_tx, rx) = world.channel::<u8>("silent")?;
            world.barrier().await?;
            if passed.fetch_add(1, SeqCst) == 1 {
                is_due.store(true, SeqCst);
            }
            let error = rx.recv_from(1 - world.rank()).await.unwrap_err();
            assert!(
                error.kind() == ErrorKind::PeerLost || error.to_string().contains("a faulty link"),
                "{error}"
            );
            Ok(())
        }
    });
}

#[test]
fn a_short_scatterv_piggybacks_however_uneven_its_parts() {
    job_with(rankwire::builder().algorithm("doubling"), 9, |world| async move {
        let part = |rank: usize| noise::<u8>(2, rank, if rank == 4 { 40_000 } else { 3 });
        let parts = Vec::from_iter((0..9).map(part));
        assert_eq!(world.scatterv(&parts, 1).await?, part(world.rank()));
        assert_eq!(last_algorithm(&world).unwrap().0, "doubling");
        Ok(())
    });
}

#[test]
fn the_setting_forces_each_algorithm_and_copy_path() {
    for (index, (algorithm, name)) in Algorithm::ALL
        .iter()
        .map(|&it| (it, it.name()))
        .filter(|(it, _)| *it != Algorithm::Staged)
        .enumerate()
    {
        let copies = ["one-copy", "two-copies"][index % 2];
        job_with(
            rankwire::builder().algorithm(format!("{name}, {copies}")),
            4,
            move |world| async move {
                let (own, mut all) = (vec![world.rank() as u32; 4000], vec![1u32; 4000]);
                let expected: Vec<_> = match algorithm {
                    Algorithm::Tree => {
                        world.broadcast(&mut all, 0).await.map(|()| vec![1; 4000])?
                    }
                    Algorithm::Bruck => world
                        .alltoall(&own, &mut all)
                        .await
                        .map(|()| (0..4000).map(|index| index / 1000).collect())?,
                    _ => world.allreduce_into(&own, &mut all, Sum).await.map(|()| vec![6; 4000])?,
                };
                assert_eq!(
                    (all, last_algorithm(&world)),
                    (expected, Some((name, "RANKWIRE_ALGORITHM forces it")))
                );
                let ((tx, rx), long) =
                    (world.channel::<[u8]>("long")?, |rank| noise::<u8>(1, rank, 1 << 20));
                let (_, received) = try_join(
                    tx.send(world.rank() ^ 1, &long(world.rank())),
                    rx.recv_from(world.rank() ^ 1),
                )
                .await?;
                assert!(received == long(world.rank() ^ 1));
                Ok(())
            },
        );
    }
}

/// Each rank first waits for the call that the other has left unattended.
#[test]
fn started_calls_end_in_whatever_order_they_are_awaited() {
    for len in [1, 100_000, 600_000] {
        job(2, move |world| async move {
            let mut started = Vec::from_iter(
                (1..=6).map(|value| (value, world.start_allreduce(vec![value; len], Sum))),
            );
            if world.rank() == 1 {
                started.reverse();
            }
            for (value, pending) in started {
                assert!(pending.await? == vec![2u32 * value; len]);
            }
            Ok(())
        });
    }
}

#[test]
fn a_started_call_that_was_awaited_for_a_moment_ends_while_its_rank_computes() {
    static ENDED: AtomicUsize = AtomicUsize::new(0);
    for (turn, len) in [1, 100_000, 600_000].into_iter().enumerate() {
        job(2, move |world| async move {
            let (tx, rx) = world.channel::<()>("go")?;
            if world.rank() == 1 {
                rx.recv_from(0).await?;
                world.allreduce(&mut vec![1u32; len], Sum).await?;
                world.allreduce(&mut vec![1u32; len], Sum).await?;
                ENDED.fetch_add(1, SeqCst);
                return Ok(());
            }
            let [mut first, second] = [(); 2].map(|()| world.start_allreduce(vec![1u32; len], Sum));
            assert!(futures_util::poll!(&mut first).is_pending());
            tx.send(1, &()).await?;
            block_until(|| ENDED.load(SeqCst) > turn);
            assert!(first.await? == vec![2; len] && second.await? == vec![2; len]);
            Ok(())
        });
    }
}

#[test]
fn a_task_yields_although_its_started_calls_end_at_once() {
    job(1, |world| async move {
        let mut calls = std::pin::pin!(async {
            for _ in 0..5000 {
                world.start_allreduce(vec![1u8], Sum).await?;
            }
            Ok(())
        });
        assert!(futures_util::poll!(&mut calls).is_pending());
        calls.await
    });
}
