//! Ranks under the real gdb and valgrind.

use std::fs;
use std::io::Write;
use std::process::{self, Stdio};
use std::time::Duration;

use rankwire::Sum;

use crate::harness::{Launch, RANKWIRE, rank, wait_until};

/// Several times the ranks' timeouts.
const AT_THE_PROMPT: Duration = Duration::from_secs(4);

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn place_to_stop() {
    std::hint::black_box(());
}

/// A job of three, whose rank 1 comes to `place_to_stop` once the file `go` exists.
fn job(options: &str) -> Launch {
    if let Some(rank) = rank() {
        let work = async {
            let world = rankwire::init().await?;
            fs::write(format!("pid{rank}"), format!("{}\n", process::id()))?;
            if rank == 1 {
                wait_until("go", || fs::exists("go").unwrap());
                place_to_stop();
            }
            println!("sum {}", world.allreduce_value(1, Sum).await?);
            world.close().await
        };
        rankwire::block_on(work).unwrap();
        process::exit(0);
    }
    let launch =
        Launch::test_as_ranks(&format!("-n 3 {options}"), std::thread::current().name().unwrap());
    launch.with(|command| {
        command.arg("--ignored").env("RANKWIRE_PEER_TIMEOUT", "1500ms").env("DEBUGINFOD_URLS", "")
    })
}

/// Rank 1 waits at the prompt before it joins, and again once `command` has made gdb print `stopped`.
fn stop_under_gdb(command: &str, stopped: &str) {
    let launch = job("--wrap 1=gdb --stdin 1").write("go", "");
    let mut job =
        launch.with(|it| it.stdin(Stdio::piped()).env("RANKWIRE_JOIN_TIMEOUT", "1s")).start();
    let mut keys = job.child.stdin.take().unwrap();
    let start = format!("{command}\nrun\n");
    for (awaited, typed) in [("(gdb) ", &*start), (stopped, "delete 1\ncontinue\nquit\n")] {
        wait_until(awaited, || fs::read_to_string(job.path("stdout")).unwrap().contains(awaited));
        std::thread::sleep(AT_THE_PROMPT);
        keys.write_all(typed.as_bytes()).unwrap();
    }
    assert_eq!(job.finish().expect_code(0).text().matches("sum 3").count(), 3);
}

#[test]
#[ignore = "needs gdb"]
fn a_rank_waits_at_gdbs_prompt_before_and_after_it_joins() {
    stop_under_gdb("break place_to_stop", "hit Breakpoint 1");
}

#[test]
#[ignore = "needs gdb"]
fn a_rank_waits_at_gdbs_prompt_in_the_last_turn_of_a_links_setup() {
    stop_under_gdb("catch syscall process_vm_readv", "hit Catchpoint 1");
}

#[test]
#[ignore = "needs gdb"]
fn the_manuals_backtrace_keeps_success_and_failure_apart() {
    let wrap = r#"0=gdb -batch -return-child-result -ex run -ex "thread apply all bt""#;
    for (script, code) in [("true", 0), ("exit 3", 3), ("kill -SEGV $$", 255)] {
        let words = ["run", "-n", "1", "--wrap", wrap, "sh", "-c", script];
        let launch = Launch::new(RANKWIRE).with(|it| it.args(words).env("DEBUGINFOD_URLS", ""));
        assert_eq!(launch.run().expect_code(code).text().contains("#0 "), code == 255);
    }
}

#[test]
#[ignore = "needs root and gdb"]
fn a_rank_that_gdb_attaches_to_is_not_given_up() {
    let job = job("").start();
    let wait = format!("shell sleep {}", AT_THE_PROMPT.as_secs());
    let words = ["-batch", "-readnever", "-p", &job.await_line("pid1"), "-ex", &wait];
    Launch::new("gdb").with(|it| it.args(words).env("DEBUGINFOD_URLS", "")).run().expect_code(0);
    job.create("go");
    assert_eq!(job.finish().expect_code(0).text().matches("sum 3").count(), 3);
}

#[test]
#[ignore = "needs valgrind"]
fn a_rank_runs_under_valgrind() {
    // It reports one uninitialised value, from snow's cipher state, in ring's check of a tag.
    let launch =
        job("--wrap 1=valgrind").with(|it| it.env("VALGRIND_OPTS", "--undef-value-errors=no"));
    let job = launch.write("go", "").run().expect_code(0);
    assert_eq!(job.text().matches("sum 3").count(), 3);
    assert_eq!(job.stderr.matches("ERROR SUMMARY: 0 errors").count(), 1, "{}", job.stderr);
}
