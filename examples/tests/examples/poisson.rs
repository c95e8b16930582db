use std::f64::consts::PI;

use crate::harness::{assert_refused, run};

/// The mean and the mean square of the exact discrete solution.
///
/// Products of sines are the stencil's eigenvectors, so the solution is a finite series of them.
fn closed_form(side: usize) -> (f64, f64) {
    let h = 1.0 / (side + 1) as f64;
    // For each normalised sine along one axis: its eigenvalue, and its products with 1 and with x.
    let modes: Vec<[f64; 3]> = (1..=side)
        .map(|mode| {
            let sine = |x: f64| (2.0 * h).sqrt() * (mode as f64 * PI * x).sin();
            let points = (1..=side).map(|point| point as f64 * h);
            let eigenvalue = (2.0 - 2.0 * (mode as f64 * PI * h).cos()) / (h * h);
            [eigenvalue, points.clone().map(sine).sum(), points.map(|x| x * sine(x)).sum()]
        })
        .collect();
    let (mut sum, mut sum_of_squares) = (0.0, 0.0);
    for [eigen_x, one_x, x] in &modes {
        for [eigen_y, one_y, y] in &modes {
            for [eigen_z, one_z, z] in &modes {
                let source = x * one_y * one_z + 2.0 * one_x * y * one_z + 3.0 * one_x * one_y * z;
                let amplitude = source / (eigen_x + eigen_y + eigen_z);
                sum += amplitude * one_x * one_y * one_z;
                sum_of_squares += amplitude * amplitude;
            }
        }
    }
    let unknowns = side.pow(3) as f64;
    (sum / unknowns, sum_of_squares / unknowns)
}

#[track_caller]
fn assert_solves(side: usize, ranks: usize) {
    let outcome = run("poisson", ranks, &["--points", &side.to_string()]);
    let (mean, mean_square) = closed_form(side);
    for (label, exact) in [("mean", mean), ("mean square", mean_square)] {
        let error = (outcome.value::<f64>(label) / exact - 1.0).abs();
        assert!(error < 1e-8, "the {label} is {exact}: {outcome:?}");
    }
}

#[test]
fn any_number_of_ranks_finds_the_closed_form() {
    for ranks in [1, 2, 3, 8] {
        assert_solves(13, ranks);
    }
}

#[test]
fn blocks_may_be_empty() {
    assert_solves(1, 4);
    assert_solves(2, 3);
}

#[test]
fn bad_arguments_are_named() {
    assert_refused("poisson", &["--points", "0"], "--points");
    assert_refused("poisson", &["--points", "9", "--max-iterations", "2"], "no convergence in 2");
}
