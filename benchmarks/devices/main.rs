//! Times an allreduce of device buffers between two ranks. `benchmarks/gpu` runs it.
//!
//! Usage: devices [BYTES...]. Under a launcher each rank is a process, and otherwise both are in this one.

mod nccl;

use std::{env, time::Instant};

use nccl::Nccl;
use rankwire::{
    Error, Result,
    cuda::{self, OnStream, cudarc::driver::CudaSlice},
    prelude::*,
};

const ROUNDS: usize = 5;
const BATCH_SECONDS: f64 = 0.1;

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Enqueued,
    EnqueuedSingly,
    Awaited,
    TwoCopies,
    Nccl,
}

const WAYS: [(Way, &str); 5] = [
    (Way::Enqueued, "on a stream"),
    (Way::EnqueuedSingly, "and `finished` each"),
    (Way::Awaited, "awaited"),
    (Way::TwoCopies, "two copies"),
    (Way::Nccl, "NCCL"),
];

struct Rank {
    world: Comm,
    queued: OnStream,
    nccl: Option<Nccl>,
}

impl Rank {
    /// The slowest rank's seconds for each of so many `calls`.
    async fn time(
        &self,
        way: Way,
        [slice, copy]: &mut [CudaSlice<f32>; 2],
        calls: usize,
    ) -> Result<f64> {
        let stream = slice.stream().clone();
        stream.synchronize().map_err(Error::other)?;
        self.world.barrier().await?;
        let start = Instant::now();
        for _ in 0..calls {
            match (way, &self.nccl) {
                (Way::Enqueued, _) => self.queued.allreduce(slice, Sum)?,
                (Way::EnqueuedSingly, _) => {
                    self.queued.allreduce(slice, Sum)?;
                    self.queued.finished().await?;
                }
                (Way::Awaited, _) => self.world.allreduce(slice, Sum).await?,
                (Way::TwoCopies, _) if self.world.rank() == 0 => {
                    stream
                        .memcpy_dtod(slice, copy)
                        .and_then(|()| stream.memcpy_dtod(copy, slice))
                        .map_err(Error::other)?;
                }
                (Way::Nccl, Some(nccl)) => nccl.allreduce(slice, &stream)?,
                _ => {}
            }
        }
        self.queued.finished().await?;
        stream.synchronize().map_err(Error::other)?;
        self.world.allreduce_value(start.elapsed().as_secs_f64() / calls as f64, Max).await
    }
}

async fn run(world: Comm, sizes: Vec<usize>, is_process: bool) -> Result<()> {
    let context = cuda::context(world.rank() % cuda::device_count()?)?;
    let stream = context.new_stream().map_err(Error::other)?;
    // SAFETY: each slice is used on the one stream.
    unsafe { context.disable_event_tracking() };
    let say = |line: String| (world.rank() == 0).then(|| println!("{line}"));
    let nccl = if is_process {
        Nccl::join(&world)
            .await
            .inspect_err(|why| _ = say(format!("NCCL is left out: {why}\n")))
            .ok()
    } else {
        None
    };
    let rank = Rank { world: world.clone(), queued: world.on_stream(&stream)?, nccl };
    let ways = &WAYS[..WAYS.len() - usize::from(rank.nccl.is_none())];
    say(format!(
        "| bytes |{}",
        String::from_iter(ways.iter().map(|(_, name)| format!(" {name} (µs) |")))
    ));
    say(format!("|{}", " --- |".repeat(ways.len() + 1)));
    for bytes in sizes {
        let (ones, mut times) = (vec![1.0f32; bytes / 4], vec![Vec::new(); ways.len()]);
        let mut slices = [
            stream.clone_htod(&ones).map_err(Error::other)?,
            stream.clone_htod(&ones).map_err(Error::other)?,
        ];
        let mut calls = Vec::new();
        for &(way, name) in ways {
            stream.memcpy_htod(&ones, &mut slices[0]).map_err(Error::other)?;
            rank.time(way, &mut slices, 1).await?;
            let expected = if way == Way::TwoCopies { 1.0 } else { world.size() as f32 };
            if stream
                .clone_dtoh(&slices[0])
                .map_err(Error::other)?
                .iter()
                .any(|&found| found != expected)
            {
                return Err(Error::other(format!("{name}: the result of {bytes} bytes is wrong")));
            }
            calls.push((BATCH_SECONDS / rank.time(way, &mut slices, 3).await?) as usize + 1);
        }
        for index in (0..ROUNDS * ways.len()).map(|turn| turn % ways.len()) {
            times[index].push(rank.time(ways[index].0, &mut slices, calls[index]).await?);
        }
        times.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
        say(format!(
            "| {bytes} |{}",
            String::from_iter(
                times.iter().map(|times| format!(" {:.1} |", times[ROUNDS / 2] * 1e6))
            )
        ));
    }
    world.barrier().await?;
    world.close().await
}

fn main() -> Result<()> {
    let sizes: Vec<usize> = env::args()
        .skip(1)
        .map(|bytes| bytes.parse().map_err(Error::other))
        .collect::<Result<_>>()?;
    rankwire::block_on(async {
        match rankwire::init().await? {
            world if world.size() > 1 => run(world, sizes, true).await,
            _ => rankwire::local(2, |world| run(world, sizes.clone(), false)).await.map(drop),
        }
    })
}
