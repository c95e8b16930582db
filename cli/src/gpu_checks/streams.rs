//! Calls that are enqueued on a stream.

use std::time::Duration;

use anyhow::{Result, ensure};
use rankwire::cuda::OnStream;
use rankwire::cuda::cudarc::driver::CudaSlice;
use rankwire::prelude::*;

use super::rig::{Rig, noise, same};
use super::{collectives, numerics};

pub async fn every_collective(rig: &Rig) -> Result<()> {
    collectives::on_devices(&rig.enqueueing()).await
}

pub async fn every_kernel(rig: &Rig) -> Result<()> {
    numerics::every_kernel(&rig.enqueueing()).await
}

/// Each rank enqueues all its calls before the next rank has made any. Each call takes what the one before gave.
pub async fn order(rig: &Rig) -> Result<()> {
    const ROUNDS: u32 = 12;
    let (stream, (rank, size)) = (&rig.stream, rig.place());
    let queued = rig.world.duplicate().await?.on_stream(stream)?;
    let (lens, mut kept) = (Vec::from_iter((0..70).map(|part| part * part % 97)), Vec::new());
    // The second time, the rings are mapped before the calls are made.
    for _ in 0..2 {
        let mut total = stream.clone_htod(&[1u32; 5001])?;
        let mut parts = lens
            .iter()
            .map(|&len| stream.clone_htod(&vec![len as u32; len + 1]))
            .collect::<Result<Vec<_>, _>>()?;
        for turn in 0..size {
            for _ in 0..if turn == rank { ROUNDS } else { 0 } {
                let mut copy = stream.clone_dtod(&total)?;
                queued.allreduce(&mut copy, WrappingSum)?;
                stream.memcpy_dtod(&copy, &mut total)?;
                // Without memory pools, cudarc's drop waits for the stream.
                kept.extend((!stream.context().has_async_alloc()).then_some(copy));
            }
            if turn == rank {
                queued.allreduce_many(&mut parts, Sum)?;
            }
            rig.world.barrier().await?;
        }
        let expected = [(size as u32).wrapping_pow(ROUNDS); 5001];
        same(&stream.clone_dtoh(&total)?, &expected, "the last sum")?;
        for (part, &len) in parts.iter().zip(&lens) {
            same(&stream.clone_dtoh(part)?, &vec![(len * size) as u32; len + 1], "a part")?;
        }
        queued.finished().await?;
    }
    Ok(())
}

pub async fn messages(rig: &Rig) -> Result<()> {
    let (stream, (rank, size)) = (&rig.stream, rig.place());
    let (queued, (tx, rx)) =
        (rig.world.on_stream(stream)?, rig.world.channel::<[u32]>("enqueued")?);
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    for len in [1, 1001, rig.longest] {
        let (own, mut got) =
            (stream.clone_htod(&noise::<u32>(rank, len))?, stream.alloc_zeros::<u32>(len)?);
        queued.send_recv((&tx, next, &own), (&rx, previous, &mut got))?;
        same(&stream.clone_dtoh(&got)?, &noise(previous, len), "a swap")?;
        // The other end awaits its calls, and has its buffer on the host.
        if rank == 0 {
            queued.send(&tx, 1, &own)?;
            queued.recv_into(&rx, 1, &mut got)?;
            same(&stream.clone_dtoh(&got)?, &noise(0, len), "an echo")?;
        } else if rank == 1 {
            tx.send(0, &rx.recv_from(0).await?).await?;
        }
        queued.finished().await?;
    }
    tx.send(next, &[7; 3]).await?;
    queued.recv_into(&rx, previous, &mut stream.alloc_zeros::<u32>(4)?)?;
    released(rig, &queued, ErrorKind::Mismatch, "has 3 elements").await?;
    Ok(queued.finished().await?)
}

/// Fails unless the stream goes on by itself, and the calls on it have failed so.
async fn released(rig: &Rig, queued: &OnStream, kind: ErrorKind, phrase: &str) -> Result<()> {
    rig.stream.synchronize()?;
    expect(queued.finished().await, kind, phrase)
}

fn expect(outcome: rankwire::Result<()>, kind: ErrorKind, phrase: &str) -> Result<()> {
    let is_expected = outcome
        .as_ref()
        .is_err_and(|error| error.kind() == kind && error.to_string().contains(phrase));
    ensure!(is_expected, "{outcome:?} is not {kind:?} with {phrase:?}");
    Ok(())
}

pub async fn failures(rig: &Rig) -> Result<()> {
    let (stream, rank) = (&rig.stream, rig.world.rank());
    let mut slice = stream.alloc_zeros::<f32>(50_000)?;
    for is_mapped in [false, true] {
        let fresh = async |slice: &mut CudaSlice<f32>| {
            let group = rig.world.duplicate().await?;
            let queued = group.on_stream(stream)?;
            if is_mapped {
                queued.broadcast(slice, 0)?;
                queued.finished().await?;
            }
            rig.world.barrier().await.map(|()| (group, queued))
        };
        // A rank may hear of the failure before it has made its own call.
        let outcome_of = async |queued: &OnStream, enqueued: rankwire::Result<()>, kind, phrase| {
            match enqueued {
                Ok(()) => released(rig, queued, kind, phrase).await,
                refused => expect(refused, kind, phrase),
            }
        };

        let (_, queued) = fresh(&mut slice).await?;
        let enqueued =
            queued.allreduce(&mut slice.slice_mut(..if rank == 0 { 10 } else { 50_000 }), Sum);
        outcome_of(&queued, enqueued, ErrorKind::Mismatch, "length").await?;
        expect(queued.allreduce(&mut slice, Sum), ErrorKind::Mismatch, "length")?;

        let (group, queued) = fresh(&mut slice).await?;
        match rank {
            0 => expect(
                group.allreduce(&mut slice, Sum).await,
                ErrorKind::Mismatch,
                "allreduce on a stream",
            )?,
            _ => {
                outcome_of(
                    &queued,
                    queued.allreduce(&mut slice, Sum),
                    ErrorKind::Mismatch,
                    "allreduce on a stream",
                )
                .await?
            }
        }

        let (_, queued) = fresh(&mut slice).await?;
        let enqueued = if rank == 0 {
            queued.allreduce(&mut [0f32; 50_000], Sum)
        } else {
            queued.allreduce(&mut slice, Sum)
        };
        outcome_of(&queued, enqueued, ErrorKind::InvalidArgument, "on the host").await?;

        let (group, _) = fresh(&mut slice).await?;
        if rank > 0 {
            let timed = group.with_deadline(Duration::from_millis(100)).on_stream(stream)?;
            outcome_of(&timed, timed.allreduce(&mut slice, Sum), ErrorKind::TimedOut, "rank 0")
                .await?;
        }
        rig.world.barrier().await?;
    }
    let group = rig.world.duplicate().await?;
    group.on_stream(stream)?.allreduce(&mut stream.clone_htod(&[u8::MAX; 3])?, Sum)?;
    expect(group.close().await, ErrorKind::Overflow, "does not fit")
}
