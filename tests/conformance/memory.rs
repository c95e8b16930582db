//! Large operations: the memory that they need, and lengths past 32 bits.

use std::{pin::pin, thread, time::Duration};

use futures_util::poll;

use crate::harness::*;

on_every_transport! {
    allreduce_needs_little_beyond_its_buffer: Job::of(3);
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
    let (before, is_late) = (memory_status("VmRSS:"), world.rank() == 1);
    assert!(before > 256 * MIB, "the buffer is not resident");
    let check = |when: &str| {
        let extra = memory_status("VmHWM:").saturating_sub(before);
        assert!(extra <= 16 * MIB, "{} KiB beyond the buffer {when}", extra / KIB);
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
    assert!(buffer.iter().all(|&sum| sum == 9));
    Ok(())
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
    world.allreduce(&mut buffer, Sum).await?;
    buffer.iter_mut().for_each(|byte| *byte = byte.wrapping_sub(1));
    assert_pattern(&buffer, HUGE, 0);
    Ok(())
}
