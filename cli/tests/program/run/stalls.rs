//! Stall warnings.

use std::future::poll_fn;
use std::pin::pin;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rankwire::prelude::*;

use crate::harness::{Launch, Running, wait_until};
use crate::run::ranks::{Echo, assert_site, compute_until, job, line_of};

const STALL: Duration = Duration::from_secs(1);
const HEADLINE: &str = "has stood still for 1s (RANKWIRE_STALL_WARNING)";

fn start(launch: Launch) -> Running {
    let settings = [("RANKWIRE_STALL_WARNING", "1s"), ("RANKWIRE_BUFFER", "65536")];
    launch.with(|command| command.envs(settings)).start()
}

fn await_warning(job: &Running) -> String {
    let stderr = || fs::read_to_string(job.path("stderr")).unwrap();
    wait_until("a stall warning", || stderr().contains("The waits form"));
    stderr()
}

#[test]
fn one_warning_explains_every_kind_of_wait_and_nothing_fails() {
    let job = start(job("-n 7", async |world| {
        let pair = world.split(usize::from(world.rank() < 2), 0).await?;
        let (tx, rx) = world.channel::<[u8]>("bytes")?;
        world.allreduce_value(1, Sum).await?;
        let mut _running = None;
        match world.rank() {
            0 => {
                compute_until("go");
                _running = Some(world.spawn_actor("echo", Echo)?);
                pair.barrier().await?;
                rx.recv_from(2).await?;
                tx.send(3, &[3]).await?;
                tx.send(6, &[6]).await?;
            }
            1 => pair.barrier().await?,
            2 => tx.send(0, &vec![0; 1 << 20]).await?,
            3 => assert_eq!(rx.recv_from(0).await?, [3]),
            4 => assert_eq!(world.actor::<Echo>(0, "echo")?.ask(&4).await?, 4),
            6 => assert_eq!(rx.recv().await?, (0, vec![6])),
            _ => {}
        }
        assert!(world.agree(true).await?);
        Ok(())
    }));
    await_warning(&job);
    // Time for the other ranks to warn too, or for the warning to be repeated.
    thread::sleep(STALL * 3 / 2);
    job.create("go");
    let warning = job.finish().expect_code(0).stderr;
    assert_eq!(warning.matches(HEADLINE).count(), 1, "{warning}");
    let expected = [
        ("is in no Rankwire call; its last was allreduce", "allreduce_value(1"),
        ("for rank 0 in barrier (collective number 1) at", "barrier().await?,"),
        ("for rank 0 in send on channel \"bytes\" at", "send(0, "),
        ("for rank 0 in recv on channel \"bytes\" at", "recv_from(0)"),
        ("for rank 0 in ask on actor \"echo\" at", "ask(&4)"),
        ("for rank 0 in agree at", "agree(true)"),
        ("for any rank in recv on channel \"bytes\" at", "recv()"),
    ];
    for (rank, (words, code)) in expected.into_iter().enumerate() {
        assert!(line_of(&warning, rank).contains(words), "{warning}");
        assert_site(line_of(&warning, rank), code);
    }
    assert!(warning.ends_with("The waits form no cycle. They come down to rank 0.\n"), "{warning}");
}

#[test]
fn a_cycle_is_shown_without_the_ranks_that_only_hang_on_it() {
    let job = start(job("-n 4", async |world| {
        let (_tx, rx) = world.channel::<u8>("never")?;
        world.barrier().await?;
        rx.recv_from([2, 3, 1, 2][world.rank()]).await.map(drop)
    }));
    let warning = await_warning(&job);
    assert!(warning.contains("a deadlock if it lasts: rank 2 -> 1 -> 3 -> 2."), "{warning}");
}

#[test]
fn a_collective_that_is_not_polled_is_the_fault_of_its_own_rank() {
    let job = start(job("-n 2", async |world| {
        let barrier = world.barrier();
        if world.rank() == 1 {
            compute_until("go");
        }
        barrier.await
    }));
    let warning = await_warning(&job);
    assert!(line_of(&warning, 1).contains("has not polled its barrier"), "{warning}");
    assert!(warning.contains("They come down to rank 1."), "{warning}");
    job.create("go");
    job.finish().expect_code(0);
}

#[test]
fn a_receive_whose_message_has_come_does_not_accuse_the_sender() {
    let job = start(job("-n 2", async |world| {
        let (tx, rx) = world.channel::<u8>("numbers")?;
        if world.rank() == 0 {
            return tx.send(1, &1).await;
        }
        let receive = rx.recv_from(0);
        compute_until("go");
        receive.await.map(drop)
    }));
    let warning = await_warning(&job);
    assert!(line_of(&warning, 1).contains("has not polled its recv"), "{warning}");
    assert!(!warning.contains('\x1b'), "colour codes in a file: {warning:?}");
    job.create("go");
    job.finish().expect_code(0);
}

#[test]
fn an_idle_actor_is_no_stall() {
    let job = start(job("-n 2", async |world| {
        let _running = world.spawn_actor("echo", Echo)?;
        world.actor::<Echo>(1 - world.rank(), "echo")?.ask(&1).await?;
        world.barrier().await?;
        thread::sleep(2 * STALL);
        Ok(())
    }));
    assert_eq!(job.finish().expect_code(0).stderr, "");
}

/// Makes a transfer outlast the warning time by pausing between polls, each of which moves a few MiB.
async fn slowly<T>(transfer: impl Future<Output = T>) -> T {
    let (mut transfer, start) = (pin!(transfer), Instant::now());
    let paced = poll_fn(|context| {
        if start.elapsed() < 2 * STALL {
            thread::sleep(STALL / 10);
        }
        transfer.as_mut().poll(context)
    });
    let output = paced.await;
    assert!(start.elapsed() > 2 * STALL, "the transfer is too short to show anything");
    output
}

#[test]
fn a_long_transfer_that_moves_is_no_stall() {
    let start_case = |(transport, slow_call)| {
        let job = job("-n 2", async |world| {
            let (tx, rx) = world.channel::<[u8]>("bulk")?;
            let mut bytes = vec![0u8; 96 << 20];
            match (env::var("SLOW_CALL").unwrap().as_str(), world.rank()) {
                ("send", 0) => slowly(tx.send(1, &bytes)).await,
                ("send", _) => rx.recv_into(0, &mut bytes).await.map(drop),
                ("recv", 0) => slowly(rx.recv_into(1, &mut bytes)).await.map(drop),
                ("recv", _) => tx.send(0, &bytes).await,
                ("allreduce", 0) => slowly(world.allreduce(&mut bytes, Sum)).await,
                ("allreduce", _) => world.allreduce(&mut bytes, Sum).await,
                (_, 0) => slowly(world.broadcast(&mut bytes, 0)).await,
                (_, _) => world.broadcast(&mut bytes, 0).await,
            }
        });
        let case = [("RANKWIRE_TRANSPORTS", transport), ("SLOW_CALL", slow_call)];
        (case, start(job.with(|command| command.envs(case))))
    };
    let cases = [
        ("shm", "recv"),
        ("tcp", "recv"),
        ("tcp", "send"),
        ("shm", "allreduce"),
        ("tcp", "broadcast"),
    ];
    let outcomes =
        cases.map(start_case).map(|(case, job)| (case, job.finish().expect_code(0).stderr));
    assert!(outcomes.iter().all(|(_, stderr)| stderr.is_empty()), "{outcomes:#?}");
}
