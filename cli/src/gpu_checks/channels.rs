//! Slice channels between ranks 0 and 1.

use std::{
    mem::ManuallyDrop,
    pin::{Pin, pin},
    task::{Context, Poll, Waker},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use futures_util::future::try_join;
use rankwire::prelude::*;

use super::rig::{Kind, Memory, Rig, noise, same, with};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// Both sides of every length at which the protocol changes.
const LENS: [usize; 15] = [
    0,
    1,
    4 * KIB,
    4 * KIB + 1,
    64 * KIB,
    64 * KIB + 1,
    MIB - 1,
    MIB,
    MIB + 1,
    2 * MIB + 1,
    4 * MIB + 1,
    8 * MIB,
    8 * MIB + 1,
    16 * MIB,
    24 * MIB + 1,
];

/// One message from rank 0 to rank 1, which waits for it from the start or comes `late`.
pub async fn transfer(
    rig: &Rig,
    [from, to]: [Kind; 2],
    len: usize,
    seed: usize,
    late: bool,
) -> Result<()> {
    let (world, (tx, rx)) = (&rig.world, rig.world.channel::<[u8]>("transfer")?);
    match world.rank() {
        0 => {
            let source = rig.hold(from, &noise::<u8>(seed, len))?;
            if !late {
                world.barrier().await?;
            }
            with!(data in &source => tx.send(1, data).await)?;
            if late {
                world.barrier().await?;
            }
        }
        1 => {
            let mut target = rig.hold(to, &vec![0u8; len])?;
            if late {
                world.barrier().await?;
            }
            let meeting = async { if late { Ok(()) } else { world.barrier().await } };
            let (received, ()) =
                with!(data in &mut target => try_join(rx.recv_into(0, data), meeting).await)?;
            ensure!(received == len, "{received} bytes came, not {len}");
            rig.expect(&target, &noise(seed, len), (from, to, len, late))?;
        }
        _ => world.barrier().await?,
    }
    Ok(())
}

pub async fn pairings(rig: &Rig) -> Result<()> {
    use Kind::*;
    for len in LENS {
        for kinds in [[Pool, Pool], [Pool, Host], [Host, Pool], [Offset, Offset]] {
            transfer(rig, kinds, len, len, false).await?;
        }
    }
    for len in [1, 64 * KIB + 1, 5 * MIB] {
        transfer(rig, [Managed, Managed], len, len, false).await?;
        transfer(rig, [Exportable, Pool], len, len, true).await?;
    }
    Ok(())
}

pub async fn rules(rig: &Rig) -> Result<()> {
    let (tx, rx) = rig.world.channel::<[u32]>("rules")?;
    let lens = [300_000, 5, 0, 20_000];
    let [first, second, third, fourth] = lens.map(|len| noise::<u32>(len, len));
    if rig.world.rank() == 0 {
        // They arrive in the order of the calls, wherever they lie and whenever they are polled.
        let (first, fourth) = (rig.stream.clone_htod(&first)?, rig.stream.clone_htod(&fourth)?);
        let (early, late) = (tx.send(1, &first), tx.send(1, &second));
        try_join(late, early).await?;
        tx.send(1, &third).await?;
        tx.start_send(1, fourth).await?;
        drop(tx);
    } else if rig.world.rank() == 1 {
        let mut short = rig.stream.alloc_zeros::<u32>(299_999)?;
        let refusal = rx.recv_into(0, &mut short).await.map_err(|error| error.kind());
        ensure!(refusal == Err(ErrorKind::InvalidArgument), "a short buffer gave {refusal:?}");
        let mut long = rig.stream.alloc_zeros::<u32>(300_001)?;
        for expected in [&first, &second, &third] {
            let len = rx.recv_into(0, &mut long).await?;
            same(&rig.stream.clone_dtoh(&long)?[..len], expected, "in order")?;
        }
        same(&rx.recv_from(0).await?, &fourth, "into a new Vec")?;
        let end = rx.recv_into(0, &mut long).await.map_err(|error| error.kind());
        ensure!(end == Err(ErrorKind::Closed), "after the last message came {end:?}");
    }
    Ok(rig.world.barrier().await?)
}

fn poll_a_while<T>(
    mut future: Pin<&mut impl Future<Output = rankwire::Result<T>>>,
    polls: usize,
) -> Result<bool> {
    for _ in 0..polls {
        match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(outcome) => return Ok(outcome.map(|_| true)?),
            Poll::Pending => thread::sleep(Duration::from_micros(100)),
        }
    }
    Ok(false)
}

/// Polls `future` at most `polls` times, drops it, and returns whether that was enough.
pub fn abandon<T>(future: impl Future<Output = rankwire::Result<T>>, polls: usize) -> Result<bool> {
    poll_a_while(pin!(future), polls)
}

/// Likewise, but its destructor never runs.
pub fn forget<T>(future: impl Future<Output = rankwire::Result<T>>, polls: usize) -> Result<bool> {
    let mut future = ManuallyDrop::new(Box::pin(future));
    poll_a_while(future.as_mut(), polls)
}

/// The numbers of polls to try: each at first, and then ever fewer of them.
pub fn ever_more() -> impl Iterator<Item = usize> {
    std::iter::successors(Some(0), |polls| Some(polls + 1 + polls / 4))
}

pub async fn cancellation(rig: &Rig) -> Result<()> {
    let (world, len) = (&rig.world, 300 * KIB);
    for (kind, quitter) in [(Kind::Pool, 1), (Kind::Host, 1), (Kind::Pool, 0)] {
        for polls in ever_more() {
            let ((tx, rx), message) = (world.channel::<[u8]>("dropped")?, noise::<u8>(polls, len));
            let mut memory =
                rig.hold(if world.rank() == 0 { kind } else { Kind::Pool }, &message)?;
            let mut finished = false;
            world.barrier().await?;
            match (world.rank(), quitter) {
                (0, 0) => {
                    finished = with!(data in &memory => abandon(tx.send(1, data), polls))?;
                    drop((memory, rig.hold(Kind::Pool, &vec![0u8; len])?));
                    tx.send(1, &[7]).await?;
                }
                (0, _) => with!(data in &memory => tx.send(1, data).await)?,
                (1, 0) => {
                    let mut target = rig.stream.alloc_zeros::<u8>(len)?;
                    if rx.recv_into(0, &mut target).await? > 1 {
                        same(&rig.stream.clone_dtoh(&target)?, &message, ("dropped send", polls))?;
                        same(&rx.recv_from(0).await?, &[7], "the message after it")?;
                    }
                }
                (1, _) => {
                    memory = rig.hold(Kind::Pool, &vec![0; len])?;
                    finished = with!(data in &mut memory => abandon(rx.recv_into(0, data), polls))?;
                    if !finished {
                        memory = rig.hold([Kind::Pool, Kind::Host][polls % 2], &vec![0; len])?;
                        with!(data in &mut memory => rx.recv_into(0, data).await)?;
                    }
                    rig.expect(&memory, &message, ("dropped receive", polls))?;
                }
                _ => {}
            }
            if world.allreduce_value(u8::from(finished), Max).await? > 0 {
                break;
            }
        }
    }
    Ok(())
}
