//! A task pool made of actors: `rankwire run -n 4 --example workers`.
//!
//! Every rank runs a worker. Rank 0 also hands each worker the next task as soon as it has answered
//! the last, so uneven tasks and slow ranks hold nobody up.

use std::{cell::RefCell, num::NonZeroU32, ops::Range};

use clap::Parser;
use futures_util::future::try_join_all;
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
}

struct Worker {
    tasks_done: usize,
}

impl Actor for Worker {
    type Message = Range<u32>;
    type Reply = usize;

    async fn handle(&mut self, _from: usize, numbers: Range<u32>) -> usize {
        self.tasks_done += 1;
        numbers.filter(|&number| is_prime(number)).count()
    }
}

fn is_prime(number: u32) -> bool {
    number >= 2 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}

#[tokio::main]
async fn main() -> Result<()> {
    let Args { below, task_size } = Args::parse();
    let world = rankwire::init().await?;
    let running = world.spawn_actor("worker", Worker { tasks_done: 0 })?;

    if world.rank() == 0 {
        let starts = (0..below).step_by(task_size.get() as usize);
        let tasks = starts.map(|start| start..start.saturating_add(task_size.get()).min(below));
        println!("primes below {below}: {}", run_pool(&world, tasks).await?);
    }

    let worker = running.stopped().await?;
    if let Some(tasks_done) = world.gather_values(&worker.tasks_done, 0).await? {
        println!("tasks per rank: {tasks_done:?}");
    }
    world.close().await
}

/// Keeps every worker busy until the tasks run out, stops them, and returns the sum of the replies.
async fn run_pool(world: &Comm, tasks: impl Iterator<Item = Range<u32>>) -> Result<usize> {
    // The futures below take turns on one thread, so they need no lock to share the tasks.
    let tasks = RefCell::new(tasks);
    let next_task = || tasks.borrow_mut().next();
    let keep_busy = async |rank| -> Result<usize> {
        let worker = world.actor::<Worker>(rank, "worker")?;
        let mut primes = 0;
        while let Some(task) = next_task() {
            primes += worker.ask(&task).await?;
        }
        worker.stop().await?;
        Ok(primes)
    };
    Ok(try_join_all((0..world.size()).map(&keep_busy)).await?.into_iter().sum())
}
