//! The model: one hidden layer of tanh units, then a softmax.
//!
//! All weights lie in one slice, so that one collective carries them: the hidden units and then the
//! output units, each as one weight per input and then its bias.

use std::{array, iter::zip};

use crate::digits::{CLASSES, Digit, PIXELS};

const HIDDEN: usize = 64;
const HIDDEN_WEIGHTS: usize = HIDDEN * (PIXELS + 1);
const WEIGHTS: usize = HIDDEN_WEIGHTS + CLASSES * (HIDDEN + 1);

pub fn random_weights(seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..WEIGHTS).map(|_| 0.4 * (random.f32() - 0.5)).collect()
}

pub fn classify(weights: &[f32], digit: &Digit) -> usize {
    let (_, scores) = forward(weights, digit);
    (0..CLASSES).fold(0, |best, class| if scores[class] > scores[best] { class } else { best })
}

/// Adds the gradient of `digit`'s cross-entropy loss to `gradient`, and returns that loss.
pub fn backpropagate(weights: &[f32], digit: &Digit, gradient: &mut [f32]) -> f32 {
    let (hidden, scores) = forward(weights, digit);
    let mut output_errors = softmax(scores);
    let loss = -output_errors[digit.label].ln();
    output_errors[digit.label] -= 1.0;

    let hidden_errors: [f32; HIDDEN] = array::from_fn(|unit| {
        let outputs = zip(weights[HIDDEN_WEIGHTS..].chunks(HIDDEN + 1), output_errors);
        let error: f32 = outputs.map(|(output, error)| output[unit] * error).sum();
        error * (1.0 - hidden[unit] * hidden[unit])
    });
    let (hidden_gradient, output_gradient) = gradient.split_at_mut(HIDDEN_WEIGHTS);
    add_layer_gradient(hidden_gradient, &digit.pixels, &hidden_errors);
    add_layer_gradient(output_gradient, &hidden, &output_errors);
    loss
}

fn forward(weights: &[f32], digit: &Digit) -> ([f32; HIDDEN], [f32; CLASSES]) {
    let hidden = layer(&weights[..HIDDEN_WEIGHTS], &digit.pixels).map(f32::tanh);
    (hidden, layer(&weights[HIDDEN_WEIGHTS..], &hidden))
}

fn layer<const UNITS: usize>(weights: &[f32], inputs: &[f32]) -> [f32; UNITS] {
    array::from_fn(|unit| {
        let own = &weights[unit * (inputs.len() + 1)..];
        zip(own, inputs).map(|(weight, input)| weight * input).sum::<f32>() + own[inputs.len()]
    })
}

fn add_layer_gradient(gradient: &mut [f32], inputs: &[f32], errors: &[f32]) {
    for (unit, error) in zip(gradient.chunks_mut(inputs.len() + 1), errors) {
        zip(&mut *unit, inputs).for_each(|(slope, input)| *slope += error * input);
        unit[inputs.len()] += error;
    }
}

fn softmax(scores: [f32; CLASSES]) -> [f32; CLASSES] {
    // Subtracting the highest score keeps `exp` from overflowing.
    let highest = scores.into_iter().fold(f32::MIN, f32::max);
    let odds = scores.map(|score| (score - highest).exp());
    let total: f32 = odds.iter().sum();
    odds.map(|share| share / total)
}
