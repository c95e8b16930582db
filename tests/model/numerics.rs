//! Every operator on every element type, and the promises about the bits of a result.

use std::{any::type_name, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use rankwire::{
    Result,
    internals::{on_hosts, tuned},
    prelude::*,
};

use crate::harness::{
    assert_bits, assert_fails, fold, job, job_on, job_with, noise, over, rough_floats, tunings,
};

const LEN: usize = 203;

type Combine<T> = fn(T, T) -> T;

/// Allreduces this rank's one of `inputs` under each algorithm.
fn check<T: Number>(
    world: &Comm,
    op: Op,
    inputs: Vec<Vec<T>>,
    expected: Vec<T>,
) -> BoxFuture<'_, Result<()>> {
    async move {
        for tuning in tunings(64) {
            let mut buf = inputs[world.rank()].clone();
            tuned(world, tuning).allreduce(&mut buf, op).await?;
            assert_bits(&buf, &expected, (op, type_name::<T>(), tuning, world.size()));
        }
        Ok(())
    }
    .boxed()
}

#[test]
fn integer_operators_match_and_wrap() {
    for size in [2, 5] {
        job(size, |world| async move {
            macro_rules! integers {
                ($($type:ty),*) => {$(
                    let operators: [(Op, Combine<$type>); 7] = [
                        (WrappingSum, <$type>::wrapping_add),
                        (WrappingProd, <$type>::wrapping_mul),
                        (Min, Ord::min),
                        (Max, Ord::max),
                        (BitAnd, |a, b| a & b),
                        (BitOr, |a, b| a | b),
                        (BitXor, |a, b| a ^ b),
                    ];
                    for (op, combine) in operators {
                        let inputs: Vec<_> = (0..size).map(|rank| noise(1, rank, LEN)).collect();
                        let expected = fold(&inputs, combine);
                        check(&world, op, inputs, expected).await?;
                    }
                )*};
            }
            integers!(i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize);
            Ok(())
        });
    }
}

async fn check_floats<T: Number>(world: &Comm, round: fn(f64) -> T) -> Result<()> {
    let rounded = |values: &Vec<f64>| values.iter().copied().map(round).collect::<Vec<_>>();
    // Small and odd, so that partial results are exact in `f32` and in any order, but not in 16 bits.
    let draw = |rank| noise::<i8>(2, rank, LEN).into_iter().map(|n| f64::from((n % 15) | 1));
    let exact: Vec<Vec<_>> = (0..world.size()).map(|rank| draw(rank).collect()).collect();
    let sums = fold(&exact, |a, b| a + b);
    for (op, expected) in [
        (Avg, sums.iter().map(|sum| sum / world.size() as f64).collect()),
        (Sum, sums),
        (Prod, fold(&exact, |a, b| a * b)),
        (Min, fold(&exact, f64::min)),
        (Max, fold(&exact, f64::max)),
    ] {
        check(world, op, exact.iter().map(rounded).collect(), rounded(&expected)).await?;
    }
    Ok(())
}

#[test]
fn float_operators_match() {
    for hosts in [&[0][..], &[0; 2], &[0; 5], &[0, 1, 0, 2, 1]] {
        job_on(hosts, |world| async move {
            check_floats(&world, f16::from_f64).await?;
            check_floats(&world, bf16::from_f64).await?;
            check_floats(&world, |value| value as f32).await?;
            check_floats(&world, |value| value).await
        });
    }
}

#[test]
fn half_floats_round_once_in_every_reduction() {
    async fn check_rounding<T: Number>(world: &Comm, round: fn(f32) -> T, big: f32) -> Result<()> {
        let (rank, size) = (world.rank(), world.size());
        // Adding one to `big` changes nothing in 16 bits.
        let own = vec![round(if rank == 0 { big } else { 1.0 }); size * LEN];
        let over_ranks = |count: usize, len| vec![round(big + count as f32 - 1.0); len];
        for tuning in tunings(64) {
            let (comm, total) = (tuned(world, tuning), over_ranks(size, size * LEN));
            let [mut all, mut at_root, mut prefix] = [(); 3].map(|()| own.clone());
            let mut share = own[..LEN].to_vec();
            comm.allreduce(&mut all, Sum).await?;
            comm.reduce(&mut at_root, Sum, 1).await?;
            comm.scan(&mut prefix, Sum).await?;
            comm.reduce_scatter(&own, &mut share, Sum).await?;
            assert_bits(&all, &total, ("allreduce", tuning));
            assert_bits(&at_root, if rank == 1 { &total } else { &own }, ("reduce", tuning));
            assert_bits(&prefix, &over_ranks(rank + 1, size * LEN), ("scan", tuning));
            assert_bits(&share, &total[..LEN], ("reduce_scatter", tuning));
        }
        Ok(())
    }
    for hosts in [[0; 7], [0, 0, 1, 2, 1, 2, 1]] {
        job_on(&hosts, |world| async move {
            check_rounding(&world, f16::from_f32, 2048.0).await?;
            check_rounding(&world, bf16::from_f32, 256.0).await
        });
    }
}

#[test]
fn a_nan_on_any_rank_wins_min_and_max() {
    async fn check_nan<T: Number + Into<f64>>(world: &Comm, one: T, nan: T) -> Result<()> {
        let period = world.size() + 1;
        for (tuning, op) in tunings(64).into_iter().flat_map(|t| [(t, Min), (t, Max)]) {
            let own = |index| if index % period == world.rank() { nan } else { one };
            let mut buf: Vec<_> = (0..LEN).map(own).collect();
            tuned(world, tuning).allreduce(&mut buf, op).await?;
            for (index, value) in buf.into_iter().enumerate() {
                let expected = index % period < world.size();
                assert_eq!(value.into().is_nan(), expected, "{op:?} {tuning:?} at {index}");
            }
        }
        Ok(())
    }
    for size in [2, 5] {
        job(size, |world| async move {
            check_nan(&world, f16::ONE, f16::NAN).await?;
            check_nan(&world, bf16::ONE, bf16::NAN).await?;
            check_nan(&world, 1.0, f32::NAN).await?;
            check_nan(&world, 1.0, f64::NAN).await
        });
    }
}

#[test]
fn bits_are_the_same_on_every_rank_and_in_every_run() {
    let jobs: [(_, &[u32]); 4] =
        [("shm", &[0; 2]), ("shm", &[0; 6]), ("tcp", &[0; 3]), ("shm", &[0, 1, 2, 1, 0])];
    for (transport, hosts) in jobs {
        let (size, results) = (hosts.len(), Arc::new(Mutex::new(Vec::new())));
        for _run in 0..2 {
            job_with(over(transport), size, |world| {
                let results = results.clone();
                async move {
                    let (world, mut all) = (on_hosts(&world, hosts).await?, Vec::new());
                    for (tuning, len) in tunings(512).into_iter().flat_map(|t| [(t, 9), (t, 9001)])
                    {
                        for op in [Sum, Avg, Prod, Min, Max] {
                            let mut buf = rough_floats(world.rank(), len);
                            // Zeros of both signs and unequal NaNs show the order of operands.
                            buf[0] = [0.0, -0.0][world.rank() % 2];
                            buf[1] = f32::from_bits(f32::NAN.to_bits() + world.rank() as u32);
                            tuned(&world, tuning).allreduce(&mut buf, op).await?;
                            all.extend(buf);
                        }
                    }
                    results.lock().push(all);
                    Ok(())
                }
            });
        }
        let results = results.lock();
        assert_eq!(results.len(), 2 * size);
        results[1..].iter().for_each(|other| assert_bits(other, &results[0], (transport, size)));
    }
}

#[test]
fn the_first_rank_of_an_exclusive_scan_gets_the_identity() {
    job(2, |world| async move {
        for (op, identity) in [(Prod, 1), (Min, i32::MAX), (Max, i32::MIN), (BitAnd, -1)] {
            let mut buf = vec![5];
            world.exclusive_scan(&mut buf, op).await?;
            assert_eq!(buf, [[identity, 5][world.rank()]], "{op:?}");
        }
        Ok(())
    });
}

#[test]
fn an_operator_that_does_not_apply_is_refused() {
    job(2, |world| async move {
        let invalid = ErrorKind::InvalidArgument;
        assert_fails(world.allreduce(&mut vec![1u32], Avg).await, invalid, &["Avg", "u32"]);
        assert_fails(world.allreduce(&mut vec![1f32], BitOr).await, invalid, &["BitOr", "f32"]);
        world.barrier().await
    });
}
