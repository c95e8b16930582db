//! A task pool made of actors: `rankwire run -n 4 --example workers`.
//!
//! Every rank runs a worker. Rank 0 also hands each worker the next task as soon as it has answered
//! the last, so uneven tasks and slow ranks hold nobody up.
//!
//! Under `rankwire run --keep-going`, kill any rank but 0: its task goes to another worker.
//! `-- --below 100000000 --verbose` gives you the time.

use std::{num::NonZeroU32, ops::Range};

use clap::Parser;
use futures_util::{StreamExt, stream::FuturesUnordered};
use rankwire::{Result, prelude::*};

/// Counts primes with a pool of workers.
#[derive(Parser)]
struct Args {
    /// Counts the primes below this number
    #[arg(long, default_value_t = 5_000_000)]
    below: u32,
    /// Numbers to test per task
    #[arg(long, default_value = "50000")]
    task_size: NonZeroU32,
    /// Prints a line for each task
    #[arg(long)]
    verbose: bool,
}

struct Worker;

impl Actor for Worker {
    type Message = Range<u32>;
    type Reply = usize;

    async fn handle(&mut self, _from: usize, numbers: Range<u32>) -> usize {
        numbers.filter(|&number| is_prime(number)).count()
    }
}

fn is_prime(number: u32) -> bool {
    number >= 2 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}

#[tokio::main]
async fn main() -> Result<()> {
    let Args { below, task_size, verbose } = Args::parse();
    let world = rankwire::init().await?;
    let _running = world.spawn_actor("worker", Worker)?;
    // Nothing is sent here. A receive tells when rank 0 has gone, and whether it left or died.
    let (_held, lifeline) = world.channel::<()>("lifeline")?;

    if world.rank() == 0 {
        let starts = (0..below).step_by(task_size.get() as usize);
        let tasks = starts.map(|start| start..start.saturating_add(task_size.get()).min(below));
        let (primes, tasks_done) = run_pool(&world, tasks, verbose).await?;
        println!("primes below {below}: {primes}");
        println!("tasks per rank: {tasks_done:?}");
    } else if let Err(error) = lifeline.recv_from(0).await
        && error.kind() != ErrorKind::Closed
    {
        return Err(error);
    }
    world.close().await
}

/// Keeps every live worker busy. Returns the sum of the replies, and how many each rank gave.
async fn run_pool(
    world: &Comm,
    mut tasks: impl Iterator<Item = Range<u32>>,
    verbose: bool,
) -> Result<(usize, Vec<usize>)> {
    let workers = (0..world.size()).map(|rank| world.actor::<Worker>(rank, "worker"));
    let mut idle = workers.collect::<Result<Vec<_>>>()?;
    let (mut busy, mut orphaned) = (FuturesUnordered::new(), Vec::new());
    let (mut primes, mut tasks_done) = (0, vec![0; world.size()]);
    loop {
        while !idle.is_empty()
            && let Some(task) = orphaned.pop().or_else(|| tasks.next())
            && let Some(worker) = idle.pop()
        {
            busy.push(async move {
                let reply = worker.ask(&task).await;
                (worker, task, reply)
            });
        }
        let Some((worker, task, reply)) = busy.next().await else {
            return Ok((primes, tasks_done));
        };
        match reply {
            Ok(found) => {
                if verbose {
                    println!("rank {} found {found} primes in {task:?}", worker.rank());
                }
                primes += found;
                tasks_done[worker.rank()] += 1;
                idle.push(worker);
            }
            Err(error) if error.kind() == ErrorKind::PeerLost => {
                eprintln!("rank {} is lost, so another runs {task:?}", worker.rank());
                orphaned.push(task);
            }
            Err(error) => return Err(error),
        }
    }
}
