//! Data-parallel training of a candle model. In this folder: `rankwire run -n 4 --bin rankwire-candle`.
//!
//! `parallel.rs` and `flat.rs` know nothing of this model, and can be copied to your own.

#[path = "../../train/digits.rs"]
mod digits;
mod flat;
mod model;
mod parallel;
#[cfg(test)]
mod tests;
mod training;

use anyhow::Result;
use candle_core::Device;
use clap::Parser;

use crate::{model::Model, training::Options};

#[cfg(not(feature = "cuda"))]
fn device() -> Result<Device> {
    Ok(Device::Cpu)
}

#[cfg(feature = "cuda")]
fn device() -> Result<Device> {
    Ok(Device::new_cuda(rankwire::local_rank() % rankwire::cuda::device_count()?)?)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    let world = rankwire::init().await?;
    let digits = digits::load();

    // Each rank draws other weights. Training starts by taking rank 0's.
    let model = Model::new(world.rank() as u64, &device()?)?;
    training::train(&world, &model, &digits.training, &options).await?;
    if world.rank() == 0 {
        println!("test accuracy: {:.3}", model.accuracy(&digits.test)?);
    }
    Ok(world.close().await?)
}
