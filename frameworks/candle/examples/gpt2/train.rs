//! Training on a mesh of data by tensor.

use std::{fs, num::NonZeroUsize, path::PathBuf, time::Instant};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Var};
use candle_nn::{Optimizer, SGD, VarBuilder, VarMap};
use rankwire::{Avg, Comm, Max, block_on};
use rankwire_candle::{DataParallel, Sampler};

use crate::{
    files::{Files, is_split},
    model::Gpt2,
};

const LEARNING_RATE: f64 = 0.1;
const MAX_NORM: f64 = 1.0;

#[derive(clap::Args)]
pub struct Options {
    /// A file of UTF-8 text
    text: PathBuf,
    /// At most so many steps, in one pass over the text
    #[arg(long, default_value_t = 10)]
    steps: usize,
    /// Pieces of the text in a step, over all ranks
    #[arg(long, default_value = "4")]
    batch: NonZeroUsize,
    /// Tokens that are predicted in a piece
    #[arg(long, default_value = "32")]
    length: NonZeroUsize,
    /// Ranks that share each layer. Their groups divide the data
    #[arg(long, default_value = "1")]
    tensor: NonZeroUsize,
    /// Writes the trained weights to this .safetensors file, with each matrix as outputs by inputs
    #[arg(long, conflicts_with = "tensor")]
    save: Option<PathBuf>,
}

fn variables(files: &Files, tensor: &Comm) -> Result<VarMap> {
    let variables = VarMap::new();
    for (name, weight) in files.weights(tensor)? {
        variables.data().lock().unwrap().insert(name, Var::from_tensor(&weight)?);
    }
    Ok(variables)
}

pub fn run(world: &Comm, files: &Files, options: &Options) -> Result<()> {
    let text = fs::read_to_string(&options.text)
        .with_context(|| format!("cannot read {:?}", options.text))?;
    let tokens = files.encode(&text)?;
    let pieces = Vec::from_iter(tokens.chunks_exact(options.length.get() + 1));
    ensure!(
        !pieces.is_empty(),
        "the text has only {} tokens: give a longer one, or less `--length`",
        tokens.len()
    );

    let mesh = block_on(world.mesh([("data", 0), ("tensor", options.tensor.get())]))?;
    let (data, tensor) = (mesh.axis("data")?, mesh.axis("tensor")?);
    let variables = variables(files, tensor)?;
    let mut replicas = DataParallel::new(data, &variables)?;
    let mut optimizer = SGD::new(variables.all_vars(), LEARNING_RATE)?;
    for batch in Sampler::new(data, pieces.len(), options.batch.get()).epoch(0).take(options.steps)
    {
        let model =
            Gpt2::new(tensor, &files.config, replicas.overlapped(DType::F32, &files.device))?;
        let loss = (model.loss(&Vec::from_iter(batch.indices.iter().map(|&it| pieces[it])))?
            * batch.weight)?;
        let mut gradients = replicas.backward(&loss)?;
        let norm = replicas.clip_split(&mut gradients, MAX_NORM, tensor, is_split)?;
        optimizer.step(&gradients)?;
        let loss = block_on(data.allreduce_value(loss.to_scalar::<f32>()?, Avg))?;
        if world.rank() == 0 {
            println!("loss {loss:.5}, gradient norm {norm:.4}");
        }
    }
    match &options.save {
        Some(path) if world.rank() == 0 => Ok(variables.save(path)?),
        _ => Ok(()),
    }
}

#[derive(clap::Args)]
pub struct Timing {
    /// Steps of each kind
    #[arg(long, default_value = "7")]
    steps: NonZeroUsize,
    /// Tokens on each rank
    #[arg(long, default_value = "64")]
    length: NonZeroUsize,
}

/// Prints the seconds of each round: a step with no communication, one with, and one that overlaps it.
pub fn time(world: &Comm, files: &Files, options: &Timing) -> Result<()> {
    let alone = block_on(world.split(world.rank(), 0))?;
    let variables = variables(files, &alone)?;
    let model = Gpt2::new(
        &alone,
        &files.config,
        VarBuilder::from_varmap(&variables, DType::F32, &files.device),
    )?;
    let (mut replicas, mut optimizer) =
        (DataParallel::new(world, &variables)?, SGD::new(variables.all_vars(), 1e-6)?);
    let text = Vec::from_iter(0..=options.length.get() as u32);
    for round in 0..=options.steps.get() {
        let mut seconds = [0.0; 3];
        for (kind, seconds) in seconds.iter_mut().enumerate() {
            block_on(world.barrier())?;
            let start = Instant::now();
            let gradients = match kind {
                0 => model.loss(&[&text])?.backward()?,
                1 => replicas.backward(&model.loss(&[&text])?)?,
                _ => {
                    let model = Gpt2::new(
                        &alone,
                        &files.config,
                        replicas.overlapped(DType::F32, &files.device),
                    )?;
                    replicas.backward(&model.loss(&[&text])?)?
                }
            };
            optimizer.step(&gradients)?;
            drop(gradients);
            files.device.synchronize()?;
            *seconds = start.elapsed().as_secs_f64();
        }
        block_on(world.allreduce(&mut seconds, Max))?;
        if world.rank() == 0 && round > 0 {
            println!("{}", seconds.map(|it| it.to_string()).join(" "));
        }
    }
    Ok(())
}
