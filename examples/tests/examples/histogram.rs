use crate::harness::{assert_refused, run};

#[track_caller]
fn check_histogram(throws: u64, dice: usize, ranks: usize) {
    let mut counts = vec![0; 6 * dice + 1];
    for mut random in (0..throws).map(fastrand::Rng::with_seed) {
        counts[(0..dice).fold(0, |total, _| total + usize::from(random.u8(1..=6)))] += 1;
    }
    let args = ["--throws", &throws.to_string(), "--dice", &dice.to_string()];
    let outcome = run("histogram", ranks, &args);
    assert_eq!(outcome.list("throws per total"), counts);
    assert_eq!(outcome.value::<u64>("throws counted"), throws);
}

#[test]
fn any_number_of_ranks_gives_the_serial_counts() {
    for ranks in [1, 2, 4] {
        check_histogram(10_007, 3, ranks);
    }
}

#[test]
fn some_ranks_may_own_no_bin() {
    check_histogram(100, 1, 6);
}

#[test]
fn a_bad_argument_is_named() {
    assert_refused("histogram", &["--dice", "1000"], "--dice");
}
