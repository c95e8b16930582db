use std::{fs, iter::zip};

use crate::harness::{Outcome, assert_refused, run};

fn train(ranks: usize, args: &[&str]) -> (Outcome, Vec<f64>) {
    with_weights(args, |args| run("train", ranks, args))
}

fn with_weights(args: &[&str], job: impl Fn(&[&str]) -> Outcome) -> (Outcome, Vec<f64>) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let outcome = job(&[args, &["--save", file.path().to_str().unwrap()]].concat());
    let weights = fs::read_to_string(file).unwrap();
    (outcome, weights.lines().map(|line| line.parse().unwrap()).collect())
}

/// The share of the held-out digits that a network with these weights reads correctly.
fn accuracy_of(weights: &[f64]) -> f64 {
    let layer = |weights: &[f64], inputs: Vec<f64>| -> Vec<f64> {
        let with_bias = [inputs, vec![1.0]].concat();
        let units = weights.chunks(with_bias.len());
        units.map(|unit| zip(unit, &with_bias).map(|(a, b)| a * b).sum()).collect()
    };
    let (hidden_weights, output_weights) = weights.split_at(64 * 65);
    let digits = smartcore::dataset::digits::load_dataset();
    let held_out: Vec<_> = zip(digits.data.chunks(64), digits.target).step_by(5).collect();
    let right = held_out.iter().filter(|(ink, label)| {
        let hidden = layer(hidden_weights, ink.iter().map(|&ink| f64::from(ink) / 16.0).collect());
        let scores = layer(output_weights, hidden.into_iter().map(f64::tanh).collect());
        scores.iter().all(|&score| score <= scores[*label as usize])
    });
    right.count() as f64 / held_out.len() as f64
}

#[track_caller]
fn assert_close(weights: &[f64], serial: &[f64]) {
    assert_eq!(weights.len(), serial.len());
    for (weight, serial) in zip(weights, serial) {
        assert!((weight - serial).abs() < 1e-4, "{weight} against {serial} on one rank");
    }
}

#[test]
fn four_ranks_learn_the_digits_as_one_rank_does() {
    let (outcome, weights) = train(4, &[]);
    let accuracy = accuracy_of(&weights);
    assert!(accuracy >= 0.95, "{accuracy}");
    assert_eq!(outcome.stdout.lines().last().unwrap(), format!("test accuracy: {accuracy:.3}"));
    assert_close(&weights, &train(1, &[]).1);
}

#[test]
fn uneven_shards_give_the_weights_of_one_rank() {
    let (_, serial) = train(1, &["--epochs", "2"]);
    for ranks in [3, 7] {
        assert_close(&train(ranks, &["--epochs", "2"]).1, &serial);
    }
}

/// Checks that the survivors of four ranks end where one undisturbed rank does, and returns their accuracy.
#[cfg(target_os = "linux")]
#[track_caller]
fn check_survivors(epochs: &str, kills: &[(usize, usize)]) -> f64 {
    let args = ["--epochs", epochs, "--verbose"];
    let (outcome, weights) =
        with_weights(&args, |args| crate::harness::launch_and_kill("train", 4, args, kills));
    let survivors = 4 - kills.len();
    assert_eq!(outcome.successes(), survivors, "{outcome:?}");
    let report = format!("ranks with identical weights: {survivors}\n");
    assert!(outcome.stdout.contains(&report), "{outcome:?}");
    let (serial, serial_weights) = train(1, &args);
    assert_eq!(outcome.stdout.lines().last(), serial.stdout.lines().last());
    assert_close(&weights, &serial_weights);
    accuracy_of(&weights)
}

#[cfg(target_os = "linux")]
#[test]
fn the_accuracy_is_reached_after_the_loss_of_rank_0_and_then_another() {
    let accuracy = check_survivors("40", &[(5, 0), (20, 2)]);
    assert!(accuracy >= 0.95, "{accuracy}");
}

#[cfg(target_os = "linux")]
#[test]
fn any_one_rank_may_be_lost() {
    for rank in 0..4 {
        check_survivors("6", &[(1, rank)]);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn all_ranks_but_one_may_be_lost_at_once() {
    check_survivors("6", &[(1, 1), (1, 0), (1, 2)]);
}

#[cfg(target_os = "linux")]
#[test]
fn another_rank_reports_if_rank_0_is_lost_after_the_last_epoch() {
    check_survivors("2", &[(2, 0)]);
}

#[test]
fn bad_arguments_are_named() {
    assert_refused("train", &["--epochs", "0"], "--epochs");
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("missing/weights");
    let path = path.to_str().unwrap();
    assert_refused("train", &["--epochs", "1", "--save", path], &format!("cannot write {path}"));
}
