//! Data-parallel training of a small neural network: `rankwire run -n 4 --example train`.
//!
//! Every rank holds all the weights and computes the gradient of its own shard of each batch. An
//! allreduce adds the gradients up, so all ranks take the step that one rank would take alone.

mod digits;
mod network;
#[path = "../support/progress.rs"]
mod progress;

use std::{
    fs,
    path::{Path, PathBuf},
};

use clap::{Parser, value_parser};
use digits::Digit;
use rankwire::{Error, Result, prelude::*};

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
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let world = rankwire::init().await?;
    let digits = digits::load();

    let mut weights = match world.rank() {
        0 => network::random_weights(SEED),
        _ => vec![0.0; network::WEIGHTS],
    };
    world.broadcast(&mut weights, 0).await?;

    let loss = train(&world, &mut weights, &digits.training, args.epochs).await?;
    check_identical(&world, &weights).await?;
    let accuracy = accuracy(&world, &weights, &digits.test).await?;

    if world.rank() == 0 {
        if let Some(path) = &args.save {
            save(&weights, path)?;
        }
        println!("ranks with identical weights: {}", world.size());
        println!("training loss: {loss:.4}");
        println!("test accuracy: {accuracy:.3}");
    }
    world.close().await
}

/// Returns the mean loss of the last epoch.
async fn train(world: &Comm, weights: &mut [f32], digits: &[Digit], epochs: u32) -> Result<f32> {
    let bar = progress::bar(world, epochs.into());
    // The same seed everywhere: the batches do not depend on the rank or on the number of ranks.
    let mut random = fastrand::Rng::with_seed(SEED);
    let mut order: Vec<&Digit> = digits.iter().collect();
    let mut loss = 0.0;
    for _ in 0..epochs {
        random.shuffle(&mut order);
        loss = 0.0;
        for batch in order.chunks(BATCH) {
            loss += step(world, weights, batch).await? / digits.len() as f32;
        }
        bar.set_message(format!("epochs, loss {loss:.4}"));
        bar.inc(1);
    }
    Ok(loss)
}

/// One step of gradient descent. Returns the batch's total loss. An error leaves `weights` as it was.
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
