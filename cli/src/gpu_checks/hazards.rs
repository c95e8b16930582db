//! The ways in which other libraries have delivered wrong bytes from a device.

use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rankwire::prelude::*;

use super::channels::{abandon, ever_more, forget, transfer};
use super::rig::{Kind, Memory, Rig, call, noise, same, with};

/// Long enough to pass through a bounce buffer.
const LEN: usize = (1 << 20) + 1;

/// Every rank draws the same history. Some allocations are kept, so that addresses come back in any order.
pub async fn reused_addresses(rig: &Rig) -> Result<()> {
    let (mut history, mut kept) = (fastrand::Rng::with_seed(1), Vec::new());
    let (rank, size) = rig.place();
    for step in 0..60 {
        let (len, root) = (LEN * history.usize(1..4), history.usize(..size));
        let kind = [Kind::Exportable, Kind::Offset, Kind::Pool][history.usize(..3)];
        if history.bool() {
            transfer(rig, [kind, Kind::Pool], len, step, false).await?;
            continue;
        }
        let mut memory = rig.hold(kind, &noise::<u8>(step * size + rank, len))?;
        with!(buf in &mut memory => rig.world.broadcast(buf, root).await)?;
        rig.expect(&memory, &noise(step * size + root, len), (step, kind))?;
        kept.push(memory);
        kept.retain(|_| history.bool());
    }
    Ok(())
}

/// On each kind of stream, the data is written by the last of many copies that are still queued.
pub async fn running_producers(rig: &Rig) -> Result<()> {
    let (context, (rank, size)) = (rig.stream.context(), rig.place());
    let (tx, rx) = rig.world.channel::<[u8]>("produced")?;
    for stream in [context.default_stream(), context.new_stream()?, context.per_thread_stream()] {
        let (fresh, mut data) =
            (stream.clone_htod(&noise::<u8>(rank, LEN))?, stream.alloc_zeros::<u8>(LEN)?);
        let ballast = stream.alloc_zeros::<u8>(4 * rig.longest)?;
        let mut sink = stream.alloc_zeros::<u8>(4 * rig.longest)?;
        for sends in [true, false] {
            stream.memset_zeros(&mut data)?;
            rig.world.barrier().await?;
            (0..200).try_for_each(|_| stream.memcpy_dtod(&ballast, &mut sink))?;
            stream.memcpy_dtod(&fresh, &mut data)?;
            let source = match (sends, rank) {
                (false, _) => {
                    data = rig.world.start_broadcast(data, size - 1).await?;
                    size - 1
                }
                (true, 0) => tx.send(1, &data).await.map(|()| 0)?,
                (true, 1) => rx.recv_into(0, &mut data).await.map(|_| 0)?,
                (true, _) => rank,
            };
            // Work that is queued afterwards sees the result.
            let later = stream.clone_dtod(&data)?;
            same(&stream.clone_dtoh(&later)?, &noise(source, LEN), (&stream, sends))?;
        }
    }
    Ok(())
}

/// Rank 1 drops its call and reuses its memory. The others get the right answer or an error.
pub async fn dropped_collectives(rig: &Rig) -> Result<()> {
    let ((rank, size), len) = (rig.place(), 1001);
    for polls in ever_more() {
        let (group, mut finished) = (rig.world.duplicate().await?, false);
        let mut memory = rig.hold(Kind::Pool, &vec![1u32; len])?;
        rig.world.barrier().await?;
        if rank == 1 {
            finished = with!(buf in &mut memory => abandon(group.allreduce(buf, Sum), polls))?;
            memory = rig.hold(Kind::Pool, &vec![9; len])?;
        } else {
            match with!(buf in &mut memory => group.allreduce(buf, Sum).await) {
                Ok(()) => rig.expect(&memory, &vec![size as u32; len], polls)?,
                Err(error) => ensure!(error.kind() == ErrorKind::Cancelled, "{error}"),
            }
            memory = rig.hold(Kind::Pool, &vec![9; len])?;
        }
        with!(buf in &mut memory => rig.world.allreduce(buf, Max).await)?;
        rig.expect(&memory, &vec![9; len], ("the call after", polls))?;
        if rig.world.allreduce_value(u8::from(finished), Max).await? > 0 {
            break;
        }
    }
    Ok(())
}

/// Rank 1 forgets its call and clears the buffer. Nothing writes it later, and nobody gets the zeros.
pub async fn forgotten_calls(rig: &Rig) -> Result<()> {
    #[derive(Clone, Copy, Debug)]
    enum Call {
        Send,
        Receive,
        Allreduce,
    }
    let ((rank, size), len) = (rig.place(), 100_000);
    for call in [Call::Send, Call::Receive, Call::Allreduce] {
        // Each forgotten call keeps its bounce buffer, so the numbers of polls are few.
        for polls in [0, 1, 2, 3, 4, 6, 9].into_iter().chain((4..).map(|power| 1 << power)) {
            let (group, case) = (rig.world.duplicate().await?, (call, polls));
            let (tx, rx) = group.channel::<[u8]>("forgotten")?;
            let mut slice = rig.stream.clone_htod(&vec![1u8; len])?;
            rig.world.barrier().await?;
            let mut finished = false;
            if rank == 1 {
                finished = match call {
                    Call::Send => forget(tx.send(0, &slice), polls)?,
                    Call::Receive => forget(rx.recv_into(0, &mut slice), polls)?,
                    Call::Allreduce => forget(group.allreduce(&mut slice, Sum), polls)?,
                };
                rig.stream.memset_zeros(&mut slice)?;
                rig.stream.synchronize()?;
                // The others get the time to read the zeros. Only closing ends their wait.
                thread::sleep(Duration::from_millis(3));
                group.close().await?;
            } else {
                let outcome = match (call, rank) {
                    (Call::Allreduce, _) => group.allreduce(&mut slice, Sum).await.map(|()| size),
                    (Call::Send, 0) => rx.recv_into(1, &mut slice).await.map(|_| 1),
                    (Call::Receive, 0) => tx.send(1, &slice).await.map(|()| 1),
                    _ => Ok(1),
                };
                match outcome {
                    Ok(each) => {
                        same(&rig.stream.clone_dtoh(&slice)?, &vec![each as u8; len], case)?
                    }
                    Err(error) => ensure!(error.kind() == ErrorKind::Closed, "{case:?}: {error}"),
                }
            }
            let finished = rig.world.allreduce_value(u8::from(finished), Max).await? > 0;
            if rank == 1 {
                same(&rig.stream.clone_dtoh(&slice)?, &vec![0; len], ("once forgotten", case))?;
            }
            if finished {
                break;
            }
        }
    }
    Ok(())
}

/// The last rank dies during these calls, by `die`, which is given how long one takes.
pub async fn killed_peer(rig: &Rig, die: impl FnOnce(Duration)) -> Result<()> {
    let (rank, size) = rig.place();
    let mut slice = rig.stream.alloc_zeros::<u32>(rig.longest)?;
    call!(rig.allreduce(&mut slice, Sum))?;
    let start = std::time::Instant::now();
    let mut outcome = call!(rig.allreduce(&mut slice, Sum));
    if rank == size - 1 {
        die(start.elapsed());
    }
    while outcome.is_ok() {
        outcome = call!(rig.allreduce(&mut slice, Sum));
    }
    match outcome {
        Err(error) if (error.kind(), error.rank()) == (ErrorKind::PeerLost, Some(size - 1)) => {}
        other => bail!("the survivors got {other:?}"),
    }
    let (survivors, mut ones) =
        (rig.on(rig.world.shrink().await?), rig.stream.clone_htod(&[1u32; 1001])?);
    call!(survivors.allreduce(&mut ones, Sum))?;
    same(&rig.stream.clone_dtoh(&ones)?, &[size as u32 - 1; 1001], "among the survivors")
}
