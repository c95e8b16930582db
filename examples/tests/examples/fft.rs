use std::f64::consts::TAU;

use rankwire::Complex;

use crate::harness::run;

#[test]
fn any_number_of_ranks_gives_the_same_bits() {
    // The last probe's frequencies are 35, 49 and 63, modulo the points.
    let term = |index: usize| {
        let value = Complex::new(
            (index * index % 101) as f64 / 50.0 - 1.0,
            (index * 7 % 13) as f64 / 6.0 - 1.0,
        );
        let (i, j, k) = ((index / 10) as f64, (index / 2 % 5) as f64, (index % 2) as f64);
        value * Complex::cis(-TAU * (35.0 * i / 12.0 + 49.0 * j / 5.0 + 63.0 * k / 2.0))
    };
    let checksums = [1, 2, 4, 9].map(|ranks| {
        let outcome = run("fft", ranks, &["--points", "12", "5", "2"]);
        assert!(
            (outcome.value::<Complex<f64>>("last probe")
                - (0..120).map(term).sum::<Complex<f64>>())
            .norm()
                < 1e-9,
            "{outcome:?}"
        );
        assert!(outcome.value::<f64>("error") < 1e-13, "{outcome:?}");
        outcome.value::<String>("checksum")
    });
    assert!(checksums.iter().all(|it| *it == checksums[0]), "{checksums:?}");
}
