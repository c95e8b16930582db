//! However a job ends, no process and no file is left.

use std::os::unix::process::ExitStatusExt;
use std::{fs, io};

use rustix::process::{Signal, kill_process, kill_process_group};

use crate::harness::{Finished, Launch, Running, process_status, wait_until};

/// Ranks that ignore polite signals, each with a child, a child in its own session, and an orphan.
const STUBBORN: &str = r#"trap '' INT TERM HUP
    sleep 600 & setsid sleep 600 & (setsid sleep 600 &)
    echo $PPID > agent$rank; wait"#;

fn start_stubborn_job() -> Running {
    let job = Launch::script("-n 2 --grace 300ms", STUBBORN)
        .with(|command| command.env("TMPDIR", ".").env("HOME", "."))
        .start();
    job.await_line("agent0");
    job.await_line("agent1");
    wait_until("the launcher, the agent, two ranks and their children", || {
        job.processes().len() == 10
    });
    job
}

fn await_nothing_left(job: Running) -> Finished {
    wait_until("the end of all processes", || job.processes().is_empty());
    let mut files: Vec<_> =
        fs::read_dir(job.path("")).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    files.sort();
    assert_eq!(files, ["agent0", "agent1", "stderr", "stdout"]);
    job.finish()
}

#[test]
fn ctrl_c_leaves_nothing() {
    let job = start_stubborn_job();
    kill_process_group(job.pid(), Signal::INT).unwrap();
    let job = await_nothing_left(job).expect_death_by_ctrl_c();
    let [ending, killing] = job.notices()[..] else { panic!("{}", job.stderr) };
    assert_eq!(ending, "ending the job on signal 2 (SIGINT)");
    assert!(
        killing.starts_with("killing rank 0 (process ") && killing.contains("--grace"),
        "{killing}"
    );
}

#[test]
fn sigterm_leaves_no_process_by_the_time_the_launcher_exits() {
    let job = start_stubborn_job();
    kill_process(job.pid(), Signal::TERM).unwrap();
    job.finish().expect_code(143);
}

#[test]
fn sigkill_of_the_launcher_or_its_group_leaves_nothing() {
    for kill in [kill_process, kill_process_group] {
        let job = start_stubborn_job();
        kill(job.pid(), Signal::KILL).unwrap();
        assert_eq!(await_nothing_left(job).status.signal(), Some(9));
    }
}

#[test]
fn sigkill_of_the_agent_leaves_nothing() {
    let job = start_stubborn_job();
    kill_process(job.await_pid("agent0"), Signal::KILL).unwrap();
    await_nothing_left(job).expect_error(&["agent", "SIGKILL"]);
}

#[test]
fn cleaning_up_after_the_agent_spares_the_launchers_earlier_children() {
    let script = r#"sleep 600 & echo $! > bystander; exec "$0" run -n 1 sh -c 'kill -KILL $PPID; sleep 600'"#;
    let mut job = Launch::shell(script).start();
    wait_until("the launcher's exit", || job.child.try_wait().unwrap().is_some());
    assert_eq!(job.processes(), [job.await_pid("bystander")]);
}

#[test]
fn ranks_die_when_launcher_and_agent_are_killed_together() {
    let job = Launch::script("-n 1", "echo $PPID > agent; exec sleep 600").start();
    let both = [job.pid(), job.await_pid("agent")];
    for signal in [Signal::STOP, Signal::KILL] {
        both.iter().for_each(|&process| kill_process(process, signal).unwrap());
    }
    wait_until("the end of all processes", || job.processes().is_empty());
}

#[test]
fn what_a_rank_leaves_running_finishes_or_fails_the_job() {
    let script = "(until grep -q 'left running' stderr; do sleep 0.05; done; echo compressed) &";
    assert_eq!(Launch::script("-n 1", script).run().expect_code(0).text(), "compressed\n");
    let job = Launch::script("-n 2 --grace 200ms", "setsid sleep 600 &").run();
    job.expect_error(&["`sleep 600` (process ", "unfinished", "--grace"]);
}

#[test]
fn ranks_get_the_launchers_signal_and_time_to_act_on_it() {
    let script = "trap 'echo saved; exit' INT; echo > ready; while :; do sleep 0.02; done";
    let job = Launch::script("-n 1", script).start();
    job.await_line("ready");
    kill_process(job.pid(), Signal::INT).unwrap();
    assert_eq!(job.finish().expect_death_by_ctrl_c().text(), "saved\n");
}

#[test]
fn a_signal_ends_the_launcher_while_nobody_reads_its_output() {
    let (_reader, writer) = io::pipe().unwrap();
    let script = "yes | head -c 1000000; echo > flooded; yes";
    let job = Launch::script("-n 1", script).with(|command| command.stdout(writer)).start();
    job.await_line("flooded");
    kill_process(job.pid(), Signal::TERM).unwrap();
    job.finish().expect_code(143);
}

#[test]
fn a_hangup_is_ignored_under_nohup() {
    let job =
        Launch::shell(r#"exec nohup "$0" run -n 1 sh -c 'echo > ready; exec sleep 600'"#).start();
    job.await_line("ready");
    kill_process(job.pid(), Signal::HUP).unwrap();
    kill_process(job.pid(), Signal::TSTP).unwrap();
    wait_until("the launcher to stop", || process_status(job.pid(), "State").starts_with('T'));
    kill_process(job.pid(), Signal::TERM).unwrap();
    kill_process(job.pid(), Signal::CONT).unwrap();
    job.finish().expect_code(143);
}

#[test]
fn ctrl_z_stops_the_ranks_until_the_launcher_continues() {
    let job = Launch::script("-n 1", "echo $$ > rank; exec sleep 600").start();
    let both = [job.pid(), job.await_pid("rank")];
    let is_stopped = |&process: &_| process_status(process, "State").starts_with('T');
    kill_process(job.pid(), Signal::TSTP).unwrap();
    wait_until("both to stop", || both.iter().all(is_stopped));
    kill_process(job.pid(), Signal::CONT).unwrap();
    wait_until("both to continue", || !both.iter().any(is_stopped));
    kill_process(job.pid(), Signal::TERM).unwrap();
    job.finish().expect_code(143);
}
