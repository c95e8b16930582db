//! Sends and receives that are dropped, or forgotten, after each number of polls.

use std::{thread, time::Duration};

use crate::harness::*;

on_every_transport! {
    dropped_sends: Job::of(2);
    forgotten_sends: Job::of(2);
    dropped_receives: Job::of(2);
    forgotten_receives: Job::of(2);
    dropped_requests_to_send: Job::of(2).set("RANKWIRE_BUFFER", "0");
    dropped_receives_in_a_rendezvous: Job::of(2).set("RANKWIRE_BUFFER", "0");
}

/// Runs `round` with each kind of buffer and each number of polls.
async fn at_every_poll(
    world: &Comm,
    round: impl AsyncFn(&mut [u8], usize) -> Result<bool>,
) -> Result<()> {
    // One frame; several; more than the link holds; and that, as shared memory.
    let (mut private, mut shared) = (vec![0; 5 * MIB], world.alloc::<u8>(5 * MIB)?);
    for (is_shared, len) in [(false, 100), (false, 200 * KIB), (false, 5 * MIB), (true, 5 * MIB)] {
        let buffer = if is_shared { &mut shared[..len] } else { &mut private[..len] };
        with_ever_more_polls(world, 12, async |polls| round(buffer, polls).await).await?;
    }
    Ok(())
}

async fn dropped_sends(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<[u8]>("dropped")?;
    at_every_poll(&world, async |buffer, polls| {
        if world.rank() == 0 {
            fill(buffer, polls);
            let completed = abandon(tx.send(1, buffer), polls, Fate::Dropped).transpose()?;
            buffer.fill(SCRIBBLE);
            tx.send(1, &[u8::from(completed.is_some())]).await?;
            return Ok(completed.is_some());
        }
        let first = rx.recv_from(0).await?;
        if first.len() == 1 {
            assert_eq!(first, [0], "a send completed, and its message never came");
        } else {
            assert_pattern(&first, buffer.len(), polls);
            assert_eq!(rx.recv_from(0).await?.len(), 1);
        }
        Ok(false)
    })
    .await
}

async fn dropped_requests_to_send(world: Comm) -> Result<()> {
    dropped_sends(world).await
}

async fn forgotten_sends(world: Comm) -> Result<()> {
    at_every_poll(&world, async |buffer, polls| {
        // A forgotten send keeps its turn for ever, so each has a channel of its own.
        let (tx, rx) = world.channel::<[u8]>("forgotten")?;
        let mut completed = false;
        let mut arrived = false;
        if world.rank() == 0 {
            fill(buffer, polls);
            completed = abandon(tx.send(1, buffer), polls, Fate::Forgotten).transpose()?.is_some();
            buffer.fill(SCRIBBLE);
            // The receiver gets the time to read the overwritten bytes.
            thread::sleep(Duration::from_millis(3));
            drop(tx);
        } else {
            match rx.recv_from(0).await {
                Ok(message) => {
                    assert_pattern(&message, buffer.len(), polls);
                    arrived = true;
                }
                nothing => drop(assert_fails(nothing, ErrorKind::Closed, Some(0))),
            }
        }
        let arrived = world.allreduce_value(u8::from(arrived), Max).await? == 1;
        assert!(arrived || !completed, "a send completed, and its message never came");
        Ok(completed)
    })
    .await
}

async fn dropped_receives(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<[u8]>("dropped")?;
    at_every_poll(&world, async |buffer, polls| {
        fill(buffer, polls + world.rank());
        world.barrier().await?;
        if world.rank() == 0 {
            return tx.send(1, buffer).await.map(|()| false);
        }
        let mut received = abandon(rx.recv_into(0, buffer), polls, Fate::Dropped);
        let completed = received.is_some();
        // The second receive starts from what the first one saved, and is dropped too.
        if !completed {
            buffer.fill(SCRIBBLE);
            received = abandon(rx.recv_into(0, buffer), 1, Fate::Dropped);
        }
        let len = match received {
            Some(len) => len?,
            None => {
                buffer.fill(SCRIBBLE);
                rx.recv_into(0, buffer).await?
            }
        };
        assert_pattern(&buffer[..len], buffer.len(), polls);
        Ok(completed)
    })
    .await
}

async fn dropped_receives_in_a_rendezvous(world: Comm) -> Result<()> {
    dropped_receives(world).await
}

async fn forgotten_receives(world: Comm) -> Result<()> {
    at_every_poll(&world, async |buffer, polls| {
        let (tx, rx) = world.channel::<[u8]>("forgotten")?;
        buffer.fill(0);
        world.barrier().await?;
        if world.rank() == 0 {
            tx.send(1, buffer).await?;
            return world.barrier().await.map(|()| false);
        }
        let completed = abandon(rx.recv_into(0, buffer), polls, Fate::Forgotten).transpose()?;
        buffer.fill(SCRIBBLE);
        world.barrier().await?;
        assert!(is_all(buffer, SCRIBBLE), "written after its borrow ended");
        Ok(completed.is_some())
    })
    .await
}
