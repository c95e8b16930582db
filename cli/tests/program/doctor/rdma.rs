//! The reports on the Soft-RoCE ports of `tests/softroce-vm`.

use std::fs;

use crate::doctor::reading::*;
use crate::harness::{Launch, RANKWIRE};

#[test]
#[ignore = "needs tests/softroce-vm"]
fn each_port_shows_its_address_and_the_kernels_rate() {
    let host = report(Launch::rankwire("doctor --json").run(), 0);
    let addresses = ["192.0.2.1", "192.0.2.2", "198.51.100.1", "198.51.100.2"];
    for (index, address) in addresses.into_iter().enumerate() {
        let rate = fs::read_to_string(format!("/sys/class/infiniband/rxe{index}/ports/1/rate"));
        let rate = format!(" {} Gb/s", rate.unwrap().split(' ').next().unwrap());
        let words = ["active", "RoCE v2", address, &rate, "MTU 4096", "connections"];
        expect_words(&finding(&host, &format!("rxe{index}:1"))["detail"], &words);
    }
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn a_low_locked_memory_limit_has_a_remedy() {
    let script = "ulimit -l 64; setpriv --bounding-set -ipc_lock $0 doctor --json";
    let host = report(Launch::shell(script).run(), 0);
    let mut findings = items(&host["sections"]).flat_map(|section| items(&section["findings"]));
    let is_the_need = |detail: &str| detail.contains("the limit is 64 KiB; a rank needs");
    let limit = findings.find(|finding| finding["detail"].as_str().is_some_and(is_the_need));
    expect_words(&limit.unwrap()["remedy"], &["ulimit -l"]);
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn a_pair_is_timed_over_rdma() {
    let script =
        r#"RANKWIRE_TRANSPORTS=rdma RANKWIRE_RDMA_DEVICES=rxe$rank exec "$0" doctor --json"#;
    let launch = Launch::script("-n 2", script).with(|command| command.arg(RANKWIRE));
    expect_working(&report(launch.run(), 0), [0, 1], "rdma");
}
