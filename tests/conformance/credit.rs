//! When a send completes without a receive, and when it waits.

use std::pin::pin;

use tokio::try_join;

use crate::harness::*;

on_every_transport! {
    sends_that_fit_complete_while_the_receiver_is_blocked: capped();
    a_send_completes_beside_a_receive_that_is_not_polled: capped();
    a_send_completes_while_the_receiver_awaits_something_else: capped();
    a_send_beyond_the_cap_waits_for_room: capped();
    a_flood_of_small_messages_is_held_back: capped();
    a_waiting_receive_is_served_whatever_is_queued: capped();
    a_dropped_receiver_frees_its_room: capped();
    with_no_buffer_each_send_waits_for_its_receive: Job::of(2).set("RANKWIRE_BUFFER", "0");
}

/// Only the destination's buffer counts, so rank 0 keeps the default.
fn capped() -> Job {
    Job::of(2).set_on(1, "RANKWIRE_BUFFER", "4MiB")
}

async fn sends_that_fit_complete_while_the_receiver_is_blocked(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<[u8]>("fits")?;
    let lens = [3 * MIB, 500 * KIB, 100 * KIB].into_iter().chain([100; 500]).enumerate();
    if world.rank() == 0 {
        for (seed, len) in lens {
            tx.send(1, &pattern(len, seed)).await?;
        }
        mark("sent");
    } else {
        await_mark("sent");
        for (seed, len) in lens {
            assert_pattern(&rx.recv_from(0).await?, len, seed);
        }
    }
    Ok(())
}

async fn a_send_completes_beside_a_receive_that_is_not_polled(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<[u8]>("unpolled")?;
    if world.rank() == 0 {
        await_mark("receiving");
        tx.send(1, &pattern(3 * MIB, 0)).await?;
        mark("sent");
    } else {
        let mut receive = pin!(rx.recv_from(0));
        assert_waits(&mut receive).await;
        mark("receiving");
        await_mark("sent");
        assert_pattern(&receive.await?, 3 * MIB, 0);
    }
    Ok(())
}

async fn a_send_completes_while_the_receiver_awaits_something_else(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<[u8]>("posted")?;
    for seed in 0..10 {
        let receive = (world.rank() == 1).then(|| rx.recv_from(0));
        world.barrier().await?;
        if world.rank() == 0 {
            tx.send(1, &vec![seed; MIB]).await?;
        }
        world.barrier().await?;
        if let Some(receive) = receive {
            assert!(receive.await? == vec![seed; MIB]);
        }
    }
    Ok(())
}

async fn a_send_beyond_the_cap_waits_for_room(world: Comm) -> Result<()> {
    let ((tx, rx), message) = (world.channel::<[u8]>("cap")?, pattern(3 * MIB, 0));
    if world.rank() == 0 {
        tx.send(1, &message).await?;
        let mut second = pin!(tx.send(1, &message));
        assert_waits(&mut second).await;
        mark("waited");
        second.await?;
        mark("sent");
    } else {
        for step in ["waited", "sent"] {
            await_mark(step);
            assert_pattern(&rx.recv_from(0).await?, 3 * MIB, 0);
        }
    }
    Ok(())
}

async fn a_flood_of_small_messages_is_held_back(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<[u8]>("flood")?;
    let count = 5 * MIB / 4000;
    if world.rank() == 0 {
        let mut flood = pin!(async {
            for seed in 0..count {
                tx.send(1, &pattern(4000, seed)).await?;
                if seed == count * 7 / 10 {
                    mark("nearly full");
                }
            }
            Ok(())
        });
        for _ in 0..3 {
            assert_waits(&mut flood).await;
        }
        mark("waited");
        return flood.await;
    }
    await_mark("nearly full");
    await_mark("waited");
    for seed in 0..count {
        assert_pattern(&rx.recv_from(0).await?, 4000, seed);
    }
    Ok(())
}

async fn a_waiting_receive_is_served_whatever_is_queued(world: Comm) -> Result<()> {
    let (filler_tx, filler_rx) = world.channel::<[u8]>("filler")?;
    let (tx, rx) = world.channel::<[u8]>("wanted")?;
    let lens = [1, 100 * KIB, 9 * MIB];
    if world.rank() == 0 {
        let filler = pattern(4 * MIB, 0);
        filler_tx.send(1, &filler).await?;
        let wanted = async {
            for len in lens {
                tx.send(1, &pattern(len, 1)).await?;
            }
            Ok(())
        };
        try_join!(filler_tx.send(1, &filler), wanted)?;
    } else {
        for len in lens {
            assert_pattern(&rx.recv().await?.1, len, 1);
        }
        for _ in 0..2 {
            assert_pattern(&filler_rx.recv_from(0).await?, 4 * MIB, 0);
        }
    }
    Ok(())
}

async fn a_dropped_receiver_frees_its_room(world: Comm) -> Result<()> {
    let (filler_tx, filler_rx) = world.channel::<[u8]>("filler")?;
    let (tx, rx) = world.channel::<[u8]>("wanted")?;
    if world.rank() == 0 {
        filler_tx.send(1, &pattern(3 * MIB, 0)).await?;
        mark("filled");
        tx.send(1, &pattern(3 * MIB, 1)).await?;
        mark("sent");
    } else {
        await_mark("filled");
        drop(filler_rx);
        await_mark("sent");
        assert_pattern(&rx.recv_from(0).await?, 3 * MIB, 1);
    }
    Ok(())
}

async fn with_no_buffer_each_send_waits_for_its_receive(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<[u8]>("none")?;
    for len in [1, MIB] {
        let message = pattern(len, 0);
        let (_, own) = try_join!(tx.send(world.rank(), &message), rx.recv_from(world.rank()))?;
        assert_pattern(&own, len, 0);
        if world.rank() == 0 {
            let mut send = pin!(tx.send(1, &message));
            assert_waits(&mut send).await;
            mark(&format!("waited-{len}"));
            send.await?;
        } else {
            await_mark(&format!("waited-{len}"));
            assert_pattern(&rx.recv_from(0).await?, len, 0);
        }
    }
    Ok(())
}
