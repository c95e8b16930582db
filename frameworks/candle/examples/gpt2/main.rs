//! GPT-2 on several ranks. In `frameworks`: `rankwire run -n 2 --example gpt2 -- generate "Once upon a time"`.

mod files;
mod generate;
mod model;
mod train;

use anyhow::Result;
use candle_core::Device;
use clap::{Parser, Subcommand};

/// Runs or trains GPT-2, with its layers or its data divided among the ranks.
#[derive(Parser)]
struct Options {
    /// A model on the Hugging Face hub, or a folder with its config.json, tokenizer.json and model.safetensors
    #[arg(long, global = true, default_value = "distilbert/distilgpt2")]
    model: String,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Continues a text, with each layer divided among all ranks
    Generate(generate::Options),
    /// Trains on a text
    Train(train::Options),
    /// Times a step of training with and without its communication
    Time(train::Timing),
}

#[cfg(not(feature = "cuda"))]
fn device() -> Result<Device> {
    Ok(Device::Cpu)
}

#[cfg(feature = "cuda")]
fn device() -> Result<Device> {
    Ok(Device::new_cuda(rankwire::local_rank() % rankwire::cuda::device_count()?)?)
}

fn main() -> Result<()> {
    let options = Options::parse();
    let world = rankwire::block_on(rankwire::init())?;
    let files = files::Files::load(&world, &options.model, device()?)?;
    match options.command {
        Command::Generate(options) => generate::run(&world, &files, &options)?,
        Command::Train(options) => train::run(&world, &files, &options)?,
        Command::Time(options) => train::time(&world, &files, &options)?,
    }
    Ok(rankwire::block_on(world.close())?)
}
