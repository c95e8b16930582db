//! Large operations: the memory that they need, and lengths past 32 bits.

use std::{pin::pin, thread, time::Duration};

use futures_util::poll;
use rankwire::internals::on_hosts;

use crate::harness::*;

on_every_transport! {
    allreduce_needs_little_beyond_its_buffer: Job::of(3);
    other_collectives_need_little_beyond_their_buffers: Job::of(3);
}

on_transports!(collectives_by_hosts_need_little_beyond_their_buffers, Job::of(4), {
    tcp_v4: Transport::TCP_V4,
});

/// Sockets and RDMA keep what is in flight until it is confirmed, and QUIC has a send buffer too.
fn allowance() -> usize {
    match &*transport_under_test() {
        "shm" => 16 * MIB,
        "quic" => 32 * MIB,
        // RxM alone takes 40 MiB for each connection.
        "ofi" => 56 * MIB,
        _ => 24 * MIB,
    }
}

const HUGE: usize = (4 << 30) + MIB + 3;

fn huge_job() -> Job {
    Job::of(2).within(Duration::from_secs(600))
}

on_transports!(huge_message, huge_job(), {
    #[ignore = "needs 9 GiB of memory"] huge_shm: Transport::SHM,
    #[ignore = "needs 9 GiB of memory"] huge_tcp: Transport::TCP_V4,
});
on_transports!(huge_allreduce, huge_job(), {
    #[ignore = "needs 9 GiB of memory"] huge_shm: Transport::SHM,
    #[ignore = "needs 9 GiB of memory"] huge_tcp: Transport::TCP_V4,
});

async fn allreduce_needs_little_beyond_its_buffer(world: Comm) -> Result<()> {
    const LATE: Duration = Duration::from_millis(150);
    let mut buffer = vec![1u32; 256 * MIB / 4];
    let (before, is_late) = (Resident::now(), world.rank() == 1);
    assert!(before.bytes > 256 * MIB, "the buffer is not resident");
    let check = |when: &str| {
        let extra = before.peak_growth();
        assert!(extra <= allowance(), "{} KiB beyond the buffer {when}", extra / KIB);
    };

    if is_late {
        thread::sleep(LATE);
    }
    world.allreduce(&mut buffer, Sum).await?;
    check("when a rank starts late");

    {
        let mut allreduce = pin!(world.allreduce(&mut buffer, Sum));
        for _ in 0..if is_late { 3 } else { 0 } {
            assert!(poll!(&mut allreduce).is_pending());
            thread::sleep(LATE / 2);
        }
        allreduce.await?;
    }
    check("when a rank polls late");
    assert!(is_all(&buffer, 9));
    Ok(())
}

/// Among three ranks, even one block is more than the bound.
async fn other_collectives_need_little_beyond_their_buffers(world: Comm) -> Result<()> {
    const LEN: usize = 60 * MIB / 4;
    let (rank, size, block) = (world.rank(), world.size() as u32, LEN / world.size());
    let (mut input, mut output) = (vec![1u32; LEN], vec![9u32; LEN]);
    let before = Resident::now();
    assert!(before.bytes > 2 * 4 * LEN, "the buffers are not resident");
    // The next call finds rank 1 late, so the others run as far ahead as they may.
    let check = |name: &str, result: &[u32], expected: u32| {
        let extra = before.peak_growth();
        assert!(extra <= allowance(), "{} KiB beyond the buffers after {name}", extra / KIB);
        assert!(result.iter().step_by(1009).all(|&value| value == expected), "{name} is wrong");
        if rank == 1 {
            thread::sleep(Duration::from_millis(30));
        }
    };
    let at_root = |there, elsewhere| if rank == 1 { there } else { elsewhere };

    check("nothing", &output, 9);
    world.gather(&input[..block], &mut output, 1).await?;
    check("gather", &output, at_root(1, 9));
    world.broadcast(&mut output, 0).await?;
    check("broadcast", &output, 9);
    world.scatter(&input, &mut output[..block], 0).await?;
    check("scatter", &output[..block], 1);
    world.allgather(&input[..block], &mut output).await?;
    check("allgather", &output, 1);
    world.reduce_scatter(&input, &mut output[..block], Sum).await?;
    check("reduce_scatter", &output[..block], size);
    world.alltoall(&input, &mut output).await?;
    check("alltoall", &output, 1);
    world.reduce(&mut output, Sum, 1).await?;
    check("reduce", &output, at_root(size, 1));
    world.scan(&mut input, Sum).await?;
    check("scan", &input, rank as u32 + 1);
    // Parts that are shorter than a stage have to be packed.
    let mut parts: Vec<_> = input.chunks_mut(300_007).collect();
    world.allreduce_many(&mut parts, Sum).await?;
    check("allreduce_many", &input, size * (size + 1) / 2);
    Ok(())
}

async fn collectives_by_hosts_need_little_beyond_their_buffers(world: Comm) -> Result<()> {
    other_collectives_need_little_beyond_their_buffers(on_hosts(&world, &[0, 1, 0, 1]).await?).await
}

async fn huge_message(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<[u8]>("huge")?;
    if world.rank() == 0 {
        return tx.send(1, &pattern(HUGE, 0)).await;
    }
    assert_pattern(&rx.recv_from(0).await?, HUGE, 0);
    Ok(())
}

async fn huge_allreduce(world: Comm) -> Result<()> {
    let mut buffer = if world.rank() == 0 { pattern(HUGE, 0) } else { vec![1; HUGE] };
    world.allreduce(&mut buffer, WrappingSum).await?;
    assert_pattern_plus(&buffer, 0, 1);
    Ok(())
}
