//! Tensor-parallel generation.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use candle_core::{DType, Tensor};
use candle_nn::VarBuilder;
use rankwire::Comm;

use crate::{files::Files, model::Gpt2};

#[derive(clap::Args)]
pub struct Options {
    /// The text to continue
    prompt: String,
    /// How many tokens to add, each the likeliest
    #[arg(long, default_value_t = 20)]
    tokens: usize,
    /// Writes the logits after each token to this .npy file
    #[arg(long)]
    logits: Option<PathBuf>,
}

pub fn run(world: &Comm, files: &Files, options: &Options) -> Result<()> {
    let weights = VarBuilder::from_tensors(files.weights(world)?, DType::F32, &files.device);
    let model = Gpt2::new(world, &files.config, weights)?;
    let (mut tokens, mut past, mut all, mut seen) =
        (files.encode(&options.prompt)?, Vec::new(), Vec::new(), 0);
    ensure!(!tokens.is_empty(), "the prompt is empty: give a text to continue");
    for _ in 0..options.tokens {
        // Every rank has the same logits, and so picks the same token.
        let logits = model.forward(&[&tokens[seen..]], &mut past)?.squeeze(0)?;
        let next = logits.get(tokens.len() - seen - 1)?.argmax(0)?.to_scalar()?;
        seen = tokens.len();
        tokens.push(next);
        all.extend(options.logits.is_some().then_some(logits));
    }
    if world.rank() == 0 {
        println!("{}", files.decode(&tokens)?);
        if let Some(path) = &options.logits {
            Tensor::cat(&all, 0)?.write_npy(path)?;
        }
    }
    Ok(())
}
