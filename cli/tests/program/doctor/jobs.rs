//! Jobs on this host.

use crate::doctor::reading::*;
use crate::doctor::terminal::on_a_terminal;
use crate::harness::Launch;

/// A job whose ranks first run the matching arm of a shell's `case $rank`.
fn job(ranks: usize, arms: &str, options: &str) -> Launch {
    let script = format!(r#"case $rank in {arms} esac; exec "$0" doctor {options}"#);
    Launch::script(&format!("-n {ranks}"), &script)
        .with(|command| command.arg(crate::harness::RANKWIRE))
}

#[test]
fn every_pair_is_checked_and_timed() {
    let launch = job(3, "2) export RANKWIRE_TRANSPORTS=tcp;;", "--json");
    let report = report(launch.run(), 0);
    assert_eq!((&report["ok"], items(&report["pairs"]).count()), (&true.into(), 3));
    expect_working(&report, [0, 1], "shm");
    expect_working(&report, [0, 2], "tcp");
    expect_working(&report, [1, 2], "tcp");
    assert!(flagged(&report, "fallback").is_empty(), "a setting is no fall-back");
    assert_eq!(report["hosts"][0]["ranks"], serde_json::json!([0, 1, 2]));
}

const APART: &str = "0) export RANKWIRE_TRANSPORTS=tcp;; 1) export RANKWIRE_TRANSPORTS=shm;;";

#[test]
fn results_go_round_a_broken_pair() {
    let finished = job(3, APART, "").run().expect_code(1);
    let text = finished.text();
    let rows: Vec<Vec<_>> =
        text.lines().map(|line| line.split_whitespace().skip(4).collect()).collect();
    assert_eq!(rows[3..6], [["-", "broken", "tcp"], ["broken", "-", "shm"], ["tcp", "shm", "-"]]);
    assert!(
        text.contains("no transport in common") && text.contains("1 of 3 pairs broken"),
        "{text}"
    );
    assert!(!text.contains('\x1b') && !finished.stderr.contains('\x1b'));
}

#[test]
fn a_rank_that_is_cut_off_is_missing_and_says_why() {
    let finished = job(2, APART, "--json").run();
    assert!(finished.stderr.contains("rank 1 cannot report to rank 0"), "{}", finished.stderr);
    let report = report(finished, 1);
    assert_eq!((flagged(&report, "broken"), &report["ok"]), (vec![[0, 1]], &false.into()));
    expect_words(&problems(&report, "missing")[0]["detail"], &["rank 1"]);
}

#[test]
fn a_fall_back_is_a_warning_with_the_hosts_own_problem() {
    let launch = refusing(Launch::rankwire("doctor -n 2 --json"), libc::SYS_memfd_create);
    let report = report(launch.run(), 0);
    expect_working(&report, [0, 1], "tcp");
    assert_eq!(flagged(&report, "fallback"), [[0, 1]]);
    expect_words(&problems(&report, "fallback")[0]["detail"], &["not shm", "not permitted"]);
    let of_memfd =
        |problem: &&serde_json::Value| problem["detail"].to_string().contains("memfd on");
    assert!(problems(&report, "host").iter().any(of_memfd), "{report}");
}

#[test]
fn a_terminal_gets_colour_unless_it_declines() {
    let shown = |words, no_colour| {
        on_a_terminal(Launch::rankwire(words).with(|command| command.env("NO_COLOR", no_colour)))
    };
    assert!(shown("doctor", "").contains("\x1b[1mlimits\x1b[0m"));
    assert!(shown("doctor -n 2", "").contains("\x1b[1m2 ranks on 1 host\x1b[0m"));
    assert!(shown("doctor", "1").contains("\nlimits"));
}
