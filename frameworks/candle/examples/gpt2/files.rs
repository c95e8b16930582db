//! A pretrained model's files, and each rank's part of its weights.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::{DType, Device, Tensor};
use rankwire::{Comm, block_on};
use rankwire_candle::tensor_parallel::shard;
use tokenizers::Tokenizer;

use crate::model::Config;

pub struct Files {
    pub config: Config,
    pub device: Device,
    tokenizer: Tokenizer,
    weights: PathBuf,
}

/// The paths of the configuration, the tokenizer and the weights.
fn fetch(model: &str) -> Result<Vec<PathBuf>> {
    let names = ["config.json", "tokenizer.json", "model.safetensors"].into_iter();
    if Path::new(model).is_dir() {
        return Ok(names.map(|name| Path::new(model).join(name)).collect());
    }
    let repository =
        hf_hub::api::sync::ApiBuilder::from_env().with_progress(false).build()?.model(model.into());
    let paths = names.map(|name| repository.get(name)).collect::<Result<_, _>>();
    paths.with_context(|| {
        format!("{model:?} is no folder, and cannot be fetched from the Hugging Face hub")
    })
}

impl Files {
    pub fn load(world: &Comm, model: &str, device: Device) -> Result<Self> {
        // One rank downloads while the others wait, since hosts often share the cache.
        let mut paths = Vec::new();
        for goes_first in [world.rank() == 0, rankwire::local_rank() == 0, true] {
            if goes_first && paths.is_empty() {
                paths = fetch(model)?;
            }
            block_on(world.barrier())?;
        }
        let reading = |index: usize| format!("cannot read {:?}", paths[index]);
        let config = serde_json::from_slice(&fs::read(&paths[0]).context(reading(0))?)
            .context(reading(0))?;
        let tokenizer =
            Tokenizer::from_file(&paths[1]).map_err(|error| anyhow!(error)).context(reading(1))?;
        Ok(Self { config, device, tokenizer, weights: paths.remove(2) })
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode(text, false).map_err(|error| anyhow!(error))?.get_ids().to_vec())
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, false).map_err(|error| anyhow!(error))
    }

    /// This rank's part of the weights, with each matrix as outputs by inputs.
    pub fn weights(&self, tensor: &Comm) -> Result<HashMap<String, Tensor>> {
        let Config { n_head, n_embd, .. } = self.config;
        ensure!(
            tensor.size() <= n_head,
            "{n_head} heads cannot be divided among {} ranks: start fewer",
            tensor.size()
        );
        let all = candle_core::safetensors::load(&self.weights, &Device::Cpu);
        let mut own = HashMap::new();
        for (name, whole) in all.with_context(|| format!("cannot read {:?}", self.weights))? {
            let name = name.trim_start_matches("transformer.");
            let (layer, kind) = name.rsplit_once('.').context("a weight has no layer")?;
            let is = |suffix| layer.ends_with(suffix);
            let part = match kind {
                _ if is(".attn") || is("lm_head") => continue, // masks, and a copy of `wte`
                _ if is("wte") => shard(tensor, &whole, 0)?,
                "bias" if is("c_attn") => {
                    shard(tensor, &whole.reshape((3, n_head, ()))?, 1)?.flatten_all()?
                }
                _ if is("c_attn") => {
                    shard(tensor, &whole.t()?.reshape((3, n_head, (), n_embd))?, 1)?
                        .flatten_to(2)?
                }
                "bias" if is("c_fc") => shard(tensor, &whole, 0)?,
                _ if is("c_fc") => shard(tensor, &whole.t()?, 0)?,
                "weight" if is("attn.c_proj") => {
                    shard(tensor, &whole.t()?.reshape((n_embd, n_head, ()))?, 1)?.flatten_from(1)?
                }
                "weight" if is("mlp.c_proj") => shard(tensor, &whole.t()?, 1)?,
                _ => whole,
            };
            own.insert(name.to_owned(), part.to_dtype(DType::F32)?.to_device(&self.device)?);
        }
        Ok(own)
    }
}

/// Whether [`Files::weights`] divides that parameter.
pub fn is_split(name: &str) -> bool {
    ["wte", "c_attn", "c_fc", "c_proj.weight"].iter().any(|part| name.contains(part))
}
