use crate::harness::{assert_refused, run};

#[test]
fn any_number_of_ranks_gives_the_same_bits() {
    for (nodes, ranks) in [("1500", [1, 2, 7]), ("3", [1, 2, 5])] {
        let checksums = ranks.map(|ranks| {
            let outcome = run("sparse", ranks, &["--nodes", nodes]);
            assert!(outcome.value::<f64>("error") < 1e-8, "{outcome:?}");
            outcome.value::<String>("checksum")
        });
        assert!(checksums.iter().all(|it| *it == checksums[0]), "{checksums:?}");
    }
}

#[test]
fn bad_arguments_are_named() {
    assert_refused("sparse", &["--nodes", "900", "--max-iterations", "2"], "no convergence in 2");
}
