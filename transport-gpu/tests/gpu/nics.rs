//! GPUDirect RDMA, and staging over RDMA. The NICs are Soft-RoCE's, or those of the strict layer over libfabric.

use std::{env, fs, process::Command};

use anyhow::Result;
use rankwire::prelude::*;

use crate::{
    checks::{
        channels, collectives, halos, hazards,
        rig::{Kind, Memory, Rig, call, with},
        streams, uneven,
    },
    job::{Job, counters},
    paths::expect_path,
};

const LEN: usize = 1 << 20;

/// The path of a library to preload. A rank has that already.
fn built(name: &str) -> String {
    env::var(name).or(env::var("LD_PRELOAD")).expect("tests/slow builds it")
}

/// As on different hosts, the ranks cannot map each other's devices.
fn apart(ranks: usize) -> Job {
    Job::of(ranks).set("CUDA_STANDIN_REFUSE_IPC", 1)
}

fn over_verbs(ranks: usize) -> Job {
    let job =
        apart(ranks).set("RANKWIRE_TRANSPORTS", "rdma,gpu").set("RANKWIRE_PEER_TIMEOUT", "120s");
    (0..ranks).fold(job, |job, rank| {
        job.set_on(rank, "RANKWIRE_RDMA_DEVICES", ["rxe0", "rxe1"][rank % 2])
    })
}

fn verbs_peer_memory(ranks: usize) -> Job {
    over_verbs(ranks).set("CUDA_STANDIN_PEER_MEMORY", 1)
}

fn verbs_dma_buf(ranks: usize) -> Job {
    over_verbs(ranks).set("CUDA_STANDIN_DMA_BUF", 1).set("LD_PRELOAD", built("DMA_BUF"))
}

fn verbs_staged(ranks: usize) -> Job {
    over_verbs(ranks).set("RANKWIRE_TRANSPORTS", "rdma")
}

fn ofi_staged(ranks: usize) -> Job {
    let job =
        apart(ranks).set("RANKWIRE_TRANSPORTS", "ofi,gpu").set("RANKWIRE_OFI_PROVIDER", "strict");
    job.set("LD_PRELOAD", built("STRICT_OFI"))
}

fn ofi_hmem(ranks: usize) -> Job {
    ofi_staged(ranks).set("STRICT_HMEM", 1).set("CUDA_STANDIN_PEER_MEMORY", 1)
}

macro_rules! on_nics {
    ($($case:ident: $check:path, $ranks:literal, [$($nic:ident),*];)*) => {$(
        mod $case {
            use super::*;
            $(
                #[test]
                #[ignore = "needs tests/slow"]
                fn $nic() {
                    super::$nic($ranks).run($check);
                }
            )*
        }
    )*};
}

on_nics! {
    direct: no_byte_goes_to_the_host, 2, [verbs_peer_memory, verbs_dma_buf, ofi_hmem];
    staged: every_byte_goes_to_the_host, 2, [verbs_staged, ofi_staged];
    pairings: channels::pairings, 2, [verbs_peer_memory, verbs_staged, ofi_hmem];
    rules: channels::rules, 2, [ofi_hmem];
    cancellation: channels::cancellation, 2, [verbs_dma_buf, ofi_hmem];
    on_devices: collectives::on_devices, 3, [verbs_dma_buf, verbs_staged, ofi_hmem, ofi_staged];
    with_counts: uneven::on_devices, 3, [ofi_hmem];
    mixed: collectives::mixed, 3, [ofi_hmem];
    exchanges: halos::exchanges, 4, [ofi_hmem];
    dropped_collectives: hazards::dropped_collectives, 3, [ofi_hmem];
    forgotten_calls: hazards::forgotten_calls, 3, [ofi_hmem];
    enqueued: streams::every_collective, 3, [verbs_peer_memory, ofi_hmem];
    enqueued_messages: streams::messages, 3, [ofi_hmem];
    enqueued_failures: streams::failures, 3, [ofi_hmem];
}

/// Returns the bytes that an allreduce of 4 MiB takes to the host, and its flushes.
async fn sum(rig: &Rig) -> Result<[u64; 2]> {
    let (mut memory, before) =
        (rig.hold(Kind::Pool, &vec![rig.world.rank() as u32 + 1; LEN])?, counters());
    with!(buf in &mut memory => call!(rig.allreduce(buf, WrappingSum)))?;
    let after = counters();
    rig.expect(&memory, &vec![3; LEN], "the sum")?;
    Ok([after.device_to_host_bytes - before.device_to_host_bytes, after.flushes - before.flushes])
}

async fn path(rig: &Rig) -> Result<String> {
    Ok(rig.world.route(1 - rig.world.rank()).await?.device_path().unwrap().into())
}

async fn no_byte_goes_to_the_host(rig: &Rig) -> Result<()> {
    sum(rig).await?;
    assert_eq!(path(rig).await?, "gpudirect");
    for rig in [rig, &rig.enqueueing()] {
        let [to_host, flushes] = sum(rig).await?;
        assert!(to_host == 0 && flushes > 0, "{to_host} bytes and {flushes} flushes");
    }
    Ok(())
}

async fn every_byte_goes_to_the_host(rig: &Rig) -> Result<()> {
    sum(rig).await?;
    assert_eq!((sum(rig).await?, &*path(rig).await?), ([4 * LEN as u64, 0], "staged"));
    Ok(())
}

#[test]
#[ignore = "needs tests/slow"]
fn verbs_without_a_way_to_the_device_say_why() {
    let printed = expect_path(over_verbs(2), "staged", "nvidia-peermem");
    assert_eq!(printed.matches("falls back to staging").count(), 2, "{printed}");
}

/// Rank 1 takes a NIC away in the middle of the sums, which are right all the same.
async fn sums_outlast(rig: &Rig, lose: impl Fn() + Send + 'static) -> Result<()> {
    sum(rig).await?;
    if rig.world.rank() == 1 {
        std::thread::spawn(lose);
    }
    let has_both = async || {
        anyhow::Ok(u8::from(rig.world.route(1 - rig.world.rank()).await?.rails().len() == 2))
    };
    while rig.world.allreduce_value(has_both().await?, Max).await? == 1 {
        sum(rig).await?;
    }
    sum(rig).await.map(drop)
}

#[test]
#[ignore = "needs tests/slow"]
fn verbs_that_lose_a_port_keep_the_direct_path() {
    let set = |state| {
        assert!(
            Command::new("/usr/sbin/ip")
                .args(["link", "set", "rail2", state])
                .status()
                .unwrap()
                .success()
        )
    };
    let job = verbs_peer_memory(2).set("RANKWIRE_PEER_TIMEOUT", "30s");
    job.set_on(0, "RANKWIRE_RDMA_DEVICES", "rxe0,rxe2")
        .set_on(1, "RANKWIRE_RDMA_DEVICES", "rxe1,rxe3")
        .run(async |rig| {
            sums_outlast(rig, move || set("down")).await?;
            no_byte_goes_to_the_host(rig).await
        });
    set("up");
}

#[test]
#[ignore = "needs tests/slow"]
fn ofi_that_loses_a_nic_gives_right_sums() {
    let folder = tempfile::tempdir().unwrap();
    let job = ofi_hmem(2);
    job.set("RANKWIRE_PEER_TIMEOUT", "4s").set_on(1, "STRICT_LOST", folder.path().display()).run(
        async |rig| {
            fs::remove_dir(folder.path())?;
            sums_outlast(rig, || fs::write(env::var("STRICT_LOST").unwrap() + "/nic1", "").unwrap())
                .await
        },
    );
}
