//! A small regression, with a layer that few items use and one that none does.

use burn::{
    data::dataloader::batcher::Batcher,
    module::{ModuleVisitor, Param},
    nn::Linear,
    optim::{ModuleOptimizer, SgdConfig, decay::WeightDecayConfig, momentum::MomentumConfig},
    prelude::*,
    train::{InferenceStep, RegressionOutput, TrainOutput, TrainStep},
};

pub const RATE: f64 = 0.05;

#[derive(Module, Debug)]
pub struct Model {
    pub hidden: Linear,
    pub output: Linear,
    rare: Linear,
    unused: Linear,
}

pub fn linear(inputs: usize, outputs: usize, seed: u64) -> Linear {
    let (mut random, device) = (fastrand::Rng::with_seed(seed), Device::flex().autodiff());
    let mut values = |len| Vec::from_iter((0..len).map(|_| random.f32() - 0.5));
    Linear {
        weight: Param::from_data(
            TensorData::new(values(inputs * outputs), [inputs, outputs]),
            &device,
        ),
        bias: Some(Param::from_data(TensorData::new(values(outputs), [outputs]), &device)),
    }
}

impl Model {
    pub fn new(seed: usize) -> Self {
        let layer = |inputs, outputs, index| linear(inputs, outputs, 10 * seed as u64 + index);
        Self {
            hidden: layer(2, 8, 0),
            output: layer(8, 1, 1),
            rare: layer(2, 1, 2),
            unused: layer(3, 3, 3),
        }
    }

    /// The mean over those items.
    pub fn forward(&self, items: &[usize]) -> RegressionOutput {
        let device = self.hidden.weight.device();
        let column = |of: fn(f32) -> f32| {
            let values = Vec::from_iter(items.iter().map(|&item| of(item as f32)));
            Tensor::<2>::from_data(TensorData::new(values, [items.len(), 1]), &device)
        };
        let (input, targets) = (
            Tensor::cat(vec![column(f32::sin), column(f32::cos)], 1),
            column(|it| (it / 3.0).sin()),
        );
        let mut output = self.output.forward(self.hidden.forward(input.clone()).tanh());
        if items.contains(&5) {
            output = output + self.rare.forward(input) * column(|it| f32::from(it == 5.0));
        }
        RegressionOutput::new((output.clone() - targets.clone()).square().mean(), output, targets)
    }
}

impl TrainStep for Model {
    type Input = Vec<usize>;
    type Output = RegressionOutput;

    fn step(&self, items: Vec<usize>) -> TrainOutput<RegressionOutput> {
        let output = self.forward(&items);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl InferenceStep for Model {
    type Input = Vec<usize>;
    type Output = RegressionOutput;

    fn step(&self, items: Vec<usize>) -> RegressionOutput {
        self.forward(&items)
    }
}

pub struct Items;

impl Batcher<usize, Vec<usize>> for Items {
    fn batch(&self, items: Vec<usize>, _: &Device) -> Vec<usize> {
        items
    }
}

/// With decay and momentum, a gradient of zeros has another effect than none.
pub fn optimizer() -> ModuleOptimizer {
    SgdConfig::new()
        .with_weight_decay(Some(WeightDecayConfig::new(0.1)))
        .with_momentum(Some(MomentumConfig::new()))
        .init()
}

pub fn weights(model: &impl Module) -> Vec<f32> {
    struct Reading(Vec<f32>);

    impl ModuleVisitor for Reading {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.extend(param.val().into_data().iter::<f32>());
        }
    }

    let mut reading = Reading(Vec::new());
    model.visit(&mut reading);
    reading.0
}

/// Plain burn, where each step sums the gradients of its batches.
pub fn trained_alone(steps: impl IntoIterator<Item = Vec<Vec<usize>>>) -> Vec<f32> {
    let (mut model, mut optimizer) = (Model::new(0), optimizer());
    for batches in steps {
        let loss =
            batches.iter().map(|items| model.forward(items).loss).reduce(|a, b| a + b).unwrap();
        let gradients = burn::optim::GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(RATE, model, gradients);
    }
    weights(&model)
}
