//! What a call costs one of two ranks, once it has been made before. `docs/gpu.md` has these figures.

use rankwire::prelude::*;
use rankwire_cli::gpu_checks::rig::{Rig, call};

use crate::job::{Job, counters};

const LONG: usize = 6 << 20;

/// Launches, copies, host waits, and bytes that go to the host.
async fn cost(rig: &Rig, bytes: usize) -> anyhow::Result<[u64; 4]> {
    let (mut slice, mut seen) = (rig.stream.alloc_zeros::<f32>(bytes / 4)?, Vec::new());
    for _ in 0..2 {
        call!(rig.allreduce(&mut slice, Sum))?;
        rig.stream.synchronize()?;
        let all = counters();
        seen.push([
            all.kernel_launches,
            all.copies,
            all.host_waits - seen.len() as u64,
            all.device_to_host_bytes,
        ]);
    }
    Ok(std::array::from_fn(|index| seen[1][index] - seen[0][index]))
}

#[test]
fn an_awaited_allreduce_waits_for_each_step() {
    Job::of(2).run(async |rig| {
        assert_eq!([cost(rig, 16).await?, cost(rig, LONG).await?], [[1, 3, 4, 0]; 2]);
        Ok(())
    });
}

#[test]
fn an_awaited_allreduce_that_is_staged_waits_for_each_stage() {
    Job::of(2).set("RANKWIRE_TRANSPORTS", "tcp").run(async |rig| {
        assert_eq!(
            [cost(rig, 16).await?, cost(rig, LONG).await?],
            [[0, 2, 3, 16], [0, 4, 5, LONG as u64]]
        );
        Ok(())
    });
}

fn enqueued(job: Job, to_host: u64) {
    job.run(async |rig| {
        for bytes in [16, LONG] {
            assert_eq!(cost(&rig.enqueueing(), bytes).await?, [1, 0, 0, to_host * bytes as u64]);
        }

        Ok(())
    });
}

#[test]
fn an_enqueued_allreduce_is_one_launch() {
    enqueued(Job::of(2), 0);
}

#[test]
fn an_enqueued_allreduce_that_is_staged_is_one_launch() {
    enqueued(Job::of(2).set("RANKWIRE_TRANSPORTS", "tcp"), 1);
}

#[test]
fn the_block_that_a_rank_keeps_of_an_uneven_alltoall_stays_on_its_device() {
    Job::of(2).run(async |rig| {
        let (rank, mut counts) = (rig.world.rank(), [1; 2]);
        counts[rank] = LONG;
        let (src, mut dst) = (
            rig.stream.clone_htod(&vec![rank as u8 + 1; LONG + 1])?,
            rig.stream.alloc_zeros::<u8>(LONG + 1)?,
        );
        let before = counters().device_to_host_bytes;
        rig.world.alltoallv_into(&src, &counts, &mut dst, &counts).await?;
        assert_eq!(counters().device_to_host_bytes - before, 1);
        assert!(rig.stream.clone_dtoh(&dst)? == [vec![1; counts[0]], vec![2; counts[1]]].concat());
        Ok(())
    });
}
