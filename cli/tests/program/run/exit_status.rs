//! Which rank is named, and what the launcher returns.

use std::io;

use crate::harness::Launch;

#[test]
fn a_failed_rank_is_named_and_its_status_returned() {
    let job = Launch::script("-n 4", "if [ $rank = 2 ]; then echo why >&2; exit 3; fi; sleep 600")
        .run()
        .expect_code(3);
    assert_eq!(job.notices(), ["rank 2 exited with status 3"]);
    assert!(job.stderr.lines().any(|line| line == "why"));
}

#[test]
fn a_signal_is_named_and_returned_as_128_more() {
    let job =
        Launch::script("-n 3", "[ $rank = 1 ] && kill -KILL $$; sleep 600").run().expect_code(137);
    assert_eq!(job.notices(), ["rank 1 was killed by signal 9 (SIGKILL)"]);
}

#[test]
fn a_failure_ends_the_job_while_nobody_reads_its_output() {
    let (reader, writer) = io::pipe().unwrap();
    let script = "case $rank in
        0) trap 'echo > stopped; exit' TERM; yes | head -c 1000000; touch flooded; yes & wait;;
        1) await flooded; exit 3;;
    esac";
    let job = Launch::script("-n 2", script).with(|command| command.stdout(writer)).start();
    job.await_line("stopped");
    drop(reader);
    job.finish().expect_code(3);
}

#[test]
fn keep_going_reports_a_lost_rank_and_succeeds_with_the_survivors() {
    let script = "[ $rank = 1 ] && exit 3; until [ -s stderr ]; do sleep 0.02; done; echo survived";
    let job = Launch::script("-n 3 --keep-going", script).run().expect_code(0);
    assert_eq!(job.notices(), ["rank 1 exited with status 3"]);
    assert_eq!(job.text(), "survived\nsurvived\n");
}

#[test]
fn keep_going_without_a_survivor_returns_the_first_failure() {
    let script = "[ $rank = 1 ] && exit 3; until [ -s stderr ]; do sleep 0.02; done; exit 4";
    let job = Launch::script("-n 2 --keep-going", script).run().expect_code(3);
    assert_eq!(job.notices(), ["rank 1 exited with status 3", "rank 0 exited with status 4"]);
}
