//! Integer sums and products that do not fit, and averages that do.

use rankwire::{Result, internals::tuned, prelude::*};

use crate::harness::{assert_fails, job, job_on, job_with, over, tunings};

const BIG: i32 = 2_000_000_000;

/// One element overflows, and only once the last rank's is added.
fn counts(world: &Comm, len: usize, at: usize) -> Vec<i32> {
    let mut counts = vec![1; len];
    counts[at] = if [0, world.size() - 1].contains(&world.rank()) { BIG } else { 0 };
    counts
}

async fn every_rank_hears_of_it(world: Comm) -> Result<()> {
    for tuning in tunings(4096) {
        for (len, at) in [(1, 0), (1000, 500), (100_003, 0), (100_003, 100_002)] {
            let (comm, own) = (tuned(&world.duplicate().await?, tuning), counts(&world, len, at));
            let mut shared = world.alloc::<i32>(len)?;
            shared.copy_from_slice(&own);
            let outcome = comm.allreduce(&mut shared, Sum).await;
            assert_fails(outcome, ErrorKind::Overflow, &[file!(), "WrappingSum"]);
            let (comm, mut sums) = (tuned(&world.duplicate().await?, tuning), own.clone());
            comm.allreduce(&mut sums, WrappingSum).await?;
            assert_eq!(sums[at], -294_967_296);
            let outcome = comm.allreduce_into(&own, &mut sums, Sum).await;
            assert_fails(outcome, ErrorKind::Overflow, &[]);
        }
    }
    Ok(())
}

#[test]
fn an_allreduce_fails_on_every_rank_under_every_algorithm() {
    for size in [2, 3, 4, 7] {
        job(size, every_rank_hears_of_it);
    }
    job_with(over("tcp"), 3, every_rank_hears_of_it);
    job_on(&[0, 0, 1, 1, 2], every_rank_hears_of_it);
}

#[test]
fn no_rank_gets_a_wrapped_result_from_any_reduction() {
    job(3, |world| async move {
        let (rank, fails) =
            (world.rank(), |outcome| assert_fails(outcome, ErrorKind::Overflow, &[]));
        for tuning in tunings(4096) {
            for len in [1, 30_000] {
                let fresh = async || world.duplicate().await.map(|comm| tuned(&comm, tuning));
                let own = || counts(&world, len, len - 1);
                let reduced = fresh().await?.reduce(&mut own(), Sum, 1).await;
                let scanned = fresh().await?.scan(&mut own(), Sum).await;
                let before = fresh().await?.exclusive_scan(&mut vec![BIG; len], Sum).await;
                let (all, mut part) = (counts(&world, 3 * len, 0), vec![0; len]);
                let scattered = fresh().await?.reduce_scatter(&all, &mut part, Sum).await;
                match rank {
                    0 => fails(scattered),
                    1 => fails(reduced),
                    _ => [scanned, before].map(fails)[0].clone(),
                };
                fails(fresh().await?.allreduce_many(&mut [vec![0; 3], own()], Sum).await);
                fails(fresh().await?.start_allreduce(own(), Sum).await.map(drop));
            }
        }
        Ok(())
    });
}

#[test]
fn the_limits_of_each_type_fit_and_one_more_does_not() {
    job(2, |world| async move {
        let first = world.rank() == 0;
        macro_rules! check {
            ($($type:ty),*) => {$(
                let pick = |a: $type, b: $type| if first { a } else { b };
                let (most, half) = (<$type>::MAX, <$type>::MAX / 2);
                assert_eq!(world.allreduce_value(pick(most - 1, 1), Sum).await?, most);
                assert_eq!(world.allreduce_value(pick(half, 2), Prod).await?, most - 1);
                assert_eq!(world.allreduce_value(most, WrappingProd).await?, most.wrapping_mul(most));
                let sum = world.duplicate().await?.allreduce_value(pick(most, 1), Sum).await;
                assert_fails(sum, ErrorKind::Overflow, &["WrappingSum"]);
                let product = world.duplicate().await?.allreduce_value(pick(half + 1, 2), Prod).await;
                assert_fails(product, ErrorKind::Overflow, &["WrappingProd"]);
            )*};
        }
        check!(u8, i16, i32, u64, i128, usize);
        let below = world.allreduce_value(if first { i64::MIN } else { -1 }, Sum).await;
        assert_fails(below, ErrorKind::Overflow, &[]);
        Ok(())
    });
}

#[test]
fn an_average_that_fits_is_finite() {
    for size in [2, 3, 4, 5] {
        job(size, |world| async move {
            for (tuning, len) in tunings(4096).into_iter().flat_map(|it| [(it, 1), (it, 20_000)]) {
                let (mut narrow, mut wide) = (vec![3e38f32; len], vec![-1.5e308f64; len]);
                tuned(&world, tuning).allreduce(&mut narrow, Avg).await?;
                tuned(&world, tuning).allreduce(&mut wide, Avg).await?;
                assert!(
                    narrow.iter().all(|mean| (mean / 3e38 - 1.0).abs() < 3e-7),
                    "{}",
                    narrow[0]
                );
                assert!(
                    wide.iter().all(|mean| (mean / -1.5e308 - 1.0).abs() < 1e-15),
                    "{}",
                    wide[0]
                );
            }
            assert!(world.allreduce_value(f32::MAX, Avg).await?.is_finite());
            Ok(())
        });
    }
}
