//! Data-parallel training of a small neural network: `rankwire run -n 4 --example train`.
//!
//! Every rank holds all the weights and computes the gradient of its own shard of each batch. An
//! allreduce adds the gradients up, so all ranks take the step that one rank would take alone.
//!
//! Under `rankwire run --keep-going`, kill any ranks: the rest share the data out again and repeat
//! the epoch. With `--respawn 3`, replacements join and get the weights. `-- --epochs 2000 --verbose`
//! gives you the time.

mod digits;
mod network;
#[path = "../support/progress.rs"]
mod progress;
mod recovery;

use std::{
    fs,
    path::{Path, PathBuf},
};

use clap::{Parser, value_parser};
use digits::Digit;
use rankwire::{Error, Result, prelude::*};
use recovery::{let_newcomers_in, until_done};
use serde::{Deserialize, Serialize};

/// Digits per step, over all ranks together.
const BATCH: usize = 64;
const LEARNING_RATE: f32 = 0.5;
const SEED: u64 = 1;

/// Trains a neural network to read handwritten digits.
#[derive(Parser)]
struct Args {
    /// Passes over the training data
    #[arg(long, default_value_t = 40, value_parser = value_parser!(u32).range(1..))]
    epochs: u32,
    /// Writes the final weights to this file, one per line
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Prints a line for each epoch in place of the progress bar
    #[arg(long)]
    verbose: bool,
}

/// All that a replacement needs to carry on from the end of an epoch.
#[derive(Clone, Serialize, Deserialize)]
struct State {
    epochs: u32,
    weights: Vec<f32>,
    /// The mean loss of the last epoch.
    loss: f32,
    /// The digits' places in the last epoch, and the seed that shuffles them for the next.
    order: Vec<usize>,
    seed: u64,
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let mut world = rankwire::init().await?;
    let digits = digits::load();

    let State { weights, loss, .. } = train(&mut world, &digits.training, &args).await?;

    until_done(&mut world, async |world| {
        check_identical(world, &weights).await?;
        let accuracy = accuracy(world, &weights, &digits.test).await?;
        if world.rank() == 0 {
            if let Some(path) = &args.save {
                save(&weights, path)?;
            }
            println!("ranks with identical weights: {}", world.size());
            println!("training loss: {loss:.4}");
            println!("test accuracy: {accuracy:.3}");
        }
        // If rank 0 dies before it has reported, this fails, and the next rank 0 reports.
        world.barrier().await
    })
    .await?;
    world.close().await
}

async fn train(world: &mut Comm, digits: &[Digit], args: &Args) -> Result<State> {
    let bar = (!args.verbose).then(|| progress::bar(world, args.epochs.into()));
    // The same seeds everywhere: weights and batches do not depend on the rank or the number of ranks.
    let mut state = (!world.is_newcomer()).then(|| State {
        epochs: 0,
        weights: network::random_weights(SEED),
        loss: 0.0,
        order: (0..digits.len()).collect(),
        seed: SEED,
    });
    loop {
        let next = until_done(world, async |world| {
            epoch(world, shared(world, &state).await?, digits).await
        })
        .await?;
        if let Some(bar) = &bar {
            bar.set_message(format!("epochs, loss {:.4}", next.loss));
            bar.set_position(next.epochs.into());
        } else if world.rank() == 0 {
            println!("epoch {}: loss {:.4} on {} ranks", next.epochs, next.loss, world.size());
        }
        if next.epochs == args.epochs {
            return Ok(next);
        }
        state = Some(next);
        let_newcomers_in(world).await?;
    }
}

/// This rank's state, or rank 0's if any has none. Newcomers come last, so rank 0 has it if anyone does.
async fn shared(world: &Comm, state: &Option<State>) -> Result<State> {
    match (world.allreduce_value(u8::from(state.is_none()), Max).await?, state) {
        (0, Some(state)) => Ok(state.clone()),
        _ => world.broadcast_value(state.clone(), 0).await,
    }
}

/// It works on a copy of the state, so that it can be repeated.
async fn epoch(world: &Comm, mut state: State, digits: &[Digit]) -> Result<State> {
    let mut random = fastrand::Rng::with_seed(state.seed);
    random.shuffle(&mut state.order);
    (state.epochs, state.loss, state.seed) = (state.epochs + 1, 0.0, random.get_seed());
    for batch in state.order.chunks(BATCH) {
        let batch: Vec<_> = batch.iter().map(|&index| &digits[index]).collect();
        state.loss += step(world, &mut state.weights, &batch).await? / digits.len() as f32;
    }
    Ok(state)
}

/// One step of gradient descent. Returns the batch's total loss.
async fn step(world: &Comm, weights: &mut [f32], batch: &[&Digit]) -> Result<f32> {
    // The loss rides behind the gradient, which saves a second collective.
    let mut sums = vec![0.0; weights.len() + 1];
    let (gradient, loss) = sums.split_at_mut(weights.len());
    for digit in shard(world, batch) {
        loss[0] += network::backpropagate(weights, digit, gradient);
    }

    // `Sum` and not `Avg`, because the shards may differ in size.
    world.allreduce(&mut sums, Sum).await?;

    for (weight, slope) in weights.iter_mut().zip(&sums) {
        *weight -= LEARNING_RATE * slope / batch.len() as f32;
    }
    Ok(sums[weights.len()])
}

/// This rank's share of `items`. Each item goes to exactly one rank.
fn shard<'a, T>(world: &Comm, items: &'a [T]) -> impl Iterator<Item = &'a T> {
    items.iter().skip(world.rank()).step_by(world.size())
}

async fn accuracy(world: &Comm, weights: &[f32], digits: &[Digit]) -> Result<f64> {
    let is_right = |digit: &&Digit| network::classify(weights, digit) == digit.label;
    let right = shard(world, digits).filter(is_right).count();
    Ok(world.allreduce_value(right, Sum).await? as f64 / digits.len() as f64)
}

/// An allreduce gives every rank the same bits, so the weights never drift apart.
async fn check_identical(world: &Comm, weights: &[f32]) -> Result<()> {
    let own: Vec<u32> = weights.iter().map(|weight| weight.to_bits()).collect();
    let mut first = own.clone();
    world.broadcast(&mut first, 0).await?;
    match world.allreduce_value(usize::from(own != first), Sum).await? {
        0 => Ok(()),
        ranks => Err(Error::other(format!("the weights of {ranks} ranks differ from rank 0's"))),
    }
}

fn save(weights: &[f32], path: &Path) -> Result<()> {
    let lines: String = weights.iter().map(|weight| format!("{weight}\n")).collect();
    fs::write(path, lines)
        .map_err(|error| Error::other(format!("cannot write {}: {error}", path.display())))
}
