//! Deadlines, revoking a group, and leaving out a rank that hangs.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use rankwire::{Result, prelude::*};
use tokio::sync::Barrier;

use crate::harness::{assert_fails, job};

const DEADLINE: Duration = Duration::from_millis(300);

/// The `hung` ranks make no call until the `others` have ended.
fn job_with_hung<F>(
    size: usize,
    hung: &'static [usize],
    others: impl Fn(Comm) -> F + Clone + Send + 'static,
) where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let end = Arc::new(Barrier::new(size));
    job(size, |world| {
        let (end, others) = (end.clone(), others.clone());
        async move {
            world.agree(true).await?;
            // A rank that is left out at once might still be in that call.
            end.wait().await;
            if !hung.contains(&world.rank()) {
                others(world).await?;
                end.wait().await;
                return Ok(());
            }
            end.wait().await;
            assert!(world.barrier().await.is_err());
            let error = assert_fails(
                world.shrink().await,
                ErrorKind::PeerLost,
                &["without this rank", "shrink_without"],
            );
            assert_eq!(error.rank(), Some(world.rank()));
            Ok(())
        }
    });
}

#[test]
fn ranks_that_hang_are_named_and_left_out_however_many() {
    for (size, hung) in [(5, &[3][..]), (4, &[0]), (2, &[0]), (5, &[0, 1, 4])] {
        job_with_hung(size, hung, move |world| async move {
            let start = Instant::now();
            let error = assert_fails(
                world.with_deadline(DEADLINE).allreduce_value(1, Sum).await,
                ErrorKind::TimedOut,
                &["deadline"],
            );
            assert_eq!((error.missing(), error.rank()), (hung, Some(hung[0])));
            assert!(world.rank() > 2 || start.elapsed() >= DEADLINE / 10);
            let rest = world.shrink_without(error.missing()).await?;
            assert_eq!(
                rest.allgather_values(&world.rank()).await?,
                Vec::from_iter((0..size).filter(|it| !hung.contains(it)))
            );
            Ok(())
        });
    }
}

#[test]
fn the_union_is_left_out_and_shrink_itself_names_who_is_late() {
    job_with_hung(6, &[1, 2, 3], |world| async move {
        let named: &[usize] = match world.rank() {
            0 => &[1],
            4 => &[2],
            _ => &[],
        };
        let outcome = world.with_deadline(DEADLINE).shrink_without(named).await;
        // Another may have left the last one out before this rank's deadline.
        let rest = match outcome {
            Err(error) => {
                assert!(error.missing().iter().all(|&rank| rank == 3), "{error}");
                world.shrink_without(error.missing()).await?
            }
            Ok(rest) => rest,
        };
        assert!(rest.size() == 3 && rest.world_rank_of(1) == 4);
        Ok(())
    });
}

#[test]
fn an_agree_that_times_out_on_one_rank_is_true_on_none() {
    let timed_out = Arc::new(Barrier::new(2));
    job(3, move |world| {
        let timed_out = timed_out.clone();
        async move {
            if world.rank() == 1 {
                assert_fails(
                    world.with_deadline(DEADLINE).agree(true).await,
                    ErrorKind::TimedOut,
                    &[],
                );
            }
            if world.rank() > 0 {
                timed_out.wait().await;
            }
            assert!(world.rank() == 1 || !world.agree(true).await?);
            assert_eq!(world.shrink().await?.size(), 3);
            Ok(())
        }
    });
}

#[test]
fn a_rank_that_only_waits_for_the_hung_one_is_not_named() {
    job_with_hung(4, &[3], |world| async move {
        let (_tx, rx) = world.channel::<u8>("nothing")?;
        if world.rank() == 2 {
            assert!(rx.recv_from(3).await.is_err());
            return world.shrink().await?.barrier().await;
        }
        let error =
            assert_fails(world.with_deadline(DEADLINE).barrier().await, ErrorKind::TimedOut, &[]);
        assert_eq!(error.missing(), [3]);
        world.shrink_without(error.missing()).await?.barrier().await
    });
}

#[test]
fn a_deadline_passes_behind_a_call_that_has_none() {
    struct Sink;
    impl Actor for Sink {
        type Message = Vec<u8>;
        type Reply = ();
        async fn handle(&mut self, _: usize, _: Vec<u8>) {}
    }
    crate::harness::job_with(rankwire::builder().buffer(0), 2, |world| async move {
        if world.rank() == 0 {
            let [plain, timed] = [&world, &world.with_deadline(DEADLINE)]
                .map(|it| it.actor::<Sink>(1, "unspawned").unwrap());
            let long = vec![0; 1 << 20];
            tokio::select! {
            biased;
            told = plain.tell(&long) => panic!("{told:?}"),
            asked = timed.ask(&long) => drop(assert_fails(asked, ErrorKind::TimedOut, &[])),
            }
        }
        world.barrier().await
    });
}

#[test]
fn channel_calls_that_time_out_lose_nothing_and_deliver_nothing() {
    crate::harness::job_with(rankwire::builder().buffer(0), 2, |world| async move {
        let (other, (tx, rx)) =
            (1 - world.rank(), world.with_deadline(DEADLINE).channel::<[u8]>("timed")?);
        let (start, (one, any)) = (Instant::now(), tokio::join!(rx.recv_from(other), rx.recv()));
        assert!(start.elapsed() >= DEADLINE);
        assert_eq!(assert_fails(one, ErrorKind::TimedOut, &["timed"]).missing(), [other]);
        assert!(assert_fails(any, ErrorKind::TimedOut, &["any rank"]).missing().is_empty());
        world.barrier().await?;
        assert_fails(tx.send(other, &[1; 100]).await, ErrorKind::TimedOut, &["deadline"]);
        world.barrier().await?;
        assert_eq!(tokio::try_join!(tx.send(other, &[2]), rx.recv_from(other))?.1, [2]);
        Ok(())
    });
}

#[test]
fn a_halo_that_has_timed_out_never_gives_stale_ghosts() {
    job(2, |world| async move {
        let grid = world.with_deadline(4 * DEADLINE).grid([2], [true]).await?;
        let (mut halo, mut field) = (grid.halo::<u8>([3], 1, Corners::No).await?, [0, 1, 0]);
        for is_late in [world.rank() == 1, world.rank() == 0] {
            if !is_late {
                let outcome = halo.start(&field)?.finish(&mut field).await;
                assert_eq!(
                    outcome.err().map(|it| it.kind()),
                    (world.rank() == 0).then_some(ErrorKind::TimedOut)
                );
            }
            world.barrier().await?;
        }
        if world.rank() == 0 {
            assert_fails(halo.start(&field)?.finish(&mut field).await, ErrorKind::TimedOut, &[]);
        }
        world.barrier().await
    });
}

#[test]
fn one_revoke_ends_the_waits_in_all_that_was_made_from_the_group() {
    job(6, |world| async move {
        let (unrelated, job) = (world.duplicate().await?, world.duplicate().await?);
        let grandchild = job.duplicate().await?.split(0, 0).await?;
        let (_tx, rx) = grandchild.channel::<u8>("pipeline")?;
        let (grid, mut field) = (job.grid([0], [true]).await?, [0u8; 3]);
        let mut halo = grid.halo::<u8>([3], 1, Corners::No).await?;
        let mut epoch = job.window::<u8>(1).await?.open().await?;
        world.barrier().await?;
        let waited = match world.rank() {
            0 => grandchild.barrier().await,
            1 => rx.recv_from(0).await.map(drop),
            2 => halo.start(&field)?.finish(&mut field).await,
            3 => epoch.fence().await,
            4 => job.barrier().await,
            _ => {
                tokio::time::sleep(DEADLINE / 3).await;
                job.revoke();
                job.barrier().await
            }
        };
        assert_eq!(assert_fails(waited, ErrorKind::Cancelled, &["revoke"]).world_rank(), Some(5));
        assert!(!job.agree(false).await?);
        assert_eq!(job.shrink().await?.allreduce_value(1, Sum).await?, 6);
        unrelated.barrier().await
    });
}
