//! Reading the doctor's JSON, and setting up what it should find.

use std::os::unix::process::CommandExt;

use rankwire_testkit::refuse_system_call;
use serde_json::Value;

use crate::harness::{Finished, Launch};

#[track_caller]
pub fn report(finished: Finished, code: i32) -> Value {
    serde_json::from_str(finished.expect_code(code).text()).unwrap()
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

pub fn problems<'a>(report: &'a Value, kind: &str) -> Vec<&'a Value> {
    items(&report["problems"]).filter(|problem| problem["kind"] == kind).collect()
}

/// The pairs that have a problem of this kind.
pub fn flagged(report: &Value, kind: &str) -> Vec<[usize; 2]> {
    let pairs = problems(report, kind).into_iter().flat_map(|problem| items(&problem["pairs"]));
    let mut pairs: Vec<_> =
        pairs.map(|pair| serde_json::from_value(pair.clone()).unwrap()).collect();
    pairs.sort();
    pairs
}

pub fn pair(report: &Value, ranks: [usize; 2]) -> &Value {
    items(&report["pairs"]).find(|pair| pair["ranks"] == Value::from(ranks)).unwrap()
}

/// Checks that a pair uses `transport`, and has been timed both ways.
#[track_caller]
pub fn expect_working(report: &Value, ranks: [usize; 2], transport: &str) {
    let pair = pair(report, ranks);
    assert!(pair["transport"] == transport && pair["error"].is_null(), "{pair}");
    let mut figures = items(&pair["latency_us"]).chain(items(&pair["bandwidth_gbs"]));
    assert!(figures.all(|figure| figure.as_f64() > Some(0.0)), "{pair}");
}

#[track_caller]
pub fn expect_words(text: &Value, words: &[&str]) {
    assert!(
        words.iter().all(|word| text.as_str().is_some_and(|text| text.contains(word))),
        "{text}"
    );
}

/// Has the kernel refuse a system call to the command, as a container's profile may.
pub fn refusing(launch: Launch, call: libc::c_long) -> Launch {
    let refuse = move || {
        refuse_system_call(call);
        Ok(())
    };
    // SAFETY: the closure makes only system calls.
    launch.with(|command| unsafe { command.pre_exec(refuse) })
}

#[track_caller]
pub fn finding<'a>(host: &'a Value, subject: &str) -> &'a Value {
    let mut findings = items(&host["sections"]).flat_map(|section| items(&section["findings"]));
    findings.find(|finding| finding["subject"] == subject).expect(subject)
}
