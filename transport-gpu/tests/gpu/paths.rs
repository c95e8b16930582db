//! Which path a pair takes, what moves on it, and what is kept.

use std::pin::pin;

use anyhow::Result;
use futures_util::future::{poll_fn, try_join_all};
use rankwire::prelude::*;
use rankwire_cuda_standin::Counters;

use crate::{
    checks::{
        channels::transfer,
        rig::{Kind, Memory, Rig, noise, with},
    },
    job::{Job, counters},
};

const LEN: usize = 2 << 20;

/// Returns the path from the other of two ranks, and why it is staged.
async fn path(rig: &Rig) -> Result<(String, String)> {
    let mut memory = rig.hold(Kind::Pool, &[1u32; 1001])?;
    with!(buf in &mut memory => rig.world.allreduce(buf, Sum).await)?;
    rig.expect(&memory, &[2; 1001], "the sum")?;
    let route = rig.world.route(1 - rig.world.rank()).await?;
    Ok((route.device_path().unwrap().into(), route.why_staged().unwrap_or_default().into()))
}

pub fn expect_path(job: Job, name: &str, reason: &str) -> String {
    job.run(async |rig| {
        let (found, why) = path(rig).await?;
        assert!(
            found == name && why.contains(reason) && why.is_empty() == reason.is_empty(),
            "{found}: {why}"
        );
        path(rig).await.map(drop)
    })
}

fn two_devices() -> Job {
    Job::of(2).set("CUDA_STANDIN_DEVICES", 2)
}

#[test]
fn processes_on_one_device_use_ipc() {
    assert!(!expect_path(Job::of(2), "ipc", "").contains("WARN"));
}

#[test]
fn renumbered_devices_are_known_by_their_uuids() {
    expect_path(two_devices().set_on(1, "CUDA_VISIBLE_DEVICES", "1,0"), "ipc", "");
}

#[test]
fn two_devices_that_are_both_called_zero_use_peer_copies() {
    let job =
        two_devices().set_on(0, "CUDA_VISIBLE_DEVICES", 0).set_on(1, "CUDA_VISIBLE_DEVICES", 1);
    expect_path(job, "peer", "");
}

#[test]
fn a_refused_handle_falls_back_with_one_warning_a_rank() {
    let printed =
        expect_path(Job::of(2).set("CUDA_STANDIN_REFUSE_IPC", 1), "staged", "cuIpcOpenMemHandle");
    assert_eq!(printed.matches("falls back to staging").count(), 2, "{printed}");
}

#[test]
fn devices_without_peer_access_fall_back() {
    expect_path(two_devices().set("CUDA_STANDIN_NO_PEER_ACCESS", 1), "staged", "no peer access");
}

#[test]
fn the_settings_can_rule_the_transport_out() {
    let printed =
        expect_path(Job::of(2).set("RANKWIRE_TRANSPORTS", "shm"), "staged", "RANKWIRE_TRANSPORTS");
    assert!(!printed.contains("WARN"));
}

fn in_one_process(job: Job, name: &'static str) {
    job.run_bare(async |_| {
        let rank = |world| async move {
            // The checks' futures need not be `Send`.
            let finding =
                move || rankwire::block_on(async { path(&Rig::new(world, 0).await?).await });
            Ok(std::thread::spawn(finding).join().unwrap().unwrap().0)
        };
        assert_eq!(rankwire::local(2, rank).await?, [name; 2]);
        assert_eq!(counters().ipc_opens, 0);
        Ok(())
    });
}

#[test]
fn ranks_of_one_process_use_the_pointer() {
    in_one_process(Job::of(1), "direct");
}

#[test]
fn ranks_of_one_process_on_two_devices_enable_peer_access() {
    in_one_process(Job::of(1).set("CUDA_STANDIN_DEVICES", 2), "peer");
}

#[test]
fn a_collective_keeps_its_data_off_the_host_and_allocates_once() {
    Job::of(3).set("CUDA_STANDIN_DEVICES", 2).run(async |rig| {
        let mut slice = rig.stream.alloc_zeros::<f32>(rig.longest)?;
        rig.world.allreduce(&mut slice, Sum).await?;
        let before = counters();
        for len in [1, 1000, rig.longest] {
            rig.world.allreduce(&mut slice.slice_mut(..len), Sum).await?;
            rig.world.broadcast(&mut slice.slice_mut(..len), 1).await?;
        }
        let after = counters();
        assert!(after.kernel_launches > before.kernel_launches);
        let Counters { kernel_launches, device_to_device_bytes, copies, host_waits, .. } = after;
        assert_eq!(
            after,
            Counters { kernel_launches, device_to_device_bytes, copies, host_waits, ..before }
        );
        Ok(())
    });
}

#[test]
fn a_message_that_is_waited_for_stays_off_the_host() {
    // It does not fit in the buffer, so the sender cannot hand it over before the receive has begun.
    Job::of(2).set("RANKWIRE_BUFFER", "64KiB").run(async |rig| {
        let (tx, rx) = rig.world.channel::<[u8]>("message")?;
        let mut slice = rig.stream.alloc_zeros::<u8>(10 * LEN)?;
        match rig.world.rank() {
            0 => tx.send(1, &slice).await?,
            _ => drop(rx.recv_into(0, &mut slice).await?),
        }
        // A ring's proof goes each way once.
        assert_eq!(counters().host_to_device_bytes + counters().device_to_host_bytes, 8);
        assert_eq!(counters().device_to_device_bytes, 10 * LEN as u64);
        Ok(())
    });
}

#[test]
fn a_peer_maps_only_the_bounce_buffer() {
    Job::of(2).run(async |rig| {
        for seed in 0..5 {
            let mut memory =
                rig.hold(Kind::Exportable, &noise::<u8>(seed + rig.world.rank(), LEN))?;
            with!(buf in &mut memory => rig.world.broadcast(buf, 0).await)?;
            rig.expect(&memory, &noise(seed, LEN), seed)?;
        }
        assert_eq!((counters().ipc_opens, counters().open_mappings), (1, 1));
        Ok(())
    });
}

#[test]
fn a_halo_takes_two_launches_and_moves_only_its_faces() {
    Job::of(2).set("RANKWIRE_BUFFER", "64KiB").run(async |rig| {
        const ROW: usize = 20_000;
        let grid = rig.world.grid([2, 1], [false; 2]).await?;
        let mut halo = grid.halo::<f32>([6, ROW + 2], 1, Corners::No).await?;
        let mut field = rig.stream.alloc_zeros::<f32>(6 * (ROW + 2))?;
        let mut seen = Vec::new();
        for _ in 0..3 {
            halo.start(&field)?.finish(&mut field).await?;
            rig.stream.synchronize()?;
            seen.push(counters());
        }
        let (kernel_launches, device_to_device_bytes) =
            (seen[1].kernel_launches + 2, seen[1].device_to_device_bytes + 2 * 4 * ROW as u64);
        assert_eq!(
            seen[2],
            Counters {
                kernel_launches,
                device_to_device_bytes,
                copies: seen[1].copies + 2,
                host_waits: seen[2].host_waits,
                ..seen[1]
            }
        );
        Ok(())
    });
}

#[test]
fn a_message_larger_than_the_buffer_is_staged_to_a_host() {
    Job::of(2).set("RANKWIRE_BUFFER", "64KiB").run(async |rig| {
        transfer(rig, [Kind::Pool, Kind::Host], LEN + 1, 1, false).await?;
        transfer(rig, [Kind::Host, Kind::Pool], 3 * LEN, 2, false).await
    });
}

#[test]
fn a_slow_stream_does_not_block_the_thread() {
    Job::of(2).set("CUDA_STANDIN_DELAY_MS", 200).run(async |rig| {
        let mut slice = rig.stream.alloc_zeros::<f32>(1000)?;
        let mut call = pin!(rig.world.allreduce(&mut slice, Sum));
        // The call copies, and then reduces. A poll that waited for either would count no turn in between.
        let mut turns_with_work_queued = 0;
        poll_fn(|context| {
            let (seen, poll) = (counters(), call.as_mut().poll(context));
            turns_with_work_queued +=
                usize::from(seen.device_to_device_bytes > 0 && counters().kernel_launches == 0);
            poll
        })
        .await?;
        assert!(turns_with_work_queued > 10, "{turns_with_work_queued}");
        Ok(())
    });
}

#[test]
fn sends_that_wait_in_line_share_one_ring() {
    Job::of(2).set("RANKWIRE_BUFFER", 0).run(async |rig| {
        let ((tx, rx), len) = (rig.world.channel::<[u8]>("queue")?, 128 << 10);
        let slices: Result<Vec<_>, _> =
            (0..40).map(|_| rig.stream.alloc_zeros::<u8>(len)).collect();
        let mut slices = slices?;
        rig.stream.synchronize()?;
        let before = counters().live_allocations;
        if rig.world.rank() == 0 {
            let _kept =
                try_join_all(slices.into_iter().map(|slice| tx.start_send(1, slice))).await?;
            assert_eq!(counters().live_allocations, before + 1);
            return Ok(());
        }
        for slice in &mut slices {
            assert_eq!(rx.recv_into(0, slice).await?, len);
        }
        Ok(())
    });
}
