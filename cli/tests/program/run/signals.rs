//! Signals reach the ranks, whatever the launcher has inherited and a program has set up.

use std::os::unix::process::CommandExt;
use std::{fs, mem, ptr};

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Launch, RANKWIRE, Running, rank, wait_until};
use crate::run::ranks::job;

fn send(process: Pid, signal: i32) {
    // SAFETY: the call takes no memory.
    assert_eq!(unsafe { libc::kill(process.as_raw_pid(), signal) }, 0);
}

fn await_notice(job: &Running, text: &str) {
    wait_until(text, || fs::read_to_string(job.path("stderr")).unwrap().contains(text));
}

/// As a careless parent leaves them: all blocked, and all ignored.
fn with_every_signal_shut_out(launch: Launch) -> Launch {
    let shut_out = || {
        // SAFETY: these are system calls on a set that is initialised first.
        unsafe {
            let mut all = mem::zeroed();
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_BLOCK, &all, ptr::null_mut());
            (1..=64).for_each(|signal| _ = libc::signal(signal, libc::SIG_IGN));
        }
        Ok(())
    };
    // SAFETY: the hook neither allocates nor locks.
    launch.with(|command| unsafe { command.pre_exec(shut_out) })
}

#[test]
fn every_rank_gets_every_signal_that_does_not_end_the_job() {
    use libc::*;
    let signals = [
        SIGUSR1,
        SIGUSR2,
        SIGALRM,
        SIGXCPU,
        SIGABRT,
        SIGPWR,
        SIGVTALRM,
        SIGPROF,
        SIGIO,
        SIGURG,
        SIGWINCH,
        SIGCONT,
        SIGRTMIN(),
        SIGRTMAX(),
    ];
    let traps =
        signals.map(|signal| format!("trap 'echo > got$rank.{signal}' {signal}; ")).concat();
    // The helper must not die of them.
    let script =
        format!("{traps} sleep 600 & echo > ready$rank; await done; kill $! && echo alive");
    for change in [|launch| launch, with_every_signal_shut_out] {
        let job = change(Launch::script("-n 2", &script)).start();
        job.await_line("ready0");
        job.await_line("ready1");
        for signal in signals {
            self::send(job.pid(), signal);
            (0..2).for_each(|rank| drop(job.await_line(&format!("got{rank}.{signal}"))));
        }
        job.create("done");
        assert_eq!(job.finish().expect_code(0).text(), "alive\nalive\n");
    }
}

#[test]
fn a_signal_reaches_the_program_inside_a_script_and_spares_the_script() {
    let script =
        r#"sh -c "trap 'exit 0' USR1; echo > ready; while :; do sleep 0.02; done"; echo after $?"#;
    let job = Launch::script("-n 1", script).start();
    job.await_line("ready");
    send(job.pid(), libc::SIGUSR1);
    assert_eq!(job.finish().expect_code(0).text(), "after 0\n");
}

#[test]
fn a_rank_that_does_not_expect_the_signal_is_named() {
    let job = Launch::script("-n 1", "echo > ready; exec sleep 600").start();
    job.await_line("ready");
    send(job.pid(), libc::SIGUSR2);
    assert_eq!(
        job.finish().expect_code(140).notices(),
        ["rank 0 was killed by signal 12 (SIGUSR2)"]
    );
}

#[test]
fn a_job_ends_and_is_ended_whatever_the_launcher_has_inherited() {
    with_every_signal_shut_out(Launch::script("-n 2", "exit 3")).run().expect_code(3);
    with_every_signal_shut_out(Launch::rankwire("doctor -n 2")).run().expect_code(0);
    let job =
        with_every_signal_shut_out(Launch::script("-n 1", "echo > ready; exec sleep 600")).start();
    job.await_line("ready");
    kill_process(job.pid(), Signal::TERM).unwrap();
    assert_eq!(job.finish().expect_code(143).notices().len(), 1);
}

const CHECKPOINT: &str = "trap 'await go; echo saved; exit' TERM; echo > ready; sleep 600 & wait";

#[test]
fn a_long_checkpoint_finishes_though_timeout_signals_twice() {
    let launch = Launch::new("timeout").with(|command| {
        let script =
            CHECKPOINT.replace("await go", "trap : TERM; until [ -e go ]; do sleep 0.02; done");
        command.args(["600", RANKWIRE, "run", "-n", "1", "sh", "-c", &script])
    });
    let job = launch.start();
    job.await_line("ready");
    send(job.pid(), libc::SIGALRM);
    await_notice(&job, "waiting up to 30s for rank 0");
    job.create("go");
    assert_eq!(job.finish().expect_code(124).text(), "saved\n");
}

#[test]
fn a_second_signal_kills() {
    let job = Launch::script("-n 1 --grace 10min", CHECKPOINT).start();
    job.await_line("ready");
    kill_process(job.pid(), Signal::TERM).unwrap();
    await_notice(&job, "waiting up to 600s");
    kill_process(job.pid(), Signal::TERM).unwrap();
    assert_eq!(job.finish().expect_code(143).text(), "");
}

#[test]
fn no_thread_of_the_library_takes_a_signal_that_the_program_blocks() {
    let launch = job("-n 2", async |world| {
        let _running = world.spawn_actor("echo", crate::run::ranks::Echo)?;
        world.barrier().await?;
        let threads = fs::read_dir("/proc/self/task")?.flatten();
        let statuses =
            threads.filter_map(|thread| fs::read_to_string(thread.path().join("status")).ok());
        let ours: Vec<_> =
            statuses.filter(|status| status.starts_with("Name:\trankwire")).collect();
        assert_eq!(ours.len(), 2, "rank {:?}", rank());
        for status in ours {
            let blocked = status.lines().find_map(|line| line.strip_prefix("SigBlk:\t")).unwrap();
            let blocked = u64::from_str_radix(blocked, 16).unwrap();
            for signal in
                [libc::SIGINT, libc::SIGTERM, libc::SIGUSR1, libc::SIGCHLD, libc::SIGRTMAX()]
            {
                assert_eq!(blocked >> (signal - 1) & 1, 1, "signal {signal}");
            }
        }
        Ok(())
    });
    launch.run().expect_code(0);
}

#[test]
fn a_signal_spares_a_script_that_has_an_exit_trap() {
    let script = r#"exec bash -c 'trap "echo tidied" EXIT
        perl -e "\$SIG{USR1} = sub { exit }; system q(echo > ready); sleep 600"; echo after $?'"#;
    let job = Launch::script("-n 1", script).start();
    job.await_line("ready");
    send(job.pid(), libc::SIGUSR1);
    assert_eq!(job.finish().expect_code(0).text(), "after 0\ntidied\n");
}

#[test]
fn a_job_under_nohup_in_a_script_outlives_ctrl_c() {
    let script = r#"nohup "$0" run -n 1 sh -c 'touch ready; until [ -e go ]; do sleep 0.02; done' &
        until [ -e ready ]; do sleep 0.02; done; kill -INT $!; touch go; wait $!"#;
    Launch::shell(script).run().expect_code(0);
}
