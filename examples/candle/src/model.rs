//! A perceptron with two hidden layers.

use candle_core::{D, DType, Device, Module, Result, Tensor, Var};
use candle_nn::{Linear, VarMap, loss::cross_entropy};

use crate::digits::{CLASSES, Digit, PIXELS};

const WIDTHS: [usize; 4] = [PIXELS, 48, 32, CLASSES];

pub struct Model {
    /// Each layer's weights and biases.
    pub parameters: Vec<Var>,
    /// The same, by name.
    pub variables: VarMap,
    device: Device,
}

impl Model {
    pub fn new(seed: u64, device: &Device) -> Result<Self> {
        // candle's own generator cannot be seeded on the CPU.
        let mut random = fastrand::Rng::with_seed(seed);
        let mut parameters = Vec::new();
        for &[inputs, outputs] in WIDTHS.array_windows() {
            let bound = (6.0 / inputs as f32).sqrt();
            let weights = (0..inputs * outputs).map(|_| (2.0 * random.f32() - 1.0) * bound);
            parameters.push(Var::from_vec(weights.collect(), (outputs, inputs), device)?);
            parameters.push(Var::zeros(outputs, DType::F32, device)?);
        }
        let variables = VarMap::new();
        let name = |index: usize| format!("{}.{}", index / 2, ["weight", "bias"][index % 2]);
        variables.data().lock().unwrap().extend((0..).map(name).zip(parameters.clone()));
        Ok(Self { parameters, variables, device: device.clone() })
    }

    fn logits(&self, digits: &[Digit]) -> Result<Tensor> {
        let pixels = Tensor::from_iter(digits.iter().flat_map(|digit| digit.pixels), &self.device)?;
        let mut values = pixels.reshape((digits.len(), PIXELS))?;
        for (index, [weights, biases]) in self.parameters.as_chunks().0.iter().enumerate() {
            let layer = Linear::new(weights.as_tensor().clone(), Some(biases.as_tensor().clone()));
            values = layer.forward(&if index == 0 { values } else { values.tanh()? })?;
        }
        Ok(values)
    }

    /// The mean over `digits`.
    pub fn loss(&self, digits: &[Digit]) -> Result<Tensor> {
        let labels = digits.iter().map(|digit| digit.label as u32);
        cross_entropy(&self.logits(digits)?, &Tensor::from_iter(labels, &self.device)?)
    }

    pub fn accuracy(&self, digits: &[Digit]) -> Result<f64> {
        let guesses: Vec<u32> = self.logits(digits)?.argmax(D::Minus1)?.to_vec1()?;
        let right =
            digits.iter().zip(guesses).filter(|(digit, guess)| digit.label as u32 == *guess);
        Ok(right.count() as f64 / digits.len() as f64)
    }
}
