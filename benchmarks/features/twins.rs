//! What programs do, line for line as `peers/mpi_bench.c` does it with MPI.

use std::{
    env, mem, thread,
    time::{SystemTime, UNIX_EPOCH},
};

use rankwire::{Receiver, Result, Sender, prelude::*};

use crate::timing::seconds;

const BUCKETS: usize = 16;
const THREADS: usize = 2;
const TRIPS: usize = 64;
const LAYERS: usize = 6;

/// Runs `work` with the processor's wide vectors, as the C twin is built to.
#[inline(always)]
fn widely<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the processor was just asked.
        return unsafe { wide(work) };
    }
    work()
}

/// One Jacobi sweep over a cube of `padded` cells a side.
#[inline(always)]
fn sweep(field: &[f64], next: &mut [f64], padded: usize) {
    let (edge, plane) = (padded - 2, padded * padded);
    for start in (1..=edge).flat_map(|x| (1..=edge).map(move |y| x * plane + y * padded + 1)) {
        let row = |at: usize| &field[at..][..edge];
        let [a, b, c, d, e, f] = [
            row(start - plane),
            row(start + plane),
            row(start - padded),
            row(start + padded),
            row(start - 1),
            row(start + 1),
        ];
        let out = &mut next[start..][..edge];
        for z in 0..edge {
            out[z] = (a[z] + b[z] + c[z] + d[z] + e[z] + f[z]) * (1.0 / 6.0);
        }
    }
}

/// Exchanges the faces of a periodic cube. A whole step then `sweeps` it, and sums a probe.
pub async fn stencil(world: &Comm, face_bytes: usize, sweeps: bool) -> Result<f64> {
    let (padded, grid) = ((face_bytes / 8).isqrt() + 2, world.grid([0; 3], [true; 3]).await?);
    let mut halo = grid.halo::<f64>([padded; 3], 1, Corners::No).await?;
    let mut field = vec![world.rank() as f64; padded.pow(3)];
    halo.start(&field)?.finish(&mut field).await?;
    assert_eq!(Some(field[padded + 1] as usize), grid.neighbor(0, -1), "a wrong ghost");
    let mut next = field.clone();
    seconds(world, async || {
        halo.start(&field)?.finish(&mut field).await?;
        if sweeps {
            widely(
                #[inline(always)]
                || sweep(&field, &mut next, padded),
            );
            mem::swap(&mut field, &mut next);
            world.allreduce_value(field[field.len() / 2], Sum).await?;
        }
        Ok(())
    })
    .await
}

pub async fn alltoall(world: &Comm, values: &[f32], has_counts: bool) -> Result<f64> {
    let counts = vec![values.len() / world.size(); world.size()];
    let sent = Vec::from_iter((0..counts[0] * world.size()).map(|it| it as f32));
    let mut received = sent.clone();
    match has_counts {
        true => {
            seconds(world, async || {
                world.alltoallv_into(&sent, &counts, &mut received, &counts).await
            })
            .await
        }
        false => seconds(world, async || world.alltoall(&sent, &mut received).await).await,
    }
}

/// Each rank needs `count` of the next one's elements, which are one in eight and unevenly spaced.
pub async fn ghosts(world: &Comm, count: usize) -> Result<f64> {
    let next = (world.rank() + 1) % world.size();
    let mut plan = world
        .ghosts::<f64>(&Vec::from_iter((0..count).map(|it| (next, 8 * it + 5 * it % 8))))
        .await?;
    let (owned, mut ghosts) = (vec![world.rank() as f64 + 1.0; 8 * count], vec![0.0; count]);
    let each = seconds(world, async || plan.fill(&owned, &mut ghosts).await).await;
    assert!(ghosts.iter().all(|&ghost| ghost == next as f64 + 1.0), "a wrong ghost");
    each
}

pub async fn buckets(world: &Comm, count: usize) -> Result<f64> {
    let (mut parts, mut pending) = (vec![vec![0.0f32; count / BUCKETS]; BUCKETS], Vec::new());
    seconds(world, async || {
        pending.extend(parts.drain(..).map(|part| world.start_allreduce(part, Sum)));
        for part in pending.drain(..) {
            parts.push(part.await?);
        }
        Ok(())
    })
    .await
}

/// The lengths of the tensors of a transformer with nearly `count` weights: 25 large, and 48 small.
fn tensors(count: usize) -> Vec<usize> {
    let width = (count / (12 * LAYERS + 24 + 1)).isqrt();
    let layer = [3, 1, 4, 4]
        .map(|it| it * width * width)
        .into_iter()
        .chain([3, 1, 4, 1, 1, 1, 1, 1].map(|it| it * width));
    layer.cycle().take(12 * LAYERS).chain([24 * width * width]).collect()
}

/// Each gradient is reduced as soon as it is made, and applied as soon as it is back.
pub async fn train(world: &Comm, count: usize) -> Result<f64> {
    let mut weights = Vec::from_iter(tensors(count).into_iter().map(|len| vec![1.0f32; len]));
    let (mut gradients, mut pending) = (weights.clone(), Vec::new());
    seconds(world, async || {
        for (mut gradient, weight) in gradients.drain(..).zip(&weights) {
            widely(|| gradient.iter_mut().zip(weight).for_each(|(g, w)| *g = w - 0.5));
            pending.push(world.start_allreduce(gradient, Sum));
        }
        for (pending, weight) in pending.drain(..).zip(&mut weights) {
            let gradient = pending.await?;
            widely(|| weight.iter_mut().zip(&gradient).for_each(|(w, g)| *w -= 0.01 * g));
            gradients.push(gradient);
        }
        Ok(())
    })
    .await
}

/// Each thread plays ping-pong with its twin on the other rank. The time is for one round trip.
pub async fn threads(world: &Comm, values: &[f32]) -> Result<f64> {
    let channels: Vec<_> =
        (0..THREADS).map(|_| world.channel::<[f32]>("thread")).collect::<Result<_>>()?;
    let (rank, peer) = (world.rank(), 1 - world.rank());
    let play = async |(tx, rx): &(Sender<[f32]>, Receiver<[f32]>)| {
        let mut values = values.to_vec();
        for turn in 0..2 * TRIPS {
            if turn % 2 == rank {
                tx.send(peer, &values).await?
            } else {
                _ = rx.recv_into(peer, &mut values).await?
            }
        }
        Ok(())
    };
    let all = seconds(world, async || {
        thread::scope(|scope| {
            let players: Vec<_> = channels
                .iter()
                .map(|channel| scope.spawn(|| rankwire::block_on(play(channel))))
                .collect();
            players.into_iter().try_for_each(|player| player.join().expect("it does not panic"))
        })
    });
    Ok(all.await? / (THREADS * TRIPS) as f64)
}

/// From `LAUNCHED_AT`, in seconds since 1970, until the first allreduce has returned.
pub async fn launch(world: &Comm) -> Result<f64> {
    world.allreduce_value(1, Sum).await?;
    let start: f64 =
        env::var("LAUNCHED_AT").ok().and_then(|it| it.parse().ok()).expect("LAUNCHED_AT is set");
    Ok(SystemTime::now().duration_since(UNIX_EPOCH).expect("it is after 1970").as_secs_f64()
        - start)
}
