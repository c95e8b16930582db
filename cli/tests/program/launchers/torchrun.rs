//! PyTorch's `torchrun`.

use std::ffi::OsStr;

use crate::harness::{Finished, Launch};
use crate::launchers::testbed::{
    BENCH, HOSTS, Testbed, expect_one_bench_report, expect_places, installed, on_two_hosts,
};
use crate::run::reports::{FAIL_ONCE, Reports};

/// Runs two ranks on each host. `options` has `NODE` in place of the host's number.
fn on_both(
    testbed: &Testbed,
    variable: &str,
    options: &str,
    rank: &[impl AsRef<OsStr>],
) -> [Finished; 2] {
    let start = |node: usize| {
        let options = options.replace("NODE", &node.to_string());
        let launch: Launch = testbed.launch_on(HOSTS[node]).with(|command| {
            command.args(["env", variable]).arg(installed("gloo").join("bin/torchrun"));
            command
                .args(["--nnodes=2", "--nproc-per-node=2", "--no-python"])
                .args(options.split(' '))
                .args(rank)
        });
        launch.start()
    };
    [0, 1].map(start).map(|job| job.settle().expect_code(0))
}

#[test]
#[ignore = "needs root and PyTorch"]
fn a_static_job_meets_in_the_agents_store() {
    on_two_hosts(|testbed| {
        let options = "--node-rank=NODE --master-addr=h1 --master-port=29500";
        let reports = Reports::new();
        on_both(testbed, "OMP_NUM_THREADS=1", options, &reports.rank());
        expect_places(reports, &["h1", "h1", "h2", "h2"]);
        expect_one_bench_report(&on_both(testbed, "OMP_NUM_THREADS=1", options, &BENCH)[0], 4);
    });
}

const ELASTIC: &str =
    "--rdzv-backend=c10d --rdzv-endpoint=h2:29400 --rdzv-id=test --max-restarts=1";

/// Only the agent whose rank has failed counts a restart, and the store keeps the old root.
#[test]
#[ignore = "needs root and PyTorch"]
fn an_elastic_job_forms_again_after_a_failure() {
    on_two_hosts(|testbed| {
        let reports = Reports::new();
        on_both(testbed, &format!("{FAIL_ONCE}=1"), ELASTIC, &reports.rank());
        assert!(reports.has_failed_once());
        expect_places(reports, &["h1", "h1", "h2", "h2"]);
    });
}

#[test]
#[ignore = "needs root and PyTorch"]
fn a_job_forms_without_the_agents_store() {
    on_two_hosts(|testbed| {
        let reports = Reports::new();
        on_both(testbed, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", ELASTIC, &reports.rank());
        expect_places(reports, &["h1", "h1", "h2", "h2"]);
    });
}
