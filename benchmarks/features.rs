//! Times what `rankwire bench` does not, between two ranks. `features.py` runs it.
//!
//! usage: features slice|serde|ask|allreduce|compute|sleep|compute-beside|sleep-beside BYTES

use std::{
    env,
    hint::black_box,
    thread,
    time::{Duration, Instant},
};

use rankwire::{Result, prelude::*};

const BATCHES: usize = 9;
const BATCH_SECONDS: f64 = 0.02;
/// Work is sized to last about twice as long as an allreduce of its length.
const WORK_NANOS_PER_BYTE: f64 = 0.4;

struct Echo;

impl Actor for Echo {
    type Message = Vec<f32>;
    type Reply = Vec<f32>;

    async fn handle(&mut self, _from: usize, values: Vec<f32>) -> Vec<f32> {
        values
    }
}

/// The median over batches, each as long as its slowest rank.
async fn seconds(world: &Comm, mut call: impl AsyncFnMut() -> Result<()>) -> Result<f64> {
    let (mut calls, mut batches) = (3, Vec::new());
    for _ in 0..BATCHES + 2 {
        world.barrier().await?;
        let start = Instant::now();
        for _ in 0..calls {
            call().await?;
        }
        let each = world.allreduce_value(start.elapsed().as_secs_f64() / calls as f64, Max).await?;
        calls = (BATCH_SECONDS / each) as usize + 1;
        batches.push(each);
    }
    batches[2..].sort_by(f64::total_cmp);
    Ok(batches[2 + BATCHES / 2])
}

async fn round_trip(world: &Comm, kind: &str, mut values: Vec<f32>) -> Result<f64> {
    let (starts, peer) = (world.rank() == 0, 1 - world.rank());
    let (slices, serde) = (world.channel::<[f32]>("slice")?, world.channel::<Vec<f32>>("serde")?);
    let (_running, echo) = (world.spawn_actor("echo", Echo)?, world.actor::<Echo>(peer, "echo")?);
    seconds(world, async || {
        for sends in [starts, !starts] {
            match (kind, sends) {
                ("slice", true) => slices.0.send(peer, &values).await?,
                ("slice", false) => _ = slices.1.recv_into(peer, &mut values).await?,
                ("serde", true) => serde.0.send(peer, &values).await?,
                ("serde", false) => values = serde.1.recv_from(peer).await?,
                (_, true) if starts => values = echo.ask(&values).await?,
                _ => {}
            }
        }
        Ok(())
    })
    .await
}

/// A fixed amount of arithmetic, so that it takes longer when it has to share its core.
fn compute(nanos: f64) {
    // A multiplication and a rotation take a few cycles.
    let turns = (nanos / 1.5) as u64;
    black_box((0..turns).fold(black_box(1u64), |x, _| x.wrapping_mul(0x9e37_79b9).rotate_left(7)));
}

async fn overlap(world: &Comm, kind: &str, mut values: Vec<f32>) -> Result<f64> {
    let nanos = size_of_val(&values[..]) as f64 * WORK_NANOS_PER_BYTE;
    let work = || match kind.split('-').next() {
        Some("compute") => compute(nanos),
        Some("sleep") => thread::sleep(Duration::from_nanos(nanos as u64)),
        _ => panic!("`{kind}` is not one of the kinds in the usage"),
    };
    seconds(world, async || {
        if kind == "allreduce" {
            world.allreduce(&mut values, Sum).await?;
        } else if kind.ends_with("-beside") {
            let pending = world.start_allreduce(std::mem::take(&mut values), Sum);
            work();
            values = pending.await?;
        } else {
            work();
        }
        Ok(())
    })
    .await
}

#[tokio::main]
async fn main() -> Result<()> {
    let [kind, bytes] = [1, 2].map(|index| env::args().nth(index).expect("a kind and a size"));
    let values = vec![0.0; bytes.parse::<usize>().expect("a size in bytes") / size_of::<f32>()];
    let world = rankwire::init().await?;
    let seconds = match &*kind {
        "slice" | "serde" | "ask" => round_trip(&world, &kind, values).await?,
        _ => overlap(&world, &kind, values).await?,
    };
    if world.rank() == 0 {
        println!("{}", seconds * 1e6);
    }
    world.close().await
}
