//! A rank that forks, as data loaders and snapshots do.

use std::{panic, thread, time::Duration};

use futures_util::FutureExt;

use crate::harness::*;

on_every_transport! {
    nothing_that_a_child_drops_or_calls_touches_its_parent: Job::of(2).parting();
    // With this timeout, only the end of its sockets can tell of the death within the time limit.
    a_rank_with_a_living_child_is_missed_when_it_dies:
        Job::of(2).ending(1, Ending::KILLED).set("RANKWIRE_PEER_TIMEOUT", "1000s");
}

/// Returns the child's id in the parent, and `None` in the child.
fn fork() -> Option<libc::pid_t> {
    // SAFETY: the children here take only locks that glibc and the library make safe across a fork.
    let child = unsafe { libc::fork() };
    assert!(child >= 0);
    (child > 0).then_some(child)
}

/// Ends a child through the exit handlers, with a status that tells whether `checks` passed.
fn end_child(checks: impl FnOnce()) -> ! {
    std::process::exit(panic::catch_unwind(panic::AssertUnwindSafe(checks)).is_err().into())
}

fn assert_succeeds(child: libc::pid_t) {
    let mut status = 0;
    // SAFETY: `status` is valid for the call.
    assert_eq!((unsafe { libc::waitpid(child, &raw mut status, 0) }, status), (child, 0));
}

#[track_caller]
fn assert_refused<T>(call: impl Future<Output = Result<T>>) {
    let outcome = call.now_or_never().expect("a call in a child must not wait");
    assert_says(&assert_fails(outcome, ErrorKind::InvalidArgument, None), &["forked"]);
}

struct Echo;

impl Actor for Echo {
    type Message = u8;
    type Reply = u8;

    async fn handle(&mut self, _: usize, byte: u8) -> u8 {
        byte
    }
}

async fn nothing_that_a_child_drops_or_calls_touches_its_parent(world: Comm) -> Result<()> {
    link_ring(&world).await?;
    let (rank, peer) = (world.rank(), 1 - world.rank());
    let (mut buffer, mut window) = (world.alloc::<u8>(MIB)?, world.window::<u8>(MIB).await?);
    fill(&mut buffer, rank);
    fill(window.local(), rank);
    let (tx, rx) = world.channel::<[u8]>("forked")?;
    let (running, echo) = (world.spawn_actor("echo", Echo)?, world.actor::<Echo>(peer, "echo")?);
    let pending = tx.start_send(peer, pattern(8 * MIB, rank));

    let Some(child) = fork() else {
        end_child(|| {
            await_mark(&format!("overwritten-{rank}"));
            assert_pattern(&buffer, MIB, rank);
            buffer.fill(0);
            window.local().fill(0);
            assert_refused(tx.send(peer, b"from the child"));
            assert_refused(rx.recv());
            assert_refused(world.barrier());
            assert_refused(world.start_allreduce(vec![1], Sum));
            assert_refused(world.duplicate());
            assert_refused(world.route(peer));
            assert_refused(echo.ask(&1));
            assert_refused(window.open());
            assert_refused(pending);
            assert_refused(world.close());
            assert_refused(rankwire::init());
            drop((buffer, tx, rx, running, echo, world));
        })
    };
    fill(&mut buffer, rank + 2);
    mark(&format!("overwritten-{rank}"));
    assert_succeeds(child);

    assert_pattern(&buffer, MIB, rank + 2);
    assert_pattern(window.local(), MIB, rank);
    assert_pattern(&rx.recv_from(peer).await?, 8 * MIB, peer);
    pending.await?;
    let (_, received) = tokio::try_join!(tx.send(peer, &buffer), rx.recv_from(peer))?;
    assert_pattern(&received, MIB, peer + 2);
    assert_eq!(echo.ask(&7).await?, 7);
    world.barrier().await?;
    world.close().await
}

async fn a_rank_with_a_living_child_is_missed_when_it_dies(world: Comm) -> Result<()> {
    link_ring(&world).await?;
    if world.rank() == 1 {
        let Some(_) = fork() else {
            end_child(|| {
                // SAFETY: the call takes no memory.
                unsafe { libc::alarm(Processes::TIME_LIMIT.as_secs() as u32 + 5) };
                await_mark("missed");
                mark("outlived");
            })
        };
        thread::sleep(Duration::from_millis(20));
        die();
    }
    assert_fails(world.barrier().await, ErrorKind::PeerLost, Some(1));
    mark("missed");
    await_mark("outlived");
    Ok(())
}
