//! The collectives whose blocks differ in length, and those on serde types.

use rankwire::{Comm, Result};

use crate::{
    counted::check_counted,
    harness::{job, job_with, noise, over},
    sweep::{Case, large_cases, small_cases},
};

type Value = (String, Vec<u16>);

/// What `from` has for `to`. About one in four is empty.
pub fn part(case: &Case, from: usize, to: usize) -> Vec<u16> {
    let seed = case.seed << 8 | to;
    let draw = noise::<usize>(seed, from, 1)[0];
    noise(seed, from, if draw.is_multiple_of(4) { 0 } else { draw / 4 % (3 * case.block + 1) })
}

pub async fn check_uneven(world: Comm, cases: Vec<Case>) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    for case in &cases {
        let (comm, what) = (case.comm(&world), format!("rank {rank} of {size} in {case:?}"));
        let parts_for = |to| (0..size).map(|from| part(case, from, to)).collect::<Vec<_>>();
        let own: Vec<_> = (0..size).map(|to| part(case, rank, to)).collect();
        assert!(comm.allgatherv(&own[0]).await? == parts_for(0), "allgatherv, {what}");
        assert!(comm.alltoallv(&own).await? == parts_for(rank), "alltoallv, {what}");

        let value = |from, to| -> Value { (format!("{from} to {to}"), part(case, from, to)) };
        let values_for = |to| (0..size).map(|from| value(from, to)).collect::<Vec<_>>();
        let values: Vec<_> = (0..size).map(|to| value(rank, to)).collect();
        let gathered = comm.allgather_values(&values[0]).await?;
        assert!(gathered == values_for(0), "allgather_values, {what}");
        let transposed = comm.alltoall_values(&values).await?;
        assert!(transposed == values_for(rank), "alltoall_values, {what}");

        for &root in &case.roots {
            let (is_root, what) = (rank == root, format!("root {root}, {what}"));
            let gathered = comm.gatherv(&own[root], root).await?;
            assert!(gathered == is_root.then(|| parts_for(root)), "gatherv, {what}");
            let gathered = comm.gather_values(&values[root], root).await?;
            assert!(gathered == is_root.then(|| values_for(root)), "gather_values, {what}");

            let given = if is_root { size } else { rank % 2 };
            let slices: Vec<&[u16]> = own[..given].iter().map(Vec::as_slice).collect();
            let scattered = comm.scatterv(&slices, root).await?;
            assert!(scattered == part(case, root, rank), "scatterv, {what}");
            let scattered = comm.scatter_values(&values[..given], root).await?;
            assert!(scattered == value(root, rank), "scatter_values, {what}");

            let spread = comm.broadcast_value(is_root.then(|| value(root, 0)), root).await?;
            assert!(spread == value(root, 0), "broadcast_value, {what}");
        }
    }
    check_counted(world, cases).await
}

#[test]
fn uneven_parts_and_values_arrive_at_every_size() {
    for size in crate::harness::sizes() {
        job(size, |world| check_uneven(world, small_cases(size)));
    }
}

#[test]
fn uneven_parts_and_values_arrive_over_tcp() {
    job_with(over("tcp"), 5, |world| check_uneven(world, small_cases(5)));
}

#[test]
fn large_uneven_parts_and_values_arrive() {
    for transport in ["shm", "tcp"] {
        // The results are always vectors, so one storage is enough.
        let cases = || large_cases(3).into_iter().step_by(3).collect();
        job_with(over(transport), 3, |world| check_uneven(world, cases()));
    }
}
