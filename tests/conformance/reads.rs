//! Reading a peer's private memory, and carrying on when the kernel refuses.

use std::pin::pin;

use futures_util::poll;
use rankwire::internals::Algorithm;

use crate::{
    harness::*,
    lengths::{self, check_allreduce},
};

on_transports!(messages, crowded(2), { shm: Transport::SHM, });
on_transports!(
    reads_are_refused_from_mid_run,
    crowded(2).set("RANKWIRE_BUFFER", "0").printing(1, "process_vm_readv is refused"),
    { shm: Transport::SHM, }
);
on_transports!(
    reads_are_refused_between_collectives,
    crowded(3).printing(1, "process_vm_readv is refused"),
    { shm: Transport::SHM, }
);

/// Ranks that share a core read in place on any processor.
fn crowded(size: usize) -> Job {
    Job::of(size).built_by(|| {
        keep_to_cores(1);
        rankwire::builder()
    })
}

async fn messages(world: Comm) -> Result<()> {
    lengths::messages(world).await
}

/// With no buffer, the message can only move when the receive is polled.
async fn reads_are_refused_from_mid_run(world: Comm) -> Result<()> {
    const LEN: usize = 32 * MIB;
    let (tx, rx) = world.channel::<[u8]>("refused")?;
    let mut buffer = pattern(LEN, world.rank());
    world.barrier().await?;
    if world.rank() == 0 {
        let mut send = pin!(tx.send(1, &buffer));
        assert_waits(&mut send).await;
        mark("offered");
        send.await?;
        return tx.send(1, &pattern(LEN, 2)).await;
    }
    await_mark("offered");
    {
        let mut receive = pin!(rx.recv_into(0, &mut buffer));
        // A poll reads only a part, so the refusal comes with the message in flight.
        for _ in 0..2 {
            assert!(poll!(&mut receive).is_pending());
        }
        refuse_process_vm_readv();
        receive.await?;
    }
    assert_pattern(&buffer, LEN, 0);
    assert_pattern(&rx.recv_from(0).await?, LEN, 2);
    Ok(())
}

async fn reads_are_refused_between_collectives(world: Comm) -> Result<()> {
    // A link made after the refusal would give the warning by itself.
    link_ring(&world).await?;
    let (world, mut buffer) = (forced(&world, Algorithm::Direct, None), vec![0; 6 * MIB]);
    for seed in 0..3 {
        if (world.rank(), seed) == (1, 1) {
            refuse_process_vm_readv();
        }
        check_allreduce(&world, &mut buffer, seed).await?;
    }
    Ok(())
}
