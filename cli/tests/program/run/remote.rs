//! Jobs on several hosts, through a stand-in for ssh. `tests/launchers` repeats them with the real one.

use rustix::process::{Signal, kill_process};

use crate::harness::Launch;
use crate::run::remote_jobs::Remote;
use crate::run::reports::{Reports, serve_if_rank};

const REMOTE: Remote = Remote(&|| {
    let stand_in = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/program/run/stand-in-ssh");
    Launch::rankwire("run --ssh").with(|command| {
        command.arg(&*shlex::try_quote(stand_in).unwrap()).env("RANKWIRE_INTERFACES", "lo")
    })
});

macro_rules! with_the_stand_in {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            REMOTE.$name();
        }
    )*};
}

with_the_stand_in! {
    words_travel_as_data
    the_secret_is_on_no_command_line
    lines_stay_whole
    input_goes_to_rank_0
    input_that_the_rank_does_not_read_stays
    a_warning_to_every_process_leaves_the_job_running
    a_hosts_leftovers_wait_for_the_other_hosts
    a_failed_rank_is_named_with_its_host
    nothing_is_left
    keeping_going_survives_a_lost_host
    lost_ranks_are_replaced_on_their_hosts
    ctrl_z_stops_every_host
    the_trace_holds_every_hosts_calls
}

fn after_startup(startup: &str) -> Launch {
    REMOTE.script("--hosts h1,h2", "echo $rank").with(|command| command.env("STARTUP", startup))
}

#[test]
fn local_ranks_count_within_each_host() {
    serve_if_rank();
    let reports = Reports::new();
    REMOTE
        .run("--hosts h1,h2:2,h1")
        .with(|command| command.args(reports.rank()))
        .run()
        .expect_code(0);
    let found: Vec<_> = reports.read(4).iter().map(|report| report.local_rank).collect();
    assert_eq!(found, [[0, 0], [0, 0], [1, 1], [1, 1]]);
}

#[test]
fn a_chatty_shell_is_named_once_and_does_no_harm() {
    let job = after_startup("echo Welcome; printf 'to the cluster'").run().expect_code(0);
    assert_eq!(job.sorted_lines(), ["0", "1"]);
    let [notice] = job.notices()[..] else { panic!("{}", job.stderr) };
    assert!(notice.contains("start-up file prints `Welcome to the cluster`"), "{notice}");
}

#[test]
fn a_host_that_fails_to_start_keeps_all_from_starting() {
    for (startup, phrases) in [
        ("exec yes", ["on h2", "prints without end"]),
        ("echo 'rankwire agent 0.0.1'; exit", ["on h2", "version 0.0.1"]),
        ("echo 'account expired' >&2; exit 1", ["on h2", "account expired"]),
    ] {
        let job = after_startup(&format!("if [ $HOST = h2 ]; then {startup}; fi")).start().settle();
        assert_eq!(job.text(), "");
        job.expect_error(&phrases);
    }
}

#[test]
fn a_shell_that_waits_for_input_is_given_up_or_interrupted() {
    let launch =
        after_startup("read answer").with(|command| command.env("RANKWIRE_JOIN_TIMEOUT", "300ms"));
    launch.run().expect_error(&["no answer within 300ms from h1, h2", "waits for input"]);

    let job = after_startup("echo > $LAUNCH_TEST_DIRECTORY/asking; read answer").start();
    job.await_line("asking");
    kill_process(job.pid(), Signal::INT).unwrap();
    job.finish().expect_death_by_ctrl_c();
}

#[test]
fn a_missing_ssh_or_remote_rankwire_is_named() {
    Launch::rankwire("run --hosts h1 --ssh no-such-ssh true")
        .run()
        .expect_error(&["`no-such-ssh`", "--ssh"]);
    REMOTE.run("--hosts h1 --remote-rankwire /no/$such/rankwire true").run().expect_error(&[
        "on h1",
        "/no/$such/rankwire",
        "--remote-rankwire",
    ]);
}

#[test]
fn text_in_the_middle_of_a_connection_ends_the_job() {
    let startup = "(until [ -e $LAUNCH_TEST_DIRECTORY/running ]; do sleep 0.02; done; echo You have mail) & :";
    let job = REMOTE
        .script("--hosts h1", "touch running; exec sleep 600")
        .with(|command| command.env("STARTUP", startup));
    job.run().expect_error(&["lost the connection to h1", "start-up files leave running"]);
}

#[test]
fn logins_are_paced_and_those_that_are_dropped_retried() {
    let startup = r#"cd $LAUNCH_TEST_DIRECTORY; mkdir -p now; touch now/$HOST; ls now | wc -l >> counts; sleep 0.05; rm now/$HOST
        if [ $HOST = n3 ] && mkdir dropped 2>/dev/null; then echo kex_exchange_identification: Connection closed >&2; exit 255; fi"#;
    let launch = REMOTE.script("--hosts n[1-24]", "[ $rank != 0 ] || sort -n counts");
    let job = launch.with(|command| command.env("STARTUP", startup)).run().expect_code(0);
    let counts: Vec<usize> = job.text().lines().map(|line| line.parse().unwrap()).collect();
    assert!(counts.len() == 25 && counts[24] <= 8, "{counts:?}");
}

#[test]
fn a_remote_path_stays_text() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(r"it's $(false) \! rankwire");
    std::os::unix::fs::symlink(crate::harness::RANKWIRE, &path).unwrap();
    let launch = REMOTE.run("--hosts h1 --remote-rankwire");
    launch.with(|command| command.arg(path).arg("true")).run().expect_code(0);
}
