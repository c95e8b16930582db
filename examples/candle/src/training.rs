//! The training loop.

use anyhow::{Result, ensure};
use candle_nn::{Optimizer, SGD};
use clap::{Parser, ValueEnum};
use rankwire::prelude::*;

use crate::{digits::Digit, model::Model, parallel::Replicated};

/// Digits per step, over all ranks together.
pub const BATCH: usize = 64;
pub const LEARNING_RATE: f64 = 0.3;

#[derive(Clone, Copy, ValueEnum)]
pub enum Precision {
    F32,
    Bf16,
}

/// Trains a neural network to read handwritten digits.
#[derive(Clone, Copy, Parser)]
pub struct Options {
    /// Passes over the training data
    #[arg(long, default_value_t = 15)]
    pub epochs: u32,
    /// The type in which gradients travel. The weights stay f32
    #[arg(long, value_enum, default_value_t = Precision::F32)]
    pub gradients: Precision,
    /// The number of gradient elements at which a bucket is sent
    #[arg(long, default_value_t = 1024)]
    pub bucket: usize,
}

pub async fn train(world: &Comm, model: &Model, digits: &[Digit], options: &Options) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    ensure!(size <= BATCH, "a batch of {BATCH} cannot be shared among {size} ranks: start fewer");
    let shard = rank * BATCH / size..(rank + 1) * BATCH / size;
    let replicated = Replicated::new(world, &model.variables).await?;

    let mut optimizer = SGD::new(model.variables.all_vars(), LEARNING_RATE)?;
    for _ in 0..options.epochs {
        for batch in digits.as_chunks::<BATCH>().0 {
            // Weighted so that the sum is the batch's mean, also where shards differ in length.
            let loss = (model.loss(&batch[shard.clone()])? * (shard.len() as f64 / BATCH as f64))?;
            let mut gradients = loss.backward()?;
            match options.gradients {
                Precision::F32 => {
                    replicated.sum::<f32>(world, &mut gradients, options.bucket).await?
                }
                Precision::Bf16 => {
                    replicated.sum::<bf16>(world, &mut gradients, options.bucket).await?
                }
            }
            optimizer.step(&gradients)?;
        }
    }
    Ok(())
}
