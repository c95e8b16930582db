//! The collectives that go by hosts, on ranks that pretend to be on several.

use rankwire::{
    Comm, Result, Sum,
    internals::{Algorithm, Tuning, on_hosts, tuned},
};

use crate::{
    harness::{assert_bits, job, job_on, job_with, over, rough_floats},
    moving::check_moves,
    reducing::{check_compositions, check_sums},
    sweep::{Case, cases_by_hosts, large_cases},
    uneven::check_uneven,
};

/// The host of each rank, with up to `most` hosts.
fn scattered(seed: usize, size: usize, most: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let hosts = random.u32(2..=most.max(2) as u32);
    (0..size).map(|_| random.u32(..hosts)).collect()
}

fn in_blocks(mut hosts: Vec<u32>) -> Vec<u32> {
    hosts.sort_unstable_by(|a, b| b.cmp(a));
    hosts
}

fn longest(size: usize, root: usize) -> Vec<Case> {
    vec![Case { roots: vec![root], ..cases_by_hosts(size).swap_remove(3) }]
}

async fn check_all(comm: Comm, cases: Vec<Case>) -> Result<()> {
    check_sums(comm.clone(), cases.clone()).await?;
    check_compositions::<3>(comm.clone(), cases.clone()).await?;
    check_moves(comm.clone(), cases.clone()).await?;
    check_uneven(comm, cases).await
}

#[test]
fn results_match_at_every_size_on_random_hosts() {
    for size in crate::harness::sizes() {
        job(size, |world| async move {
            let few = on_hosts(&world, &scattered(size, size, 4)).await?;
            check_sums(few.clone(), cases_by_hosts(size)).await?;
            check_moves(few.clone(), cases_by_hosts(size)).await?;
            check_uneven(few, longest(size, 0)).await?;
            let many = on_hosts(&world, &scattered(100 + size, size, size)).await?;
            check_sums(many.clone(), longest(size, size / 2)).await?;
            check_moves(many, longest(size, size / 2)).await?;
            let blocks = on_hosts(&world, &in_blocks(scattered(200 + size, size, 5))).await?;
            check_compositions::<3>(blocks, longest(size, size / 3)).await
        });
    }
}

#[test]
fn results_match_on_even_lopsided_and_lone_hosts() {
    let placements: [&[u32]; 6] = [
        &[0, 0, 0, 1, 1, 1],
        &[0, 1, 2, 0, 1, 2],
        &[0, 0, 0, 0, 0, 1],
        &[0, 1, 2, 2, 2, 2],
        &[0, 1, 2, 3, 4, 5],
        &[0; 6],
    ];
    job(6, |world| async move {
        for hosts in placements {
            check_all(on_hosts(&world, hosts).await?, longest(6, 4)).await?;
        }
        Ok(())
    });
}

#[test]
fn operands_longer_than_a_chunk_keep_rank_order_across_hosts() {
    job_on(&[0, 0, 1, 1, 1], |comm| check_compositions::<25>(comm, cases_by_hosts(5)));
}

#[test]
fn results_match_in_subgroups_of_another_order() {
    const HOSTS: [u32; 9] = [0, 0, 0, 0, 1, 1, 1, 2, 2];
    job(HOSTS.len(), |world| async move {
        let half = world.split(world.rank() % 2, world.rank() * 4 % HOSTS.len()).await?;
        let hosts: Vec<_> = (0..half.size()).map(|rank| HOSTS[half.world_rank_of(rank)]).collect();
        check_all(on_hosts(&half, &hosts).await?, cases_by_hosts(half.size())).await
    });
}

#[test]
fn a_host_with_very_many_ranks_works_as_several_teams() {
    let hosts = [[0; 33].as_slice(), &[1; 2]].concat();
    job_on(&hosts, |comm| async move {
        let case = Case { roots: vec![20], block: 3, ..cases_by_hosts(35).swap_remove(2) };
        check_sums(comm.clone(), vec![case.clone()]).await?;
        check_compositions::<3>(comm.clone(), vec![case.clone()]).await?;
        check_moves(comm, vec![case]).await
    });
}

#[test]
fn large_results_match_with_real_chunks_and_windows() {
    for (transport, hosts) in [("shm", [0, 1, 0, 1]), ("tcp", [0, 0, 0, 1])] {
        job_with(over(transport), hosts.len(), |world| async move {
            let comm = on_hosts(&world, &hosts).await?;
            let cases: Vec<_> = large_cases(hosts.len()).into_iter().step_by(3).collect();
            check_sums(comm.clone(), cases.clone()).await?;
            check_moves(comm, cases).await
        });
    }
}

/// The order of a float sum's terms tells which way it went.
#[test]
fn a_large_sum_goes_by_hosts_unasked() {
    use Algorithm::*;
    async fn sum_by(comm: &Comm, algorithm: Option<Algorithm>) -> Result<Vec<f32>> {
        let mut buf = rough_floats(comm.rank(), 50_000);
        tuned(comm, Tuning { algorithm, chunk: None }).allreduce(&mut buf, Sum).await?;
        Ok(buf)
    }
    job_on(&[0, 1, 0, 1, 0, 1], |comm| async move {
        let unasked = sum_by(&comm, None).await?;
        assert_bits(&unasked, &sum_by(&comm, Some(Hierarchical)).await?, "by hosts");
        assert!(unasked != sum_by(&comm, Some(Pairwise)).await?);
        assert!(unasked != sum_by(&comm, Some(Ring)).await?);
        Ok(())
    });
}
