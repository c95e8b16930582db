//! The exchange in which no rank knows who sends to it.

use rankwire::{internals::Algorithm, prelude::*};

use crate::harness::{assert_fails, forced, job, noise};

/// What `from` has for `to`, if anything. In the last round, all have something for rank 0.
fn part(round: usize, from: usize, to: usize) -> Option<Vec<u16>> {
    let draw = noise::<usize>(round << 8 | to, from, 1)[0];
    let len = [0, 1, 7, 3000, 3, 400_000][draw / 3 % 6];
    (draw.is_multiple_of(3) || (round, to) == (3, 0)).then(|| noise(round + to, from, len))
}

fn both_ways(world: &Comm) -> [Comm; 2] {
    [world.clone(), forced(world, Algorithm::Pairwise, 64)]
}

#[test]
fn parts_arrive_in_order_of_their_senders() {
    for size in [1, 2, 3, 7] {
        job(size, |world| async move {
            // Its numbers are not the world's.
            let group = world.split(0, size - world.rank()).await?;
            for (round, comm) in (0..4).flat_map(|round| both_ways(&group).map(|it| (round, it))) {
                let own = Vec::from_iter(
                    (0..size).rev().filter_map(|to| Some((to, part(round, comm.rank(), to)?))),
                );
                let parts = Vec::from_iter(own.iter().map(|(to, part)| (*to, &part[..])));
                let expected = Vec::from_iter(
                    (0..size).filter_map(|from| Some((from, part(round, from, comm.rank())?))),
                );
                let (first, second) =
                    tokio::try_join!(comm.exchange(&parts), comm.exchange::<u16>(&[]))?;
                assert!(first == expected && second.is_empty(), "round {round} of {size}");
            }
            Ok(())
        });
    }
}

#[test]
fn a_wrong_call_hangs_nobody() {
    job(3, |world| async move {
        for way in 0..2 {
            let fresh = async || world.duplicate().await.map(|it| both_ways(&it)[way].clone());
            let (comm, next, invalid) =
                (fresh().await?, (world.rank() + 1) % 3, ErrorKind::InvalidArgument);
            assert_fails(
                comm.exchange(&[(3, &[1][..])]).await,
                invalid,
                &["rank 3 is out of range"],
            );
            assert_fails(
                comm.exchange(&[(1, &[1][..]), (0, &[]), (1, &[])]).await,
                invalid,
                &["two parts for rank 1"],
            );
            assert_fails(
                comm.exchange(&[(world.rank() + 1, &[1][..])]).await,
                invalid,
                &["rank 3 is out of range"],
            );
            let comm = fresh().await?;
            let outcome = match world.rank() {
                1 => comm.exchange(&[(next, &[1u32][..])]).await.map(drop),
                _ => comm.exchange(&[(next, &[1f32][..])]).await.map(drop),
            };
            assert_fails(outcome, ErrorKind::Mismatch, &["u32", "f32"]);
        }
        Ok(())
    });
}
