//! Newcomers that join a running job.

use std::time::Duration;

use crate::{harness::*, recovery::mixed_step};

const NEW: (&str, &str) = ("RANKWIRE_RANK", "new");

async fn until_waiting(world: &Comm, count: usize) -> Result<()> {
    while world.newcomers().await? != count {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(())
}

fn address(job: &mut Processes, mark: &str) -> String {
    job.until(|job| {
        std::fs::read_to_string(job.folder().join(mark)).ok().filter(|text| !text.is_empty())
    })
}

/// Rank 0 dies, two newcomers join through the last rank, and then a third through one of them.
async fn grow_twice() -> Result<()> {
    let mut world = rankwire::init().await?;
    if !world.is_newcomer() {
        world.barrier().await?;
        if world.rank() == 0 {
            die();
        }
        while world.barrier().await.is_ok() {}
        let stale = world.clone();
        world = world.shrink().await?;
        assert_says(
            &assert_fails(stale.grow(1).await, ErrorKind::InvalidArgument, None),
            &["latest group"],
        );
        if world.rank() == 0 {
            mark_with("first", &world.address(1).unwrap());
        }
        until_waiting(&world, 2).await?;
        world = world.grow(2).await?;
    }
    if world.size() == 4 {
        assert_eq!(world.allgather_values(&world.is_newcomer()).await?, [false, false, true, true]);
        if world.rank() == 0 {
            mark_with("second", &world.address(3).unwrap());
        }
        until_waiting(&world, 1).await?;
        world = world.grow(7).await?;
    }
    assert_eq!(
        world.allgather_values(&world.is_newcomer()).await?,
        [false, false, false, false, true]
    );
    assert_eq!(world.allgather_values(&world.world_rank_of(world.rank())).await?, [1, 2, 3, 4, 5]);
    for step in 0..10 {
        assert!(mixed_step(&world, step).await?.is_empty());
    }
    assert_eq!(
        world.route((world.rank() + 1) % 5).await?.transport() == "shm",
        std::env::var("CONFORMANCE_NEAR").is_ok()
    );
    world.barrier().await?;
    world.close().await
}

#[test]
fn the_job_grows_after_rank_0_has_died_and_through_a_newcomer() {
    as_rank(grow_twice());
    for transport in [("CONFORMANCE_NEAR", "1"), ("RANKWIRE_TRANSPORTS", "tcp")] {
        let (mut job, common) = (Processes::of(3), [transport, ("CONFORMANCE_ROUND", "0")]);
        (0..3).for_each(|rank| {
            _ = job.start(rank, &[&common[..], &[("RANKWIRE_JOB", "named")]].concat())
        });
        for mark in ["first", "first", "second"] {
            let root = address(&mut job, mark);
            job.start(0, &[&common[..], &[NEW, ("RANKWIRE_ROOT", &root)]].concat());
        }
        job.expect(
            (0..6).map(|process| {
                (process, if process == 0 { Ending::KILLED } else { Ending::SUCCESS })
            }),
        );
    }
}

#[test]
#[ignore = "needs root and network namespaces"]
fn between_hosts_the_job_grows_onto_new_hosts() {
    as_rank(grow_twice());
    Network::of(5, |network| {
        let mut job = network.start(&[0, 1, 2], &[("CONFORMANCE_ROUND", "0")]);
        for (mark, host) in [("first", 3), ("first", 0), ("second", 4)] {
            let root = address(&mut job, mark);
            network.start_rank(
                &mut job,
                host,
                0,
                &[],
                &[NEW, ("RANKWIRE_ROOT", &root), ("CONFORMANCE_ROUND", "0")],
            );
        }
        job.expect(
            (0..6).map(|process| {
                (process, if process == 0 { Ending::KILLED } else { Ending::SUCCESS })
            }),
        );
    });
}

#[test]
fn newcomers_that_lack_the_secret_or_die_harm_nobody_and_one_outlives_its_sponsor() {
    as_rank(async {
        let mut world = rankwire::init().await?;
        if !world.is_newcomer() {
            await_mark("refused");
            assert_eq!(world.newcomers().await?, 0);
            meet(&world, "counted");
            until_waiting(&world, 1).await?;
            mark("waiting");
            // It dies with the welcome on its way, and is stopped until then so that nothing shows it.
            await_mark("stopped");
            let (grown, ()) = tokio::join!(world.grow(1), async {
                tokio::time::sleep(Duration::from_millis(100)).await;
                mark("welcomed")
            });
            world = grown?;
            assert_eq!(world.allreduce_value(1, Sum).await?, 3);
            meet(&world, "unharmed");
            until_waiting(&world, 1).await?;
            world.barrier().await.ok();
            if world.rank() == 0 {
                die();
            }
            while world.barrier().await.is_ok() {}
            world = world.shrink().await?;
            until_waiting(&world, 1).await?;
            world = world.grow(1).await?;
        }
        assert_eq!(world.allgather_values(&world.world_rank_of(world.rank())).await?, [1, 2, 4]);
        world.close().await
    });
    let mut job = Processes::of(3);
    (0..3).for_each(|rank| _ = job.start(rank, &[]));
    let stranger = job.start(0, &[NEW, ("RANKWIRE_SECRET", "guess")]);
    job.expect_error(stranger, &["newcomer cannot join", "different secrets"]);
    job.mark("refused");
    let wait = |job: &mut Processes, mark: &str| job.until(|job| job.is_marked(mark).then_some(()));
    (0..3).for_each(|rank| wait(&mut job, &format!("counted-{rank}")));
    let dying = job.start(0, &[NEW]);
    wait(&mut job, "waiting");
    signal(job.id(dying), SIGSTOP);
    job.mark("stopped");
    wait(&mut job, "welcomed");
    signal(job.id(dying), SIGKILL);
    (0..3).for_each(|rank| wait(&mut job, &format!("unharmed-{rank}")));
    let last = job.start(0, &[NEW]);
    job.expect([
        (0, Ending::KILLED),
        (1, Ending::SUCCESS),
        (2, Ending::SUCCESS),
        (last, Ending::SUCCESS),
    ]);
}

#[test]
fn a_newcomer_leaves_a_sponsor_that_is_stopped_and_one_that_is_late_is_left_out() {
    as_rank(async {
        let mut world = rankwire::init().await?;
        if !world.is_newcomer() {
            mark_with("root", &world.address(2).unwrap());
            until_waiting(&world, 1).await?;
            world.agree(true).await?;
            if world.rank() == 2 {
                signal(std::process::id(), SIGSTOP);
            }
            world = world.shrink_without(&[2]).await?;
            until_waiting(&world, 1).await?;
            meet(&world, "moved");
            await_mark("stopped");
            world = world.with_deadline(Duration::from_millis(100)).grow(1).await?;
            assert_eq!(world.size(), 2);
            assert_eq!(world.with_deadline(Duration::from_secs(60)).grow(0).await?.size(), 2);
        }
        Ok(())
    });
    let mut job = Processes::of(3);
    (0..3).for_each(|rank| _ = job.start(rank, &[]));
    let root = address(&mut job, "root");
    let newcomer = job.start(0, &[NEW, ("RANKWIRE_ROOT", &root), ("RANKWIRE_PEER_TIMEOUT", "1s")]);
    job.until(|job| job.is_marked("moved-0").then_some(()));
    signal(job.id(newcomer), SIGSTOP);
    job.mark("stopped");
    job.expect_success(0..2);
}
