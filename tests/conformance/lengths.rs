//! The same bytes arrive on both sides of every threshold, from private and from shared memory.

use crate::harness::*;

on_every_transport! {
    messages: Job::of(2);
    allreduce_of_two: Job::of(2);
    allreduce_of_three: Job::of(3);
    broadcast: Job::of(3);
    verified_messages: Job::of(2).set("RANKWIRE_VERIFY", "1");
    verified_allreduce: Job::of(3).set_on(1, "RANKWIRE_VERIFY", "1");
    both_ranks_send_before_receiving: Job::of(2);
    buffers_are_freed_and_allocated_again: Job::of(2);
}

const LONGEST: usize = 4 * MIB + 1;

/// The thresholds are powers of two, less a frame's header or a message's charge, or else such a
/// size for each of three ranks.
fn lengths() -> impl Iterator<Item = usize> {
    let powers = (6..=22).map(|exponent| 1 << exponent);
    let others = [32, 96, 480, 8 * KIB - 32, 48 * KIB, 96 * KIB, 768 * KIB, 4 * MIB - 256];
    let less_a_checksum = [4 * KIB - 8, 8 * KIB - 40];
    [1, 3]
        .into_iter()
        .chain(others)
        .chain(less_a_checksum)
        .chain(powers)
        .flat_map(|len| [len - 1, len, len + 1])
}

/// Runs `check` on a `Vec` and on a `Buffer` of each length.
async fn at_every_length(
    world: &Comm,
    check: impl AsyncFn(&mut [u8], usize) -> Result<()>,
) -> Result<()> {
    let mut private = vec![0; LONGEST];
    for (index, len) in lengths().enumerate() {
        check(&mut private[..len], 2 * index).await?;
        check(&mut world.alloc(len)?, 2 * index + 1).await?;
    }
    Ok(())
}

pub async fn messages(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<[u8]>("lengths")?;
    at_every_length(&world, async |buffer, seed| {
        let len = buffer.len();
        if world.rank() == 0 {
            fill(buffer, seed);
            tx.send(1, buffer).await?;
            assert_pattern(&rx.recv_from(1).await?, len, seed);
        } else {
            assert_eq!(rx.recv_into(0, buffer).await?, len);
            tx.send(0, buffer).await?;
        }
        Ok(())
    })
    .await
}

/// Rank 0 gives a pattern, and each other rank adds its own number.
pub async fn check_allreduce(world: &Comm, buffer: &mut [u8], seed: usize) -> Result<()> {
    match world.rank() {
        0 => fill(buffer, seed),
        rank => buffer.fill(rank as u8),
    }
    world.allreduce(buffer, WrappingSum).await?;
    assert_pattern_plus(buffer, seed, (0..world.size() as u8).sum());
    Ok(())
}

async fn allreduce_of_two(world: Comm) -> Result<()> {
    at_every_length(&world, async |buffer, seed| check_allreduce(&world, buffer, seed).await).await
}

async fn allreduce_of_three(world: Comm) -> Result<()> {
    allreduce_of_two(world).await
}

async fn verified_messages(world: Comm) -> Result<()> {
    messages(world).await
}

async fn verified_allreduce(world: Comm) -> Result<()> {
    allreduce_of_two(world).await
}

async fn broadcast(world: Comm) -> Result<()> {
    at_every_length(&world, async |buffer, seed| {
        let root = seed % world.size();
        if world.rank() == root {
            fill(buffer, seed);
        }
        world.broadcast(buffer, root).await?;
        assert_pattern(buffer, buffer.len(), seed);
        Ok(())
    })
    .await
}

async fn both_ranks_send_before_receiving(world: Comm) -> Result<()> {
    let ((tx, rx), peer) = (world.channel::<[u8]>("crossing")?, 1 - world.rank());
    let mut shared = world.alloc(24 * MIB)?;
    fill(&mut shared, world.rank());
    tx.send(peer, &shared).await?;
    let private = shared.to_vec();
    tx.send(peer, &private).await?;
    for _ in 0..2 {
        assert_pattern(&rx.recv_from(peer).await?, 24 * MIB, peer);
    }
    Ok(())
}

async fn buffers_are_freed_and_allocated_again(world: Comm) -> Result<()> {
    let (tx, rx) = world.channel::<[u8]>("again")?;
    let mut addresses = Vec::new();
    for seed in 0..30 {
        let mut buffer = world.alloc::<u8>(512 * KIB)?;
        assert!(is_all(&buffer, 0));
        addresses.push(buffer.as_ptr().addr());
        check_allreduce(&world, &mut buffer, seed).await?;
        if world.rank() == 0 {
            tx.send(1, &buffer).await?;
        } else {
            buffer.fill(0);
            rx.recv_into(0, &mut buffer).await?;
            assert_pattern_plus(&buffer, seed, 1);
        }
    }
    assert!(addresses.windows(2).any(|pair| pair[0] == pair[1]), "no address came up again");
    Ok(())
}
