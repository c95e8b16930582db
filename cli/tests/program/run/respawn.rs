//! `--respawn`. The ranks are these same tests.

use std::{env, process, thread, time::Duration};

use rankwire::prelude::*;
use rustix::process::{Signal, getpid, kill_process};

use crate::harness::Launch;

/// Rank 0 gives itself each of `signals` in turn, and the job is whole again after each.
pub fn serve_if_rank(signals: &[Signal]) {
    if env::var_os("RANKWIRE_LAUNCHER").is_none() {
        return;
    }
    let work = async {
        let mut world = rankwire::init().await?;
        let (size, mut next) = (3, 0);
        assert_eq!(world.is_newcomer(), env::var("RANKWIRE_RANK").unwrap() == "new");
        loop {
            next = world.broadcast_value(Some(next), 0).await?;
            assert!(world.size() == size && world.agree(true).await?);
            let Some(&signal) = signals.get(next) else { break };
            next += 1;
            if world.rank() == 0 {
                kill_process(getpid(), signal).unwrap();
                thread::sleep(Duration::from_secs(600));
            }
            assert!(!world.agree(false).await?);
            world = world.shrink().await?;
            while world.newcomers().await? == 0 {
                thread::sleep(Duration::from_millis(10));
            }
            world = world.grow(1).await?;
        }
        println!(
            "\nsum {} as {}",
            world.allreduce_value(1, Sum).await?,
            world.world_rank_of(world.rank())
        );
        world.close().await
    };
    rankwire::block_on(work).unwrap();
    process::exit(0);
}

#[track_caller]
pub fn expect_whole(launch: Launch, world_ranks: [usize; 3]) {
    let job = launch.run().expect_code(0);
    let sums = Vec::from_iter(job.sorted_lines().into_iter().filter(|it| it.starts_with("sum")));
    assert_eq!(sums, world_ranks.map(|rank| format!("sum 3 as {rank}")), "{}", job.stderr);
    assert_eq!(job.notices().iter().filter(|it| it.contains("has joined")).count(), world_ranks[0]);
}

#[test]
fn every_first_rank_and_then_a_replacement_is_replaced() {
    serve_if_rank(&[Signal::KILL; 4]);
    let name = "run::respawn::every_first_rank_and_then_a_replacement_is_replaced";
    expect_whole(Launch::test_as_ranks("-n 3 --respawn 4", name), [4, 5, 6]);
}

#[test]
fn a_rank_that_is_given_up_is_killed_and_replaced() {
    serve_if_rank(&[Signal::STOP]);
    let name = "run::respawn::a_rank_that_is_given_up_is_killed_and_replaced";
    expect_whole(
        Launch::test_as_ranks("-n 3 --respawn 1 -x RANKWIRE_PEER_TIMEOUT=1s", name),
        [1, 2, 3],
    );
}

#[test]
fn a_replacement_that_is_never_let_in_does_not_hold_the_job_up() {
    let name = "run::respawn::a_replacement_that_is_never_let_in_does_not_hold_the_job_up";
    if env::var_os("RANKWIRE_LAUNCHER").is_some() {
        let work = async {
            let world = rankwire::init().await?;
            world.agree(true).await?;
            if world.rank() == 0 {
                process::exit(3);
            }
            world.agree(false).await?;
            let rest = world.shrink().await?;
            while rest.newcomers().await? == 0 {
                thread::sleep(Duration::from_millis(10));
            }
            rest.close().await
        };
        process::exit(rankwire::block_on(work).is_err().into());
    }
    let job = Launch::test_as_ranks("-n 3 --respawn 5", name).run().expect_code(0);
    assert!(job.notices()[0].contains("rank 0 exited with status 3"), "{}", job.stderr);
}

#[test]
fn a_rank_that_fails_because_of_a_replacement_names_its_place() {
    let name = "run::respawn::a_rank_that_fails_because_of_a_replacement_names_its_place";
    if env::var_os("RANKWIRE_LAUNCHER").is_some() {
        let work = async {
            let mut world = rankwire::init().await?;
            if !world.is_newcomer() {
                world.agree(true).await?;
                if world.rank() == 2 {
                    process::exit(3);
                }
                world.agree(false).await?;
                world = world.shrink().await?;
                while world.newcomers().await? == 0 {
                    thread::sleep(Duration::from_millis(10));
                }
                world = world.grow(1).await?;
            }
            world.agree(true).await?;
            if world.rank() == 2 {
                process::exit(4);
            }
            world.barrier().await
        };
        process::exit(rankwire::block_on(work).is_err().into());
    }
    let job = Launch::test_as_ranks("-n 3 --respawn 1", name).run();
    let count = |text| job.notices().iter().filter(|it| it.contains(text)).count();
    assert_eq!(count("exited with status 1"), 2, "{}", job.stderr);
    assert!(count("after a call failed because of rank 2") > 0, "{}", job.stderr);
}
