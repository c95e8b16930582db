//! CPU time and memory for each kind of call in flight, and each kind of thing that is opened and
//! closed, at a usual number and at ten times that. The two ranks are in this process.
//!
//! usage: cargo run --release --example scaling [KIND...]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    env,
    sync::atomic::{AtomicIsize, Ordering::Relaxed},
};

use futures_util::{TryStreamExt, future::try_join, stream::FuturesUnordered};
use rankwire::{Result, prelude::*};

/// Each kind, and its usual number.
const KINDS: [(&str, usize); 16] = [
    ("sends", 600),
    ("started-sends", 600),
    ("queued-sends", 4000),
    ("receives", 4000),
    ("wildcards", 4000),
    ("tells", 8000),
    ("asks", 8000),
    ("allreduces", 2000),
    ("started-allreduces", 2000),
    ("agrees", 1000),
    ("accumulates", 4000),
    ("channels", 4000),
    ("groups", 1000),
    ("actors", 1000),
    ("halos", 200),
    ("windows", 100),
];

struct Counting;

static LIVE: AtomicIsize = AtomicIsize::new(0);
static PEAK: AtomicIsize = AtomicIsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let size = layout.size() as isize;
        PEAK.fetch_max(LIVE.fetch_add(size, Relaxed) + size, Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size() as isize, Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn cpu_seconds() -> f64 {
    rankwire_testkit::processor_time().as_secs_f64()
}

struct Echo;

impl Actor for Echo {
    type Message = u64;
    type Reply = u64;

    async fn handle(&mut self, _from: usize, number: u64) -> u64 {
        number
    }
}

/// Has all the calls in flight at once.
async fn all<T>(calls: impl Iterator<Item = impl Future<Output = Result<T>>>) -> Result<()> {
    calls.collect::<FuturesUnordered<_>>().try_for_each(|_| async { Ok(()) }).await
}

async fn messages(world: &Comm, kind: &str, count: usize) -> Result<()> {
    let channels = if matches!(kind, "sends" | "started-sends") { count } else { 1 };
    let channels: Vec<_> =
        (0..channels).map(|_| world.channel::<[u8]>(kind)).collect::<Result<_>>()?;
    let (each, page) = (|| channels.iter().cycle().take(count), [0; 4096]);
    match (world.rank(), kind) {
        (0, "started-sends") => all(each().map(|(tx, _)| tx.start_send(1, page.to_vec()))).await,
        (0, "sends" | "queued-sends") => all(each().map(|(tx, _)| tx.send(1, &page))).await,
        (1, "receives") => all(each().map(|(_, rx)| rx.recv_from(0))).await,
        (1, "wildcards") => all(each().map(|(_, rx)| rx.recv())).await,
        (rank, _) => {
            for (tx, rx) in each() {
                if rank == 0 { tx.send(1, &page[..8]).await? } else { drop(rx.recv_from(0).await?) }
            }
            Ok(())
        }
    }
}

async fn work(world: &Comm, kind: &str, count: usize) -> Result<()> {
    let (other, each) = (1 - world.rank(), || 0..count);
    match kind {
        "tells" | "asks" => {
            let (_running, echo) =
                (world.spawn_actor("echo", Echo)?, world.actor::<Echo>(other, "echo")?);
            if kind == "asks" {
                all(each().map(|_| echo.ask(&1))).await?
            } else {
                all(each().map(|_| echo.tell(&1))).await?
            }
            echo.ask(&1).await?;
            world.barrier().await
        }
        "allreduces" => all(each().map(|_| world.allreduce_value(1, Sum))).await,
        "started-allreduces" => {
            all(each().map(|_| world.start_allreduce(vec![1.0f32; 256], Sum))).await
        }
        "agrees" => all(each().map(|_| world.agree(true))).await,
        "accumulates" => {
            let epoch = world.window::<u64>(1).await?.open().await?;
            all(each().map(|_| epoch.accumulate(other, 0, &[1], Sum))).await?;
            epoch.close().await.map(drop)
        }
        "channels" | "groups" | "actors" | "halos" | "windows" => {
            for index in each() {
                open_and_close(world, kind, index).await?;
            }
            Ok(())
        }
        _ => messages(world, kind, count).await,
    }
}

async fn open_and_close(world: &Comm, kind: &str, index: usize) -> Result<()> {
    let other = 1 - world.rank();
    match kind {
        "channels" => {
            let (tx, rx) = world.channel::<u8>("passing")?;
            try_join(tx.send(other, &1), rx.recv()).await.map(drop)
        }
        "groups" => world.duplicate().await?.close().await,
        "actors" => {
            let name = format!("task {index}");
            let (running, actor) =
                (world.spawn_actor(&name, Echo)?, world.actor::<Echo>(other, &name)?);
            actor.ask(&1).await?;
            try_join(actor.stop(), running.stopped()).await.map(drop)
        }
        "halos" => {
            let grid = world.grid([2], [true]).await?;
            let (mut halo, mut field) = (grid.halo::<f32>([6], 1, Corners::No).await?, [0.0; 6]);
            halo.start(&field)?.finish(&mut field).await
        }
        _ => world.window::<u64>(1).await?.open().await?.close().await.map(drop),
    }
}

/// CPU seconds, the most bytes in use, and those still in use afterwards.
async fn measure(kind: &'static str, count: usize) -> Result<[f64; 3]> {
    let ranks = rankwire::builder().buffer(64 << 10).local(2, |world| async move {
        work(&world.duplicate().await?, kind, 10).await?;
        world.barrier().await?;
        let (start, before) = (cpu_seconds(), LIVE.load(Relaxed));
        PEAK.store(before, Relaxed);
        work(&world, kind, count).await?;
        world.barrier().await?;
        let figures = [
            cpu_seconds() - start,
            (PEAK.load(Relaxed) - before) as f64,
            (LIVE.load(Relaxed) - before) as f64,
        ];
        world.barrier().await.map(|()| figures)
    });
    Ok(ranks.await?[0])
}

#[tokio::main]
async fn main() -> Result<()> {
    let chosen: Vec<_> = env::args().skip(1).collect();
    println!(
        "| kind | number | CPU each (µs) | at ten times | peak each (B) | at ten times | kept each (B) |"
    );
    println!("| --- | --- | --- | --- | --- | --- | --- |");
    for (kind, count) in KINDS
        .into_iter()
        .filter(|(kind, _)| chosen.is_empty() || chosen.iter().any(|it| it == kind))
    {
        let [cpu, peak, _] = measure(kind, count).await?.map(|figure| figure / count as f64);
        let [more_cpu, more_peak, kept] =
            measure(kind, 10 * count).await?.map(|figure| figure / (10 * count) as f64);
        println!(
            "| {kind} | {count} | {:.1} | {:.1} | {peak:.0} | {more_peak:.0} | {:.0} |",
            cpu * 1e6,
            more_cpu * 1e6,
            kept.max(0.0)
        );
    }
    Ok(())
}
