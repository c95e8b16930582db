//! Unstructured ghosts, against every rank's arrays and needs.

use std::{
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

use futures_util::FutureExt;
use rankwire::{op::from_fn, prelude::*};

use crate::{
    harness::{assert_bits, assert_fails, block_until, job, job_alone, job_with, noise, over},
    heap::allocations,
};

const OWNED: usize = 700;

/// Rank 1 needs nothing, and rank 2 one run. The others' needs repeat, and are in no order.
fn needs(rank: usize, size: usize, count: usize) -> Vec<(usize, usize)> {
    match rank {
        1 => Vec::new(),
        2 => (5..OWNED).map(|index| (0, index)).collect(),
        _ => noise::<[usize; 2]>(count, rank, count)
            .into_iter()
            .map(|[owner, index]| (owner % size, index % OWNED))
            .collect(),
    }
}

#[test]
fn ghosts_are_filled_and_reduced_in_a_fixed_order() {
    for (transport, size, count) in
        [("shm", 1, 9), ("shm", 2, 400_000), ("shm", 6, 2000), ("tcp", 4, 90_000)]
    {
        job_with(over(transport), size, |world| async move {
            let (rank, own) = (world.rank(), needs(world.rank(), size, count));
            let mut plan = world.ghosts::<u64>(&own).await?;
            let mut ghosts = vec![0; own.len()];
            for step in 0..2 {
                let all = Vec::from_iter((0..size).map(|rank| noise::<u64>(step, rank, OWNED)));
                match (step + rank) % 2 {
                    0 => plan.fill(&all[rank], &mut ghosts).await?,
                    _ => plan.start(&all[rank])?.finish(&mut ghosts).await?,
                }
                assert_bits(
                    &ghosts,
                    &Vec::from_iter(own.iter().map(|&(owner, index)| all[owner][index])),
                    (rank, size),
                );
            }
            // It does not associate, so any other order shows.
            let chain = |total: u64, term: u64| total.wrapping_mul(31).wrapping_add(term);
            let (mut owned, mut expected) = (vec![1; OWNED], vec![1; OWNED]);
            for from in 0..size {
                let theirs = needs(from, size, count);
                for (&(_, index), term) in theirs
                    .iter()
                    .zip(noise(9, from, theirs.len()))
                    .filter(|(need, _)| need.0 == rank)
                {
                    expected[index] = chain(expected[index], term);
                }
            }
            plan.reduce(&noise(9, rank, own.len()), &mut owned, from_fn(chain)).await?;
            assert_bits(&owned, &expected, (rank, size));
            Ok(())
        });
    }
}

#[test]
fn what_cannot_be_right_writes_nothing_and_hangs_nobody() {
    job(3, |world| async move {
        let (rank, invalid) = (world.rank(), ErrorKind::InvalidArgument);
        assert_fails(
            world.ghosts::<i8>(&[(0, 0), (3, 0)]).await,
            invalid,
            &["`needs[1]`", "rank 3"],
        );
        let (mut plan, mut ghost) = (world.ghosts::<i8>(&[((rank + 1) % 3, 1)]).await?, [0]);
        let outcome = plan.fill(&[5, 6][..if rank == 1 { 1 } else { 2 }], &mut ghost).await;
        match rank {
            0 => drop(assert_fails(outcome, invalid, &["failed on rank 1"])),
            1 => drop(assert_fails(
                outcome,
                invalid,
                &["rank 0", "index 1", "`owned` has 1", file!()],
            )),
            _ => outcome?,
        }
        assert_eq!(ghost, [if rank == 2 { 6 } else { 0 }]);
        assert_fails(plan.fill(&[5, 6], &mut [0; 2]).await, invalid, &["must have 1"]);
        let mut short = [0, 0];
        let outcome = plan.reduce(&[1], &mut short[..if rank == 1 { 1 } else { 2 }], Sum).await;
        assert_fails(outcome, invalid, &["rank 1"]);
        assert_eq!(short, [0, 0]);
        assert_fails(plan.reduce(&[100], &mut [0, 100], Sum).await, ErrorKind::Overflow, &[]);
        let mut owned = [1, 2];
        plan.reduce(&[rank as i8], &mut owned, Sum).await?;
        assert_eq!(owned, [1, 2 + (rank as i8 + 2) % 3]);
        let outcome = if rank == 0 {
            plan.reduce(&[0], &mut owned, Sum).await
        } else {
            plan.fill(&owned, &mut ghost).await
        };
        assert_fails(outcome, ErrorKind::Mismatch, &["fills", "reduces"]);

        let mut plan = world.ghosts::<f32>(&[(0, 0)]).await?;
        assert_fails(plan.reduce(&[1.0], &mut [1.0], Avg).await, invalid, &["Avg"]);
        if rank > 0 {
            assert_fails(plan.fill(&[], &mut [0.0]).await, ErrorKind::Closed, &["rank 0"]);
        } else {
            drop(plan);
        }
        world.barrier().await
    });
}

#[test]
fn a_dropped_exchange_disturbs_neither_the_neighbours_nor_the_next() {
    for count in [3, 200_000] {
        job(3, |world| async move {
            let next = (world.rank() + 1) % 3;
            let mut plan = world
                .ghosts::<usize>(&Vec::from_iter((0..count).map(|index| (next, index))))
                .await?;
            for step in 0..12 {
                let (owned, mut ghosts) =
                    (vec![10 * step + world.rank(); count], vec![usize::MAX; count]);
                let is_filled = match (world.rank(), step % 4) {
                    (1, 0) => plan.fill(&owned, &mut ghosts).now_or_never().transpose()?.is_some(),
                    (1, 1) => plan.start(&owned).map(std::mem::forget).is_err(),
                    (1, 3) => plan.start(&owned).is_err(),
                    _ => plan.fill(&owned, &mut ghosts).await.map(|()| true)?,
                };
                assert!(
                    ghosts == vec![if is_filled { 10 * step + next } else { usize::MAX }; count],
                    "step {step}"
                );
            }
            world.barrier().await
        });
    }
}

#[test]
fn a_started_exchange_serves_the_neighbours_and_has_no_deadline_while_its_caller_is_blocked() {
    static FINISHED: AtomicUsize = AtomicUsize::new(0);
    for (round, count) in [3, 30_000, 400_000].into_iter().enumerate() {
        job(2, |world| async move {
            let timed =
                world.with_deadline(Duration::from_millis(if count == 3 { 1000 } else { 100_000 }));
            world.barrier().await?;
            let mut plan = timed
                .ghosts::<usize>(&Vec::from_iter((0..count).map(|index| (1 - world.rank(), index))))
                .await?;
            let (exchange, mut ghosts) = (plan.start(&vec![world.rank(); count])?, vec![9; count]);
            block_until(|| world.rank() == 1 || FINISHED.load(SeqCst) > 2 * round);
            std::thread::sleep(Duration::from_millis(if (count, world.rank()) == (3, 0) {
                1700
            } else {
                0
            }));
            exchange.finish(&mut ghosts).await?;
            FINISHED.fetch_add(1, SeqCst);
            assert!(ghosts == vec![1 - world.rank(); count]);
            world.barrier().await
        });
    }
}

#[test]
fn a_planned_exchange_allocates_nothing() {
    for (size, count) in [(2, 10), (2, 6000), (4, 600)] {
        job_alone(size, |world| async move {
            let mut plan = world
                .ghosts::<f64>(&Vec::from_iter((0..count).map(|it| (it % size, it / 2))))
                .await?;
            let (mut owned, mut ghosts) = (vec![0.0; count], vec![0.0; count]);
            // The first rounds fill the buffers, and on a busy machine a rank may have to sleep for room.
            for _ in 0..1000 {
                let before = allocations();
                for _ in 0..20 {
                    plan.fill(&owned, &mut ghosts).await?;
                    plan.start(&owned)?.finish(&mut ghosts).await?;
                    plan.reduce(&ghosts, &mut owned, Sum).await?;
                }
                if world.any(allocations() == before).await? {
                    return Ok(());
                }
            }
            panic!("{size} ranks with {count} ghosts always allocate")
        });
    }
}
