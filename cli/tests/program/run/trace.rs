//! `rankwire run --trace`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{fs, process};

use rankwire::prelude::*;
use rustix::process::{Signal, kill_process};
use serde::Deserialize;
use serde_json::Value;

use crate::harness::{Launch, Running, wait_until};
use crate::run::ranks::{assert_site, job};

/// Times are `f64` microseconds, as viewers read them.
#[derive(Debug, Deserialize)]
struct Event {
    ph: String,
    name: String,
    pid: usize,
    tid: Option<usize>,
    ts: Option<f64>,
    dur: Option<f64>,
    args: Value,
}

impl Event {
    fn nanos(&self) -> (u64, u64) {
        let [start, length] =
            [self.ts, self.dur].map(|micros| (micros.unwrap() * 1e3).round() as u64);
        (start, start + length)
    }
}

/// Ends a job that writes `trace.json`, and checks what must hold of every trace.
fn finish(job: Running, ranks: usize) -> Vec<Event> {
    // The job's directory goes with it.
    let kept = tempfile::tempdir().unwrap();
    let copy: PathBuf = kept.path().join("trace.json");
    wait_until("the trace", || fs::copy(job.path("trace.json"), &copy).is_ok());
    job.finish().expect_code(0);
    let events: Vec<Event> = serde_json::from_slice(&fs::read(copy).unwrap()).unwrap();
    for rank in 0..ranks {
        let named = events.iter().find(|event| event.name == "process_name" && event.pid == rank);
        let name = named.unwrap().args["name"].as_str().unwrap();
        assert!(name.starts_with(&format!("rank {rank} on ")), "{name}");
    }
    let mut rows = BTreeMap::<_, Vec<_>>::new();
    for event in events.iter().filter(|event| event.ph != "M") {
        assert_eq!(event.ph, "X");
        assert!(event.ts.unwrap() < 1e9, "too large to keep its nanoseconds: {event:?}");
        rows.entry((event.pid, event.tid.unwrap())).or_default().push(event.nanos());
    }
    for (row, mut spans) in rows {
        spans.sort_unstable();
        assert_eq!(spans.windows(2).find(|pair| pair[0].1 > pair[1].0), None, "in row {row:?}");
    }
    events
}

fn calls<'a>(events: &'a [Event], rank: usize, name: &str) -> Vec<&'a Event> {
    events.iter().filter(|event| event.pid == rank && event.name == name).collect()
}

#[test]
fn every_call_of_every_rank_is_there_with_its_site() {
    let job = job("-n 3 --trace trace.json", async |world| {
        let (tx, rx) = world.channel::<u8>("ring")?;
        for _ in 0..100 {
            // These overlap with the calls below.
            let (receive, sum) = (rx.recv(), world.start_allreduce(vec![1; 10], Sum));
            tx.send((world.rank() + 1) % 3, &1).await?;
            world.barrier().await?;
            receive.await?;
            sum.await?;
        }
        Ok(())
    });
    let events = finish(job.start(), 3);
    let expected = [
        ("recv", "recv()"),
        ("allreduce", "start_allreduce("),
        ("send", "send("),
        ("barrier", "barrier()"),
    ];
    for rank in 0..3 {
        for (name, code) in expected {
            let calls = calls(&events, rank, name);
            assert_eq!(calls.len(), 100, "{name} on rank {rank}");
            assert_site(calls[0].args["site"].as_str().unwrap(), code);
        }
    }
}

#[test]
fn the_trace_shows_a_killed_rank_and_the_recovery() {
    let job = job("-n 3 --keep-going --trace trace.json", async |world| {
        fs::write(format!("pid{}", world.rank()), format!("{}\n", process::id())).unwrap();
        while world.barrier().await.is_ok() {}
        assert!(!world.agree(false).await?);
        world.shrink().await?.allreduce_value(1, Sum).await.map(drop)
    })
    .start();
    let victim = job.await_pid("pid1");
    wait_until("rank 1's first calls", || {
        let mut files = fs::read_dir(job.path("")).unwrap().map(|file| file.unwrap().path());
        let draft = files.find(|path| path.extension().is_some_and(|it| it == "partial"));
        let trace = fs::read_to_string(draft.unwrap()).unwrap();
        trace.contains(r#""name":"barrier","pid":1"#)
    });
    kill_process(victim, Signal::KILL).unwrap();
    let events = finish(job, 3);
    assert!(!calls(&events, 1, "barrier").is_empty());
    for name in ["agree", "shrink", "allreduce"] {
        assert_eq!([0, 1, 2].map(|rank| calls(&events, rank, name).len()), [1, 0, 1], "{name}");
    }
}

#[test]
fn an_event_that_was_cut_short_anywhere_is_left_out() {
    let script = r#"event='{"ph":"X","name":"whole","pid":0,"tid":0,"ts":1,"dur":0,"args":{"site":"a"}},'
        for length in $(seq 0 $((${#event} - 1))); do
            printf "\n%s\n%.${length}s" "$event" "$event"
        done >> "$RANKWIRE_TRACE""#;
    let events = finish(Launch::script("-n 1 --trace trace.json", script).start(), 0);
    assert_eq!(calls(&events, 0, "whole").len(), script.split('\'').nth(1).unwrap().len());
}

#[test]
fn a_path_that_cannot_be_written_is_an_error_before_any_rank_starts() {
    for (path, reason) in [
        ("missing/trace.json", "No such file"),
        (".", "regular file"),
        ("/dev/null", "regular file"),
    ] {
        let job = Launch::rankwire(&format!("run -n 1 --trace {path} echo started")).run();
        assert_eq!(job.text(), "");
        job.expect_error(&["cannot write the trace", path, reason]);
    }
}

#[test]
fn only_a_trace_is_replaced_and_only_by_a_finished_one() {
    let job = Launch::shell(r#""$0" run -n 1 --trace ./solver input.dat; cat solver"#);
    let job = job.write("solver", "#!/bin/sh").run();
    assert!(job.text() == "#!/bin/sh" && job.stderr.contains("is not a trace"), "{}", job.stderr);

    let script = r#"set -e; run() { "$0" run -n 1 --trace link "$@"; }
        touch real; ln -s real link
        run "$0" bench barrier --iters 1 >/dev/null; cp real first
        run ./absent || run true; run env RANKWIRE_SIZE=2 RANKWIRE_JOIN_TIMEOUT=50ms "$0" bench barrier || cmp real first
 run sh -c 'cmp real first; kill -KILL $$' || cmp real first
        run "$0" bench barrier --iters 1 >/dev/null; cmp -s real first || ls -F"#;
    assert_eq!(
        Launch::shell(script).run().expect_code(0).text(),
        "first\nlink@\nreal\nstderr\nstdout\n"
    );
}
