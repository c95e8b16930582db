//! The collectives that reduce.

use bytemuck::Pod;
use rankwire::{Result, op::from_fn, prelude::*};

use crate::{
    harness::{assert_bits, fold, job, job_with, noise, over},
    sweep::{Case, Memory, large_cases, small_cases},
};

/// An operator, and what a serial program needs to do the same.
struct Subject<T, O> {
    op: O,
    combine: fn(T, T) -> T,
    identity: Option<T>,
}

/// Composes the maps `x -> a[0] * x + a[i]`, which is associative and does not commute.
fn compose<const N: usize>(mut a: [u32; N], b: [u32; N]) -> [u32; N] {
    // An even factor would soon wipe the earlier operands out.
    let (factor, mut index) = (b[0] | 1, 1);
    a[0] = (a[0] | 1).wrapping_mul(factor);
    while index < N {
        a[index] = a[index].wrapping_mul(factor).wrapping_add(b[index]);
        index += 1;
    }
    a
}

pub async fn check_sums(world: Comm, cases: Vec<Case>) -> Result<()> {
    check(world, cases, Subject { op: WrappingSum, combine: u32::wrapping_add, identity: Some(0) })
        .await
}

pub async fn check_compositions<const N: usize>(world: Comm, cases: Vec<Case>) -> Result<()> {
    let subject = Subject { op: from_fn(compose::<N>), combine: compose::<N>, identity: None };
    check(world, cases, subject).await
}

async fn check<T, O>(world: Comm, cases: Vec<Case>, subject: Subject<T, O>) -> Result<()>
where
    T: Pod + Send + Sync,
    O: Operator<T> + Copy + 'static,
{
    let Subject { op, combine, identity } = subject;
    let (rank, size) = (world.rank(), world.size());
    let mut memory = Memory::new(&world, &cases, size_of::<T>())?;
    for case in &cases {
        let (comm, len) = (case.comm(&world), case.len);
        let what = |name| (name, rank, size, case);
        let inputs: Vec<Vec<T>> = (0..size).map(|rank| noise(case.seed, rank, len)).collect();
        let (own, total) = (&inputs[rank], fold(&inputs, combine));

        let (buf, _) = memory.load(case, own, 0);
        comm.allreduce(buf, op).await?;
        assert_bits(buf, &total, what("allreduce"));

        let (src, dst) = memory.load(case, own, len);
        comm.allreduce_into(src, dst, op).await?;
        assert_bits(dst, &total, what("allreduce_into"));
        assert_bits(src, own, what("allreduce_into's source"));

        let (src, dst) = memory.load(case, own, len);
        if rank % 3 == 1 {
            comm.allreduce(src, op).await?;
            assert_bits(src, &total, what("allreduce beside allreduce_into"));
        } else {
            comm.allreduce_into(src, dst, op).await?;
            assert_bits(dst, &total, what("allreduce_into beside allreduce"));
        }

        let (buf, _) = memory.load(case, own, 0);
        let (first, rest) = buf.split_at_mut(len / 7);
        let (second, third) = rest.split_at_mut(len / 11);
        comm.allreduce_many(&mut [first, &mut [], second, third, &mut []], op).await?;
        assert_bits(buf, &total, what("allreduce_many"));

        if len == 37 {
            let value = comm.allreduce_value(own[0], op).await?;
            assert_bits(&[value], &total[..1], what("allreduce_value"));
        }

        for &root in &case.roots {
            let (buf, _) = memory.load(case, own, 0);
            comm.reduce(buf, op, root).await?;
            assert_bits(buf, if rank == root { &total } else { own }, (what("reduce"), root));
        }

        let (buf, _) = memory.load(case, own, 0);
        comm.scan(buf, op).await?;
        assert_bits(buf, &fold(&inputs[..=rank], combine), what("scan"));

        let (buf, _) = memory.load(case, own, 0);
        comm.exclusive_scan(buf, op).await?;
        let before = match rank {
            0 => identity.map_or_else(|| own.clone(), |identity| vec![identity; len]),
            _ => fold(&inputs[..rank], combine),
        };
        assert_bits(buf, &before, what("exclusive_scan"));

        let inputs: Vec<Vec<T>> =
            (0..size).map(|rank| noise(case.seed, rank, size * case.block)).collect();
        let share = &fold(&inputs, combine)[rank * case.block..][..case.block];
        let (src, dst) = memory.load(case, &inputs[rank], case.block);
        comm.reduce_scatter(src, dst, op).await?;
        assert_bits(dst, share, what("reduce_scatter"));
        assert_bits(src, &inputs[rank], what("reduce_scatter's source"));
    }
    Ok(())
}

#[test]
fn sums_match_at_every_size() {
    for size in crate::harness::sizes() {
        job(size, |world| check_sums(world, small_cases(size)));
    }
}

#[test]
fn operands_of_12_bytes_keep_rank_order_at_every_size() {
    for size in crate::harness::sizes() {
        job(size, |world| check_compositions::<3>(world, small_cases(size)));
    }
}

#[test]
fn operands_longer_than_a_chunk_keep_rank_order() {
    for size in [1, 2, 3, 6] {
        job(size, |world| check_compositions::<25>(world, small_cases(size)));
    }
}

#[test]
fn reductions_match_over_tcp() {
    for size in [2, 5] {
        job_with(over("tcp"), size, |world| check_sums(world, small_cases(size)));
        job_with(over("tcp"), size, |world| check_compositions::<3>(world, small_cases(size)));
    }
}

#[test]
fn large_reductions_match() {
    for (transport, size) in [("shm", 2), ("shm", 3), ("tcp", 3)] {
        job_with(over(transport), size, |world| check_sums(world, large_cases(size)));
    }
    job(3, |world| check_compositions::<3>(world, large_cases(3)));
}
