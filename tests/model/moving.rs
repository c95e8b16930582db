//! The collectives that move blocks of one length.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use rankwire::{Comm, Result};

use crate::{
    harness::{assert_bits, job, job_with, noise, over},
    sweep::{Case, Memory, large_cases, small_cases},
};

pub async fn check_moves(world: Comm, cases: Vec<Case>) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let mut memory = Memory::new(&world, &cases, size_of::<u32>())?;
    for case in &cases {
        let (comm, len) = (case.comm(&world), case.block);
        let what = |name| (name, rank, size, case);
        let inputs: Vec<Vec<u32>> =
            (0..size).map(|rank| noise(case.seed, rank, size * len)).collect();
        let block = |from: usize, to: usize| &inputs[from][to * len..][..len];
        let blocks_for = |to| (0..size).map(|from| block(from, to)).collect::<Vec<_>>().concat();

        let (src, dst) = memory.load(case, block(rank, 0), size * len);
        comm.allgather(src, dst).await?;
        assert_bits(dst, &blocks_for(0), what("allgather"));

        let (src, dst) = memory.load(case, &inputs[rank], size * len);
        comm.alltoall(src, dst).await?;
        assert_bits(dst, &blocks_for(rank), what("alltoall"));
        assert_bits(src, &inputs[rank], what("alltoall's source"));

        for &root in &case.roots {
            let (buf, _) = memory.load::<u32>(case, &noise(case.seed, rank, case.len), 0);
            comm.broadcast(buf, root).await?;
            assert_bits(buf, &noise(case.seed, root, case.len), (what("broadcast"), root));

            // The unused side may have any length.
            let expected = if rank == root { blocks_for(root) } else { vec![0xdead_beef; rank] };
            let (src, dst) = memory.load(case, block(rank, root), expected.len());
            comm.gather(src, dst, root).await?;
            assert_bits(dst, &expected, (what("gather"), root));

            let input = if rank == root { &inputs[root] } else { &expected };
            let (src, dst) = memory.load(case, input, len);
            comm.scatter(src, dst, root).await?;
            assert_bits(dst, block(root, rank), (what("scatter"), root));
        }
    }
    Ok(())
}

#[test]
fn blocks_arrive_at_every_size() {
    for size in crate::harness::sizes() {
        job(size, |world| check_moves(world, small_cases(size)));
    }
}

#[test]
fn blocks_arrive_over_tcp() {
    for size in [2, 5] {
        job_with(over("tcp"), size, |world| check_moves(world, small_cases(size)));
    }
}

#[test]
fn large_blocks_arrive() {
    for (transport, size) in [("shm", 2), ("shm", 3), ("tcp", 3)] {
        job_with(over(transport), size, |world| check_moves(world, large_cases(size)));
    }
}

#[test]
fn nobody_leaves_a_barrier_before_all_have_come() {
    for size in 1..=17 {
        let arrivals = Arc::new(AtomicUsize::new(0));
        job(size, |world| {
            let arrivals = arrivals.clone();
            async move {
                for round in 1..=20 {
                    arrivals.fetch_add(1, SeqCst);
                    world.barrier().await?;
                    assert!(arrivals.load(SeqCst) >= round * size);
                }
                Ok(())
            }
        });
    }
}
