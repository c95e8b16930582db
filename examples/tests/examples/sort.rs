use crate::harness::{assert_refused, run};

/// Checks the order against a serial sort, and returns the number of keys that each rank ends with.
#[track_caller]
fn check_sort(count: u64, ranks: usize) -> Vec<usize> {
    let mut keys: Vec<_> = (0..count).map(|seed| fastrand::Rng::with_seed(seed).u64(..)).collect();
    keys.sort();
    let terms = keys.iter().zip(1..).map(|(key, place)| key.wrapping_mul(place));
    let checksum = terms.fold(0, u64::wrapping_add);

    let outcome = run("sort", ranks, &["--keys", &count.to_string()]);
    assert_eq!(outcome.value::<String>("checksum"), format!("{checksum:016x}"));
    let shares = outcome.list("keys per rank");
    assert_eq!((shares.len(), shares.iter().sum()), (ranks, keys.len()));
    shares
}

#[test]
fn any_number_of_ranks_gives_the_serial_order_in_even_shares() {
    for ranks in [1, 2, 4, 7] {
        let shares = check_sort(200_003, ranks);
        assert!(shares.iter().all(|share| share * ranks < 220_000), "{shares:?}");
    }
}

#[test]
fn ranks_may_outnumber_the_keys() {
    check_sort(3, 5);
    check_sort(0, 3);
}

#[test]
fn a_bad_argument_is_named() {
    assert_refused("sort", &["--keys", "many"], "--keys");
}
