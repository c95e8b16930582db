//! Arguments that cannot be right.

use rankwire::{Result, prelude::*};

use crate::harness::{assert_fails, job};

const SIZE: usize = 5;
const MISTAKES: usize = 14;

/// Makes one of the calls, rightly or `wrong`ly. Returns what the error must say.
async fn call(comm: &Comm, mistake: usize, wrong: bool) -> (Result<()>, &'static str) {
    let extra = usize::from(wrong);
    let (mut block, mut all) = (vec![1u32; 3], vec![1u32; 3 * SIZE + extra]);
    let (root, parts) = (if wrong { SIZE } else { 0 }, vec![vec![1u32]; SIZE + extra]);
    match mistake {
        0 => (comm.allreduce_into(&block, &mut vec![0; 3 + extra], Sum).await, "must have 3"),
        1 => (comm.allgather(&block, &mut all).await, "must have 15"),
        2 => (comm.reduce_scatter(&all, &mut block, Sum).await, "must have 15"),
        3 => (comm.alltoall(&all.clone(), &mut all).await, "multiple of 5"),
        4 => (comm.broadcast(&mut block, root).await, "0 to 4"),
        5 => (comm.reduce(&mut block, Sum, root).await, "0 to 4"),
        6 => (comm.gatherv(&block, root).await.map(drop), "0 to 4"),
        7 => (comm.broadcast_value(Some(1u32), root).await.map(drop), "0 to 4"),
        8 => (comm.alltoallv(&parts).await.map(drop), "must have 5"),
        9 => (comm.alltoall_values(&parts).await.map(drop), "must have 5"),
        10 => (comm.start_allgather(block, all).await.map(drop), "must have 15"),
        11 => (comm.grid([SIZE + extra, 1], [true; 2]).await.map(drop), "must be 5"),
        12 => (comm.grid([1 + extra, 0], [true; 2]).await.map(drop), "must divide 5"),
        _ => (comm.scatter(&all[..15], &mut block, root).await, "0 to 4"),
    }
}

#[test]
fn the_group_goes_on_when_every_rank_is_refused() {
    job(SIZE, |world| async move {
        for mistake in 0..MISTAKES {
            let (outcome, expected) = call(&world, mistake, true).await;
            assert_fails(outcome, ErrorKind::InvalidArgument, &[expected, file!()]);
            call(&world, mistake, false).await.0?;
        }
        Ok(())
    });
}

#[test]
fn nobody_hangs_when_one_rank_is_refused() {
    job(SIZE, |world| async move {
        for (mistake, culprit) in (0..MISTAKES).flat_map(|m| (0..SIZE).map(move |rank| (m, rank))) {
            let comm = world.duplicate().await?;
            let (outcome, expected) = call(&comm, mistake, comm.rank() == culprit).await;
            let error = assert_fails(outcome, ErrorKind::InvalidArgument, &[expected]);
            assert_eq!(error.rank(), Some(culprit), "{error}");
            assert_fails(comm.barrier().await, ErrorKind::InvalidArgument, &[expected]);
        }
        Ok(())
    });
}

#[test]
fn a_mistake_that_only_the_root_can_see_fails_every_rank() {
    job(SIZE, |world| async move {
        let (mut block, mut all, parts) = (vec![1u32; 3], vec![1u32; 14], vec![vec![1u32]; 4]);
        for mistake in 0..5 {
            let comm = world.duplicate().await?;
            let (outcome, expected) = match mistake {
                0 => (comm.gather(&block, &mut all, 2).await, "must have 15"),
                1 => (comm.scatter(&all, &mut block, 2).await, "must have 15"),
                2 => (comm.scatterv(&parts, 2).await.map(drop), "must have 5"),
                3 => (comm.scatter_values(&parts, 2).await.map(drop), "must have 5"),
                _ => (comm.broadcast_value(None::<u32>, 2).await.map(drop), "Some"),
            };
            let error = assert_fails(outcome, ErrorKind::InvalidArgument, &[expected]);
            assert_eq!(error.rank(), Some(2));
            world.barrier().await?;
        }
        Ok(())
    });
}

#[test]
fn a_refused_rank_that_drops_the_group_at_once_is_still_the_cause() {
    job(SIZE, |world| async move {
        for culprit in 0..SIZE {
            let comm = world.duplicate().await?;
            let error = call(&comm, 1, comm.rank() == culprit).await.0.unwrap_err();
            drop(comm);
            // A rank that first turns to the culprit when it has gone hears only that.
            assert!(matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Closed));
            assert_eq!(error.rank(), Some(culprit), "{error}");
        }
        Ok(())
    });
}
