//! A small regression, with a layer that few items use and one that none does.

use std::collections::BTreeMap;

use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_nn::{Linear, ParamsAdamW, VarBuilder, VarMap, linear};

/// With decay, a gradient of zeros has another effect than none. A large `eps` keeps rounding errors small.
pub const ADAM: ParamsAdamW =
    ParamsAdamW { lr: 0.02, beta1: 0.9, beta2: 0.99, eps: 1e-3, weight_decay: 0.1 };

pub struct Model {
    hidden: Linear,
    output: Linear,
    rare: Linear,
}

impl Model {
    pub fn new(weights: VarBuilder) -> Result<Self> {
        linear(3, 3, weights.pp("unused"))?;
        let [hidden, output, rare] = [(2, 8, "hidden"), (8, 1, "output"), (2, 1, "rare")]
            .map(|(inputs, outputs, name)| linear(inputs, outputs, weights.pp(name)));
        Ok(Self { hidden: hidden?, output: output?, rare: rare? })
    }

    pub fn seeded(seed: usize) -> Result<(Self, VarMap)> {
        let variables = VarMap::new();
        let model = Self::new(builder(&variables))?;
        for (index, variable) in sorted(&variables).values().enumerate() {
            variable.set(&noise(variable.shape(), 100 * seed + index)?)?;
        }
        Ok((model, variables))
    }

    /// The mean over those items.
    pub fn loss(&self, items: &[usize]) -> Result<Tensor> {
        let column = |of: fn(f32) -> f32| {
            Tensor::from_iter(items.iter().map(|&it| of(it as f32)), &Device::Cpu)?.unsqueeze(1)
        };
        let input = Tensor::cat(&[column(f32::sin)?, column(f32::cos)?], 1)?;
        let mut output = input.apply(&self.hidden)?.tanh()?.apply(&self.output)?;
        if items.contains(&5) {
            output = (output + (input.apply(&self.rare)? * column(|it| f32::from(it == 5.0))?)?)?;
        }
        (output - column(|it| (it / 3.0).sin())?)?.sqr()?.mean_all()
    }
}

pub fn builder(variables: &VarMap) -> VarBuilder<'static> {
    VarBuilder::from_varmap(variables, DType::F32, &Device::Cpu)
}

pub fn noise(shape: impl Into<Shape>, seed: usize) -> Result<Tensor> {
    let (shape, mut random) = (shape.into(), fastrand::Rng::with_seed(seed as u64));
    Tensor::from_iter((0..shape.elem_count()).map(|_| random.f32() - 0.5), &Device::Cpu)?
        .reshape(shape)
}

pub fn sorted(variables: &VarMap) -> BTreeMap<String, candle_core::Var> {
    variables.data().lock().unwrap().clone().into_iter().collect()
}

pub fn elements(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_dtype(DType::F32).unwrap().to_vec1().unwrap()
}

pub fn weights(variables: &VarMap) -> Vec<f32> {
    sorted(variables).values().flat_map(|it| elements(it)).collect()
}
