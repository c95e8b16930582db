//! Times what `rankwire bench` does not, between two ranks. `features.py` and `compare.py` run it.
//!
//! usage: features KIND BYTES, where KIND is one of
//! - `slice`, `serde`, `ask`, which take a round trip
//! - `halo`, `buckets`, `threads`, `stencil`, `train`, `launch`, `alltoallv`, `ghosts`, which have twins in `peers/mpi_bench.c`
//! - `alltoall`, `allreduce`, `compute`, `sleep`, `compute-beside`, `sleep-beside`
//! - `sum-TYPE`, `prod-TYPE`, and either with `wrapping-` before it, for `i8`, `i32`, `u64` or `i64`

mod timing;
mod twins;

use std::{env, hint::black_box, thread, time::Duration};

use rankwire::{Result, prelude::*};
use serde::{Deserialize, Serialize};

use crate::timing::seconds;

/// Work is sized to last about twice as long as an allreduce of its length.
const WORK_NANOS_PER_BYTE: f64 = 0.4;

#[derive(Serialize, Deserialize)]
struct Update {
    step: u64,
    values: Vec<f32>,
}

struct Echo;

impl Actor for Echo {
    type Message = Update;
    type Reply = Update;

    async fn handle(&mut self, _from: usize, update: Update) -> Update {
        update
    }
}

async fn round_trip(world: &Comm, kind: &str, values: Vec<f32>) -> Result<f64> {
    let mut update = Update { step: 0, values };
    let (starts, peer) = (world.rank() == 0, 1 - world.rank());
    let (slices, serde) = (world.channel::<[f32]>("slice")?, world.channel::<Update>("serde")?);
    let (_running, echo) = (world.spawn_actor("echo", Echo)?, world.actor::<Echo>(peer, "echo")?);
    seconds(world, async || {
        for sends in [starts, !starts] {
            match (kind, sends) {
                ("slice", true) => slices.0.send(peer, &update.values).await?,
                ("slice", false) => _ = slices.1.recv_into(peer, &mut update.values).await?,
                ("serde", true) => serde.0.send(peer, &update).await?,
                ("serde", false) => update = serde.1.recv_from(peer).await?,
                (_, true) if starts => update = echo.ask(&update).await?,
                _ => {}
            }
        }
        Ok(())
    })
    .await
}

async fn integers(world: &Comm, kind: &str, bytes: usize) -> Result<f64> {
    let (operator, element) = kind.rsplit_once('-').expect("a type");
    macro_rules! of_types {
        ($($type:ty),*) => {$(
            if element == stringify!($type) {
                // Rank 1 has the identity, so nothing overflows.
                let identity = <$type>::from(operator.ends_with("prod"));
                let own = vec![if world.rank() == 0 { 100 } else { identity }; bytes / size_of::<$type>()];
                let mut result = own.clone();
                return seconds(world, async || match operator {
                    "sum" => world.allreduce_into(&own, &mut result, Sum).await,
                    "prod" => world.allreduce_into(&own, &mut result, Prod).await,
                    "wrapping-sum" => world.allreduce_into(&own, &mut result, WrappingSum).await,
                    _ => world.allreduce_into(&own, &mut result, WrappingProd).await,
                })
                .await;
            }
        )*};
    }
    of_types!(i8, i32, u64, i64);
    panic!("`{element}` is not one of the types in the usage")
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
        "halo" | "stencil" => {
            twins::stencil(&world, size_of_val(&values[..]), kind == "stencil").await?
        }
        "alltoall" | "alltoallv" => twins::alltoall(&world, &values, kind == "alltoallv").await?,
        "ghosts" => twins::ghosts(&world, size_of_val(&values[..]) / 8).await?,
        "buckets" => twins::buckets(&world, values.len()).await?,
        "threads" => twins::threads(&world, &values).await?,
        "train" => twins::train(&world, values.len()).await?,
        "launch" => twins::launch(&world).await?,
        _ if kind.contains("sum-") || kind.contains("prod-") => {
            integers(&world, &kind, size_of_val(&values[..])).await?
        }
        _ => overlap(&world, &kind, values).await?,
    };
    if world.rank() == 0 {
        println!("{}", seconds * 1e6);
    }
    world.close().await
}
