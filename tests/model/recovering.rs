//! What becomes of the program's data when a call fails or panics.

use std::{future::pending, panic::AssertUnwindSafe};

use futures_util::FutureExt;
use rankwire::prelude::*;
use serde::{Deserialize, Serialize, Serializer};

use crate::harness::{assert_fails, job};

#[test]
fn a_started_call_gives_its_buffers_back_after_an_error() {
    job(2, |world| async move {
        let (tx, _rx) = world.channel::<[u8]>("bytes")?;
        let (data, outcome) = tx.start_send(9, vec![1, 2]).recover().await;
        assert_fails(outcome, ErrorKind::InvalidArgument, &[]);
        assert_eq!(data, [1, 2]);

        let len = 1 + world.rank();
        let ((own, _), outcome) =
            world.start_allgather(vec![7; len], vec![0; 2 * len]).recover().await;
        assert_fails(outcome, ErrorKind::Mismatch, &[]);
        assert_eq!(own, vec![7; len]);
        let (gradient, outcome) = world.start_allreduce(vec![0.5; 3], Sum).recover().await;
        assert_fails(outcome, ErrorKind::Mismatch, &[]);
        assert_eq!(gradient, [0.5; 3]);
        Ok(())
    });
}

#[test]
fn a_window_gives_its_elements_back_after_an_error() {
    for (len, fails_to_open) in [(3, true), (3, false), (100_000, true), (100_000, false)] {
        job(2, |world| async move {
            let mut window = world.window::<u32>(len).await?;
            window.local().fill(7);
            let recovered = match (world.rank(), fails_to_open) {
                (1, true) => return Ok(()),
                (1, false) => return window.open().await.map(drop),
                (_, true) => window.open_or_recover().await.err(),
                (_, false) => match window.open_or_recover().await {
                    Ok(epoch) => epoch.close_or_recover().await.err(),
                    Err(early) => Some(early),
                },
            };
            assert_eq!(recovered.expect("it succeeded").elements, Some(vec![7; len]));
            Ok(())
        });
    }
}

#[test]
fn a_panic_in_serialize_breaks_the_group() {
    #[derive(Deserialize)]
    struct Fragile(bool);

    impl Serialize for Fragile {
        fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
            assert!(!self.0, "this value cannot be serialized");
            out.serialize_newtype_struct("Fragile", &self.0)
        }
    }
    job(3, |world| async move {
        let value = Fragile(world.rank() == 1);
        let first = async { world.allgather_values(&value).await };
        let first = AssertUnwindSafe(first).catch_unwind().await;
        assert_eq!(first.is_err(), world.rank() == 1);
        let next = match first {
            Ok(outcome) => outcome,
            Err(_) => world.allgather_values(&Fragile(false)).await,
        };
        assert_eq!(assert_fails(next, ErrorKind::Cancelled, &[]).rank(), Some(1));
        Ok(())
    });
}

/// Adds its messages up, and never finishes with a zero.
struct Total(u32);

impl Actor for Total {
    type Message = u32;
    type Reply = u32;

    async fn handle(&mut self, _: usize, term: u32) -> u32 {
        if term == 0 {
            pending::<()>().await;
        }
        self.0 += term;
        self.0
    }
}

struct Texts;

impl Actor for Texts {
    type Message = String;
    type Reply = u32;

    async fn handle(&mut self, _: usize, _: String) -> u32 {
        unreachable!("it is never spawned")
    }
}

#[test]
fn a_tell_of_the_wrong_type_is_an_error_of_stopped() {
    job(3, |world| async move {
        let running =
            (world.rank() == 0).then(|| world.spawn_actor("total", Total(0))).transpose()?;
        match world.rank() {
            1 => world.actor::<Texts>(0, "total")?.tell(&"one".into()).await?,
            2 => world.actor::<Total>(0, "total")?.tell(&2).await?,
            _ => {}
        }
        world.barrier().await?;
        let Some(running) = running else { return Ok(()) };
        world.actor::<Total>(0, "total")?.stop().await?;
        let (state, outcome) = running.recover().await;
        assert_fails(outcome, ErrorKind::Mismatch, &["total", "rank 1"]);
        assert_eq!(state.unwrap().0, 2);
        world.close().await
    });
}

#[test]
fn tells_that_no_actor_will_handle_are_an_error_of_close() {
    for is_spawned in [true, false] {
        job(2, |world| async move {
            let spawns = world.rank() == 0 && is_spawned;
            let running = spawns.then(|| world.spawn_actor("total", Total(0))).transpose()?;
            if world.rank() == 1 {
                let total = world.actor::<Total>(0, "total")?;
                total.tell(&0).await?;
                total.tell(&1).await?;
            }
            world.barrier().await?;
            drop(running);
            if world.rank() == 0 {
                assert_fails(
                    world.close().await,
                    ErrorKind::Cancelled,
                    &["total", "has not handled 2"],
                );
            }
            Ok(())
        });
    }
}

#[test]
fn leaving_ranks_out_after_the_last_close_is_an_error_and_no_hang() {
    job(4, |world| async move {
        world.close().await?;
        // No link has been made to that one, so it would have to be told.
        let late = [(world.rank() + 2) % 4];
        assert_fails(world.shrink_without(&late).await, ErrorKind::Closed, &["closed"]);
        Ok(())
    });
}
