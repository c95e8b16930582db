//! One-sided accesses, in which the target's program plays no part.

use std::process;

use rankwire::internals::transport_to;

use crate::harness::*;

on_every_transport! {
    a_blocked_target_is_read_and_written: Job::of(2);
    accesses_work_with_checksums: Job::of(2).set("RANKWIRE_VERIFY", "1");
    accesses_need_no_buffer: Job::of(2).set("RANKWIRE_BUFFER", "0");
    no_accumulate_is_lost: Job::of(3);
    abandoned_accesses_never_land_after_close: Job::of(2);
    a_killed_rank_is_named: Job::of(3).ending(1, Ending::KILLED).set(TIMEOUT, "10m");
}

#[cfg(all(target_os = "linux", not(rankwire_portable)))]
on_every_transport! {
    dropping_gives_everything_back: Job::of(2);
}

on_transports!(a_stopped_target_is_reached_in_place, Job::of(2), {
    #[ignore = "needs tests/softroce-vm"]
    rdma: Transport::RDMA,
    shm: Transport::SHM,
});
on_transports!(a_rank_that_was_given_up_harms_nobody, Job::of(2).parting().set(TIMEOUT, "600ms"), {
    #[ignore = "needs tests/softroce-vm"]
    rdma: Transport::RDMA,
    #[ignore = "needs libfabric"]
    ofi: Transport::OFI,
    shm: Transport::SHM,
    tcp: Transport::TCP_V4,
});

const TIMEOUT: &str = "RANKWIRE_PEER_TIMEOUT";

async fn open_window<T: bytemuck::Pod + Send + Sync>(world: &Comm, len: usize) -> Result<Epoch<T>> {
    world.window(len).await?.open().await
}

/// Rank 0 has an empty window, and the only thread of rank 1 sleeps throughout.
async fn reach_a_blocked_target(world: Comm, len: usize) -> Result<()> {
    let mut window: Window<u8> = world.window(world.rank() * len).await?;
    assert!(window.local().iter().all(|&byte| byte == 0));
    fill(window.local(), 0);
    let epoch = window.open().await?;
    let mut expected = pattern(len, 0);
    for (seed, count) in (1..).zip([0, 1, 4097, 128 * KIB, 128 * KIB + 1, len - 12]) {
        let (bytes, offset) = (pattern(count, seed), len - count - seed);
        expected[offset..][..count].copy_from_slice(&bytes);
        for (sum, term) in expected[seed..].iter_mut().zip(&bytes) {
            *sum = sum.wrapping_add(*term);
        }
        if world.rank() == 0 {
            epoch.put(1, offset, &bytes).await?;
            epoch.accumulate(1, seed, &bytes, Sum).await?;
            let mut seen = vec![0; count + seed];
            for start in [0, offset] {
                epoch.get(1, start, &mut seen).await?;
                assert!(seen == expected[start..][..seen.len()], "{count} bytes at {start}");
            }
        }
    }
    meet(&world, "accessed");
    assert!(epoch.close().await?.local() == &expected[..world.rank() * len]);
    Ok(())
}

async fn a_blocked_target_is_read_and_written(world: Comm) -> Result<()> {
    reach_a_blocked_target(world, 5 * MIB + 3).await
}

async fn accesses_work_with_checksums(world: Comm) -> Result<()> {
    reach_a_blocked_target(world, 300 * KIB).await
}

async fn accesses_need_no_buffer(world: Comm) -> Result<()> {
    reach_a_blocked_target(world, 1200 * KIB).await
}

/// The owner of the element adds to it too, against its own progress thread.
async fn no_accumulate_is_lost(world: Comm) -> Result<()> {
    const ROUNDS: u64 = 2000;
    let mut epoch = open_window::<u64>(&world, 3).await?;
    for _ in 0..ROUNDS {
        epoch.accumulate(0, 1, &[1 << (16 * world.rank())], Sum).await?;
    }
    epoch.fence().await?;
    let mut seen = [9; 3];
    epoch.get(0, 0, &mut seen).await?;
    assert_eq!(seen, [0, (0..world.size()).map(|rank| ROUNDS << (16 * rank)).sum(), 0]);
    epoch.close().await.map(drop)
}

#[test]
fn one_element_is_accumulated_over_mixed_transports() {
    as_rank(async {
        let world = rankwire::init().await?;
        no_accumulate_is_lost(world.clone()).await?;
        let transports = [1, 2, 3].map(|peer| transport_to(&world, peer));
        assert!(
            world.rank() > 0 || transports == ["shm", "tcp", "tcp"].map(Some),
            "{transports:?}"
        );
        meet(&world, "checked");
        world.close().await
    });
    let mut processes = Processes::of(4);
    for (rank, allowed) in ["shm,tcp", "shm,tcp", "tcp", "tcp"].into_iter().enumerate() {
        processes.start(rank, &[("RANKWIRE_TRANSPORTS", allowed)]);
    }
    processes.expect_success(0..4);
}

async fn abandoned_accesses_never_land_after_close(world: Comm) -> Result<()> {
    const LEN: usize = 5 * MIB;
    let (rank, peer) = (world.rank(), 1 - world.rank());
    for fate in [Fate::Dropped, Fate::Forgotten] {
        for (polls, kind) in [1, 2, 4].into_iter().flat_map(|polls| [0, 1, 2].map(|k| (polls, k))) {
            let epoch = open_window::<u8>(&world, rank * LEN).await?;
            if rank == 0 {
                let mut bytes = vec![1; LEN];
                epoch.get(peer, 0, &mut [0]).await?;
                let outcome = match kind {
                    0 => abandon(epoch.put(peer, 0, &bytes), polls, fate),
                    1 => abandon(epoch.accumulate(peer, 0, &bytes, Max), polls, fate),
                    _ => abandon(epoch.get(peer, 0, &mut bytes), polls, fate),
                };
                outcome.transpose()?;
                bytes.fill(SCRIBBLE);
            }
            let mut window = match epoch.close().await {
                Ok(window) => window,
                failed => {
                    assert_eq!(fate, Fate::Forgotten, "{failed:?}");
                    assert_says(&assert_fails(failed, ErrorKind::Cancelled, Some(0)), &["forgot"]);
                    continue;
                }
            };
            assert!(!window.local().contains(&SCRIBBLE));
            window.local().fill(0);
            let mut window = window.open().await?.close().await?;
            assert!(!window.local().contains(&1), "{fate:?} after {polls} polls");
        }
    }
    Ok(())
}

/// Rank 0 keeps reading from the victim, and rank 2 waits in a fence.
async fn a_killed_rank_is_named(world: Comm) -> Result<()> {
    let mut epoch = open_window::<u8>(&world, 1).await?;
    let next = (world.rank() + 1) % 3;
    epoch.put(next, 0, &[7]).await?;
    epoch.fence().await?;
    assert_carried(&world, next);
    meet(&world, "running");
    if world.rank() == 1 {
        die();
    }
    if world.rank() == 0 {
        let failed = loop {
            if let failed @ Err(_) = epoch.get(1, 0, &mut [0]).await {
                break failed;
            }
        };
        assert_says(&assert_fails(failed, ErrorKind::PeerLost, Some(1)), &["get at", "windows.rs"]);
        assert_fails(epoch.put(1, 0, &[0]).await, ErrorKind::PeerLost, Some(1));
        assert_fails(epoch.accumulate(1, 0, &[0], Sum).await, ErrorKind::PeerLost, Some(1));
    }
    assert_fails(epoch.fence().await, ErrorKind::PeerLost, Some(1));
    let survivors = world.shrink().await?;
    for rank in [0, 2] {
        let mut saved = [0];
        epoch.get(rank, 0, &mut saved).await?;
        assert_eq!(saved, [7]);
    }
    survivors.barrier().await?;
    assert_fails(epoch.close().await, ErrorKind::PeerLost, Some(1));
    no_accumulate_is_lost(survivors).await
}

/// The mappings and descriptors of windows in this process.
#[cfg(all(target_os = "linux", not(rankwire_portable)))]
fn traces_of_windows() -> usize {
    let files = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let files = files.filter_map(|file| std::fs::read_link(file.path()).ok());
    let names: String = files.map(|name| name.display().to_string()).collect();
    (names + &std::fs::read_to_string("/proc/self/maps").unwrap())
        .matches("rankwire-buffers")
        .count()
}

#[cfg(all(target_os = "linux", not(rankwire_portable)))]
async fn dropping_gives_everything_back(world: Comm) -> Result<()> {
    let peer = 1 - world.rank();
    for round in 0..6 {
        let mut epoch = open_window::<u8>(&world, MIB).await?;
        assert!(traces_of_windows() >= 2);
        // Given up at once, the first access leaves a window that is exposed and never attached.
        if round < 4 {
            epoch.put(peer, 0, &[1]).await?;
        } else {
            abandon(epoch.put(peer, 0, &[1]), 1, Fate::Dropped).transpose()?;
        }
        epoch.fence().await?;
        if round % 2 == 0 {
            drop(epoch.close().await?);
        }
    }
    // The progress thread lets go in its own time.
    while traces_of_windows() > 0 {
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    meet(&world, "released");
    Ok(())
}

fn stop(id: u32) {
    signal(id, SIGSTOP);
    #[cfg(target_os = "linux")]
    while !is_stopped(id) {
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
}

/// Not even the target's progress thread runs.
async fn a_stopped_target_is_reached_in_place(world: Comm) -> Result<()> {
    let ids = world.allgather_values(&process::id()).await?;
    let epoch = open_window::<u8>(&world, MIB).await?;
    if world.rank() == 0 {
        let mut seen = vec![0; MIB];
        epoch.get(1, 0, &mut seen).await?;
        stop(ids[1]);
        epoch.put(1, 0, &pattern(MIB, 1)).await?;
        epoch.get(1, 0, &mut seen).await?;
        signal(ids[1], SIGCONT);
        assert_pattern(&seen, MIB, 1);
    }
    let mut window = epoch.close().await?;
    if world.rank() == 1 {
        assert_pattern(window.local(), MIB, 1);
    }
    Ok(())
}

/// It wakes up inside its epoch, and writes, when rank 0 has long made another window.
async fn a_rank_that_was_given_up_harms_nobody(world: Comm) -> Result<()> {
    let ids = world.allgather_values(&process::id()).await?;
    let epoch = open_window::<u8>(&world, MIB).await?;
    epoch.get(1 - world.rank(), 0, &mut [0]).await?;
    assert_carried(&world, 1 - world.rank());
    meet(&world, "attached");
    if world.rank() == 1 {
        await_mark("replaced");
        while epoch.put(0, 0, &vec![1; MIB]).await.is_ok() {}
        assert_fails(epoch.close().await, ErrorKind::PeerLost, None);
        mark("written");
        return Ok(());
    }
    stop(ids[1]);
    assert_fails(epoch.close().await, ErrorKind::PeerLost, Some(1));
    let mut window = world.shrink().await?.window::<u8>(MIB).await?;
    mark("replaced");
    signal(ids[1], SIGCONT);
    await_mark("written");
    assert!(!window.local().contains(&1));
    Ok(())
}
