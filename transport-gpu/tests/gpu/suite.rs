//! The checks of `rankwire doctor --gpu`, on each path.

use rankwire::internals::{Tuning, tuned};
use rankwire_cli::gpu_checks::streams;

use crate::{
    checks::{
        channels, collectives, foreign, halos, hazards, numerics,
        rig::{Kind, Rig},
        uneven, windows,
    },
    job::Job,
};

macro_rules! on_paths {
    ($($case:ident: $check:path, $ranks:literal, [$($path:ident),*];)*) => {$(
        mod $case {
            use super::*;
            $(
                #[test]
                fn $path() {
                    super::$path(Job::of($ranks)).run($check);
                }
            )*
        }
    )*};
}

fn ipc(job: Job) -> Job {
    job
}

fn peer(job: Job) -> Job {
    job.set("CUDA_STANDIN_DEVICES", 2)
}

fn staged_over_tcp(job: Job) -> Job {
    job.set("RANKWIRE_TRANSPORTS", "tcp")
}

fn staged_over_quic(job: Job) -> Job {
    job.set("RANKWIRE_TRANSPORTS", "quic")
}

/// Rank 1 reads nothing in place, while the others read from it.
fn half_staged(job: Job) -> Job {
    job.set_on(1, "CUDA_STANDIN_REFUSE_IPC", 1)
}

fn verified(job: Job) -> Job {
    half_staged(job).set("RANKWIRE_VERIFY", 1)
}

fn verified_ipc(job: Job) -> Job {
    job.set("RANKWIRE_VERIFY", 1)
}

fn without_pools(job: Job) -> Job {
    job.set("CUDA_STANDIN_NO_POOLS", 1)
}

/// cudarc synchronises the device once, for the first stream that a program makes.
fn with_streams(job: Job) -> Job {
    job.set("CUDA_STANDIN_MAX_CONTEXT_SYNCS", 1)
}

on_paths! {
    pairings: channels::pairings, 2, [peer, staged_over_tcp];
    rules: channels::rules, 2, [ipc, staged_over_tcp, staged_over_quic, verified];
    cancellation: channels::cancellation, 2, [ipc, verified_ipc, staged_over_tcp];
    on_devices: collectives::on_devices, 3, [ipc, peer, half_staged];
    mixed: collectives::mixed, 3, [ipc, verified];
    with_counts: uneven::on_devices, 3, [ipc, verified];
    pair_with_counts: uneven::on_devices, 2, [peer];
    in_background: collectives::in_background, 3, [peer, staged_over_tcp];
    every_kernel: numerics::every_kernel, 3, [peer];
    accesses: windows::accesses, 3, [ipc, verified];
    exchanges: halos::exchanges, 4, [ipc, staged_over_tcp];
    lone_exchanges: halos::exchanges, 1, [ipc];
    halo_rules: halos::rules, 2, [peer];
    foreign_memory: foreign::memory_and_stream, 2, [ipc, staged_over_tcp];
    captures: foreign::captures, 2, [ipc, staged_over_tcp];
    reused_addresses: hazards::reused_addresses, 2, [ipc, without_pools];
    running_producers: hazards::running_producers, 2, [with_streams];
    dropped_collectives: hazards::dropped_collectives, 3, [ipc];
    forgotten_calls: hazards::forgotten_calls, 3, [ipc, staged_over_tcp];
    enqueued: streams::every_collective, 3, [peer, half_staged];
    enqueued_kernels: streams::every_kernel, 3, [ipc];
    enqueued_order: streams::order, 3, [ipc, staged_over_tcp, without_pools];
    enqueued_messages: streams::messages, 3, [ipc, verified];
    enqueued_failures: streams::failures, 3, [ipc];
    one_rank_enqueued: tiny_chunks_enqueued, 1, [ipc];
    two_ranks_enqueued: tiny_chunks_enqueued, 2, [ipc, verified_ipc, staged_over_tcp];
    nine_ranks_enqueued: tiny_chunks_enqueued, 9, [peer];
    three_ranks: tiny_chunks, 3, [ipc, staged_over_tcp, staged_over_quic, verified];
    one_rank: tiny_chunks, 1, [ipc];
    two_ranks: tiny_chunks, 2, [peer];
    six_ranks: tiny_chunks, 6, [half_staged];
    eleven_ranks: tiny_chunks, 11, [peer];
}

/// With so many chunks, every slot is used again and again. Ranks with host buffers come and go.
async fn tiny_chunks(rig: &Rig) -> anyhow::Result<()> {
    let (rank, size) = rig.place();
    let chunked =
        |chunk| rig.on(tuned(&rig.world, Tuning { chunk: Some(chunk), ..Tuning::default() }));
    collectives::every_call(&chunked(96), [Kind::Pool; 2], 251 * size, size / 2).await?;
    uneven::every_call(&chunked(24_000 / size), [Kind::Pool; 2], 40_001 / size, size / 2).await?;
    let mut draws = fastrand::Rng::with_seed(size as u64);
    // The short ones piggyback on the preflight, and the long one cannot.
    for len in [3, 3, 3, 70_001] {
        let mut draw = || [Kind::Pool, Kind::Pool, Kind::Host][draws.usize(..3)];
        let kinds: Vec<_> = (0..size).map(|_| [draw(), draw()]).collect();
        collectives::every_call(&chunked(40_000 / size), kinds[rank], len, draws.usize(..size))
            .await?;
    }
    Ok(())
}

/// Each block of a kernel takes several steps.
async fn tiny_chunks_enqueued(rig: &Rig) -> anyhow::Result<()> {
    let (size, tuning) = (rig.world.size(), Tuning { chunk: Some(176), ..Tuning::default() });
    let rig = rig.enqueueing().on(tuned(&rig.world, tuning));
    collectives::every_call(&rig, [Kind::Offset; 2], 4501, size / 2).await
}
