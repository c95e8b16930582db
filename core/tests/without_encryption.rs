//! A build that cannot encrypt says so. `tests/slow` makes one.
#![cfg(not(feature = "encrypt"))]

use rankwire_core::{block_on, join::join, settings::Variables};

#[test]
fn a_job_that_may_leave_the_host_is_refused() {
    let mut variables = Variables::default();
    // Rank 0 calls nobody, so even a build that wrongly went on would send nothing.
    for (name, value) in [("RANK", "0"), ("SIZE", "2"), ("ROOT", "node1:7000"), ("ENCRYPT", "1")] {
        variables.set(name, value);
    }
    variables.set("SECRET", "test");
    variables.set("JOIN_TIMEOUT", "100ms");
    let error = block_on(join(&variables, Vec::new(), None)).err().unwrap().to_string();
    assert!(error.contains("RANKWIRE_ENCRYPT=1") && error.contains("`quic` feature"), "{error}");
}
