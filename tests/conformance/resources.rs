//! What a rank takes from its process: threads, processor time, descriptors and links.

use std::{thread, time::Duration};

use rankwire::internals::transport_to;
use tokio::time::timeout;

use crate::harness::*;

on_every_transport! {
    on_a_current_thread_runtime: Job::of(2).on(Executor::CurrentThread);
    on_a_multi_thread_runtime: Job::of(2).on(Executor::MultiThread);
    with_no_runtime: Job::of(2).on(Executor::BlockOn);
    an_idle_rank_uses_under_a_hundredth_of_a_core: Job::of(2);
    links_are_made_on_first_use: Job::of(4);
}

#[cfg(target_os = "linux")]
on_every_transport! {
    children_inherit_no_descriptor: Job::of(2);
}

async fn exchange(group: Comm) -> Result<()> {
    let ((tx, rx), peer) = (group.channel::<[u8]>("exchange")?, 1 - group.rank());
    for (seed, len) in [8, 100 * KIB, MIB].into_iter().cycle().take(30).enumerate() {
        tx.send(peer, &pattern(len, seed)).await?;
        assert_pattern(&rx.recv_from(peer).await?, len, seed);
        let sums = group.start_allreduce(vec![1u8; len], Sum).await?;
        assert_eq!(sums, vec![2; len]);
    }
    Ok(())
}

async fn exchange_in_tasks(world: Comm) -> Result<()> {
    let mut tasks = Vec::new();
    for _ in 0..4 {
        tasks.push(tokio::spawn(exchange(world.duplicate().await?)));
    }
    for task in tasks {
        task.await.unwrap()?;
    }
    Ok(())
}

async fn on_a_current_thread_runtime(world: Comm) -> Result<()> {
    exchange_in_tasks(world).await
}

async fn on_a_multi_thread_runtime(world: Comm) -> Result<()> {
    exchange_in_tasks(world).await
}

async fn with_no_runtime(world: Comm) -> Result<()> {
    let copy = world.duplicate().await?;
    let other_thread = thread::spawn(|| rankwire::block_on(exchange(copy)));
    exchange(world).await?;
    other_thread.join().unwrap()
}

/// Rank 0 is parked in a receive, and rank 1 has nothing pending.
async fn an_idle_rank_uses_under_a_hundredth_of_a_core(world: Comm) -> Result<()> {
    const IDLE: Duration = Duration::from_secs(1);
    let (_tx, rx) = world.channel::<u8>("idle")?;
    exchange(world.clone()).await?;
    let before = processor_time();
    if world.rank() == 0 {
        assert!(timeout(IDLE, rx.recv()).await.is_err());
    } else {
        thread::sleep(IDLE);
    }
    let used = processor_time() - before;
    assert!(used < IDLE / 100 * slowdown(), "{used:?} of processor time in {IDLE:?}");
    mark(&format!("measured-{}", world.rank()));
    await_mark(&format!("measured-{}", 1 - world.rank()));
    Ok(())
}

#[cfg(target_os = "linux")]
async fn children_inherit_no_descriptor(world: Comm) -> Result<()> {
    let mut shared = world.alloc::<u8>(MIB)?;
    world.allreduce(&mut shared, Sum).await?;
    let listing = std::process::Command::new("ls").args(["-l", "/proc/self/fd"]).output()?;
    let listing = String::from_utf8_lossy(&listing.stdout);
    assert_says(&listing, &["1 -> pipe:"]);
    // Whatever runs the tests may have left files and pipes open. The job's are of other kinds.
    // libfabric's software providers leave their own sockets and event descriptors to children.
    let kinds = ["memfd:", "socket:", "anon_inode:"];
    for kind in &kinds[..if transport_under_test() == "ofi" { 1 } else { 3 }] {
        assert!(!listing.contains(kind), "{listing}");
    }
    Ok(())
}

async fn links_are_made_on_first_use(world: Comm) -> Result<()> {
    let (rank, (tx, rx)) = (world.rank(), world.channel::<u8>("pairs")?);
    tx.send(rank ^ 1, &0).await?;
    rx.recv_from(rank ^ 1).await?;
    assert_carried(&world, rank ^ 1);
    // Heartbeats link a rank to its two neighbours, and never to the one opposite.
    while transport_to(&world, (rank + 1) % 4).is_none() {
        thread::sleep(Duration::from_millis(2));
    }
    assert_eq!(transport_to(&world, rank ^ 2), None);
    meet(&world, "checked");
    Ok(())
}

#[cfg(all(target_os = "linux", not(rankwire_portable)))]
#[test]
fn thousands_of_buffers_leave_the_program_its_descriptors() {
    as_rank(async {
        let limit = libc::rlimit { rlim_cur: 1024, rlim_max: 1024 };
        // SAFETY: `limit` is valid for the call.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit) }, 0);
        let world = rankwire::init().await?;
        let buffers = (0..5000).map(|_| world.alloc::<u32>(4 * KIB));
        let mut buffers = buffers.collect::<Result<Vec<_>>>()?;
        let _files: Vec<_> = (0..900).map(|_| std::fs::File::open("/dev/null").unwrap()).collect();
        for (index, buffer) in (0..).zip(&mut buffers) {
            buffer.fill(index);
            world.allreduce(buffer, Sum).await?;
        }
        assert!((0..).zip(&buffers).all(|(index, sums)| is_all(sums, 2 * index)));
        world.close().await
    });
    let mut job = Processes::of(2);
    let ranks = [0, 1].map(|rank| job.start(rank, &[]));
    job.expect_success(ranks);
}
