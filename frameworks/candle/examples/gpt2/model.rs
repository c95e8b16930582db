//! GPT-2 without dropout. The ranks of `tensor` divide its heads, its hidden features and its vocabulary.

use std::ops::Range;

use candle_core::{D, Module, Result, Tensor, bail};
use candle_nn::{Linear, VarBuilder, linear, ops};
use rankwire::Comm;
use rankwire_candle::tensor_parallel::{
    ColumnParallelLinear, RowParallelLinear, gather, part, sum,
};

#[derive(Clone, Copy, serde::Deserialize)]
pub struct Config {
    pub n_embd: usize,
    pub n_head: usize,
    pub n_layer: usize,
    pub n_positions: usize,
    pub vocab_size: usize,
    layer_norm_epsilon: f32,
}

/// candle's own `LayerNorm` takes a path that has no gradient.
struct Norm(Tensor, Tensor, f32);

impl Norm {
    fn new(config: &Config, weights: VarBuilder) -> Result<Self> {
        let len = config.n_embd;
        Ok(Self(weights.get(len, "weight")?, weights.get(len, "bias")?, config.layer_norm_epsilon))
    }
}

impl Module for Norm {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        ops::layer_norm_slow(input, &self.0, &self.1, self.2)
    }
}

/// A block's keys and values for the tokens so far.
pub type Past = Option<(Tensor, Tensor)>;

struct Block {
    norms: [Norm; 2],
    attention: (ColumnParallelLinear, RowParallelLinear),
    perceptron: (ColumnParallelLinear, RowParallelLinear),
    head_len: usize,
}

impl Block {
    fn new(tensor: &Comm, config: &Config, weights: VarBuilder) -> Result<Self> {
        let (width, head_len) = (config.n_embd, config.n_embd / config.n_head);
        let (attended, hidden) =
            (part(tensor, config.n_head).len() * head_len, part(tensor, 4 * width).len());
        let column = |outputs, name| {
            linear(width, outputs, weights.pp(name)).map(|it| ColumnParallelLinear::new(tensor, it))
        };
        let row = |inputs, name| {
            linear(inputs, width, weights.pp(name)).map(|it| RowParallelLinear::new(tensor, it))
        };
        Ok(Self {
            norms: [Norm::new(config, weights.pp("ln_1"))?, Norm::new(config, weights.pp("ln_2"))?],
            attention: (column(3 * attended, "attn.c_attn")?, row(attended, "attn.c_proj")?),
            perceptron: (column(hidden, "mlp.c_fc")?, row(hidden, "mlp.c_proj")?),
            head_len,
        })
    }

    fn forward(&self, input: &Tensor, mask: &Tensor, past: &mut Past) -> Result<Tensor> {
        let (batch, len, _) = input.dims3()?;
        let all = input.apply(&self.norms[0])?.apply(&self.attention.0)?.reshape((
            batch,
            len,
            3,
            (),
            self.head_len,
        ))?;
        let by_head = |index| all.narrow(2, index, 1)?.squeeze(2)?.transpose(1, 2)?.contiguous();
        let (queries, mut keys, mut values) = (by_head(0)?, by_head(1)?, by_head(2)?);
        if let Some(past) = past {
            (keys, values) =
                (Tensor::cat(&[&past.0, &keys], 2)?, Tensor::cat(&[&past.1, &values], 2)?);
        }
        let scores =
            (queries.matmul(&keys.t()?)? / (self.head_len as f64).sqrt())?.broadcast_add(mask)?;
        let attended = ops::softmax(&scores, D::Minus1)?
            .matmul(&values)?
            .transpose(1, 2)?
            .reshape((batch, len, ()))?;
        *past = Some((keys, values));
        let middle = (input + attended.apply(&self.attention.1)?)?;
        &middle
            + middle
                .apply(&self.norms[1])?
                .apply(&self.perceptron.0)?
                .gelu()?
                .apply(&self.perceptron.1)?
    }
}

pub struct Gpt2 {
    tensor: Comm,
    /// The tokens whose embeddings this rank has.
    vocabulary: Range<usize>,
    tokens: Tensor,
    positions: Tensor,
    blocks: Vec<Block>,
    norm: Norm,
    head: ColumnParallelLinear,
}

impl Gpt2 {
    pub fn new(tensor: &Comm, config: &Config, weights: VarBuilder) -> Result<Self> {
        let vocabulary = part(tensor, config.vocab_size);
        let tokens = weights.get((vocabulary.len(), config.n_embd), "wte.weight")?;
        let blocks =
            (0..config.n_layer).map(|index| Block::new(tensor, config, weights.pp("h").pp(index)));
        Ok(Self {
            positions: weights.get((config.n_positions, config.n_embd), "wpe.weight")?,
            blocks: blocks.collect::<Result<_>>()?,
            norm: Norm::new(config, weights.pp("ln_f"))?,
            head: ColumnParallelLinear::new(tensor, Linear::new(tokens.clone(), None)),
            tensor: tensor.clone(),
            vocabulary,
            tokens,
        })
    }

    /// Each token's owner gives its embedding, and the other ranks zeros.
    fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        let (own, device) = (&self.vocabulary, self.tokens.device());
        let rows = tokens
            .iter()
            .map(|&it| ((it as usize).clamp(own.start, own.end - 1) - own.start) as u32);
        let owns = Tensor::from_iter(
            tokens.iter().map(|&it| f32::from(own.contains(&(it as usize)))),
            device,
        )?;
        let embedded = self.tokens.index_select(&Tensor::from_iter(rows, device)?, 0)?;
        sum(&self.tensor, &embedded.broadcast_mul(&owns.unsqueeze(1)?)?)
    }

    /// The logits after each token of texts of one length. `past` is empty at first, and keeps what they continue.
    pub fn forward(&self, texts: &[&[u32]], past: &mut Vec<Past>) -> Result<Tensor> {
        past.resize(self.blocks.len(), None);
        let (start, len) = (past[0].as_ref().map_or(0, |it| it.0.dims()[2]), texts[0].len());
        let (end, most) = (start + len, self.positions.dim(0)?);
        if end > most {
            bail!("this model takes {most} tokens, and not {end}: use a shorter text")
        }
        let hides = (start..end).flat_map(|query| {
            (0..end).map(move |key| if key > query { f32::NEG_INFINITY } else { 0.0 })
        });
        let mask = Tensor::from_iter(hides, self.tokens.device())?.reshape((len, end))?;
        let embedded = self.embed(&texts.concat())?.reshape((texts.len(), len, ()))?;
        let mut hidden = embedded.broadcast_add(&self.positions.narrow(0, start, len)?)?;
        for (block, past) in self.blocks.iter().zip(past) {
            hidden = block.forward(&hidden, &mask, past)?;
        }
        gather(&self.tensor, &hidden.apply(&self.norm)?.apply(&self.head)?)
    }

    /// The mean cross entropy of each token but the first.
    pub fn loss(&self, texts: &[&[u32]]) -> Result<Tensor> {
        let inputs = Vec::from_iter(texts.iter().map(|text| &text[..text.len() - 1]));
        let targets = Tensor::from_iter(
            texts.iter().flat_map(|text| &text[1..]).copied(),
            self.tokens.device(),
        )?;
        candle_nn::loss::cross_entropy(
            &self.forward(&inputs, &mut Vec::new())?.flatten_to(1)?,
            &targets,
        )
    }
}
