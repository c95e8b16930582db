//! The launcher on a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};

use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};

use crate::harness::{Launch, RANKWIRE, Running, wait_until};

struct Terminal {
    master: File,
    screen: Vec<u8>,
}

impl Terminal {
    /// Runs a shell `script`, in which `$0` is the launcher, with a new controlling terminal.
    fn start(script: &str) -> (Self, Running) {
        let master =
            pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        pty::unlockpt(&master).unwrap();
        rustix::io::ioctl_fionbio(&master, true).unwrap();
        let path = pty::ptsname(&master, Vec::new()).unwrap();
        let slave = || {
            rustix::fs::open(&path, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())
                .unwrap()
        };
        let launch = Launch::new("setsid").with(|command| {
            command
                .args(["--ctty", "bash", "-c", script, RANKWIRE])
                .stdin(slave())
                .stdout(slave())
                .stderr(slave())
        });
        (Self { master: master.into(), screen: Vec::new() }, launch.start())
    }

    #[track_caller]
    fn await_text(&mut self, text: &str) {
        wait_until(&format!("{text:?} on the terminal"), || {
            // Reading always ends in an error: no more for now, or the other side has closed.
            let _ = self.master.read_to_end(&mut self.screen);
            String::from_utf8_lossy(&self.screen).contains(text)
        });
    }

    fn type_text(&mut self, text: &str) {
        self.master.write_all(text.as_bytes()).unwrap();
    }
}

#[test]
fn lines_are_labelled_only_where_they_reach_the_terminal() {
    let script =
        r#""$0" run -n 2 sh -c 'echo plain; echo terminal=$RANKWIRE_TERMINAL >&2' > stdout"#;
    let (mut terminal, job) = Terminal::start(script);
    terminal.await_text("[0] terminal=1\r\n");
    terminal.await_text("[1] terminal=1\r\n");
    assert_eq!(job.finish().expect_code(0).text(), "plain\nplain\n");
}

#[test]
fn a_ranks_two_streams_reach_the_terminal_in_the_order_of_writing() {
    let script = r#""$0" run -n 1 sh -c 'for i in $(seq 100); do echo err $i >&2; echo out $i; done'; echo end"#;
    let (mut terminal, job) = Terminal::start(script);
    terminal.await_text("end\r\n");
    job.finish().expect_code(0);
    let lines: String = (1..=100).map(|i| format!("[0] err {i}\r\n[0] out {i}\r\n")).collect();
    assert_eq!(String::from_utf8_lossy(&terminal.screen), lines + "end\r\n");
}

#[test]
fn an_unfinished_progress_bar_is_not_overtaken() {
    let script = r#""$0" run -n 1 sh -c 'printf "\r99%%" >&2; echo " done"; read go'"#;
    let (mut terminal, job) = Terminal::start(script);
    terminal.await_text("done\r\n");
    assert_eq!(String::from_utf8_lossy(&terminal.screen), "[0] \r99% done\r\n");
    terminal.type_text("\n");
    job.finish().expect_code(0);
}

#[test]
fn a_progress_bar_shows_before_its_line_ends() {
    let script =
        r#""$0" run -n 1 sh -c 'printf "\r10%%" >&2; read go; printf "\r99%%" >&2; read go'"#;
    let (mut terminal, job) = Terminal::start(script);
    for step in ["\r10%", "\r99%"] {
        terminal.await_text(step);
        terminal.type_text("\n");
    }
    job.finish().expect_code(0);
}

#[test]
fn rank_0_prompts_and_reads_from_the_terminal() {
    let script =
        r#""$0" run -n 2 sh -c '[ $RANKWIRE_RANK = 0 ] && printf "name? "; echo "<$(cat)>"'"#;
    let (mut terminal, job) = Terminal::start(script);
    terminal.await_text("[1] <>");
    terminal.await_text("[0] name? ");
    terminal.type_text("Ada\n\x04");
    terminal.await_text("<Ada>");
    job.finish().expect_code(0);
}

#[test]
fn a_job_in_the_background_is_not_stopped_by_reading_the_terminal() {
    let (mut terminal, job) =
        Terminal::start(r#"set -m; "$0" run -n 1 sleep 0.3 & wait $!; echo "status $?""#);
    terminal.await_text("status 0");
    job.finish().expect_code(0);
}

#[test]
fn typing_ctrl_c_twice_kills_ranks_that_ignore_it() {
    let (mut terminal, job) =
        Terminal::start(r#"exec "$0" run -n 1 sh -c 'trap "" INT TERM; echo ready; sleep 600'"#);
    terminal.await_text("ready");
    terminal.type_text("\x03");
    terminal.await_text("waiting up to 30s for rank 0");
    terminal.type_text("\x03");
    terminal.await_text("killing the job on another signal 2");
    job.finish().expect_death_by_ctrl_c();
}

#[test]
fn ctrl_c_ends_a_shells_loop_of_jobs() {
    let script = r#"for job in 1 2; do "$0" run -n 2 sh -c "echo job $job; sleep 600"; done"#;
    let (mut terminal, job) = Terminal::start(script);
    terminal.await_text("job 1");
    terminal.type_text("\x03");
    job.finish().expect_death_by_ctrl_c();
}

#[test]
fn what_is_typed_ahead_stays_for_the_shell() {
    let script = r#""$0" run -n 1 sh -c 'echo ready; until [ -e go ]; do sleep 0.02; done'; read next; echo "<$next>""#;
    let (mut terminal, job) = Terminal::start(script);
    terminal.type_text("ls\n");
    terminal.await_text("ready");
    job.create("go");
    terminal.await_text("<ls>");
    job.finish().expect_code(0);
}

#[test]
fn ctrl_c_goes_to_a_debugger_that_has_the_input() {
    let script = r#"exec "$0" run -n 2 --wrap 1=env --stdin 1 sh -c '
        trap "echo interrupted $RANKWIRE_RANK; touch go" INT; echo ready $RANKWIRE_RANK
        until [ -e go ]; do sleep 0.02; done'"#;
    let (mut terminal, job) = Terminal::start(script);
    terminal.await_text("ready 1");
    terminal.type_text("\x03");
    terminal.await_text("interrupted 1");
    job.finish().expect_code(0);
}

#[test]
fn ctrl_c_ends_a_job_whose_first_rank_is_wrapped() {
    let script = r#"exec "$0" run -n 2 --wrap 0=env sh -c 'trap "" INT; echo ready $RANKWIRE_RANK; sleep 1'"#;
    let (mut terminal, job) = Terminal::start(script);
    terminal.await_text("ready 0");
    terminal.type_text("\x03");
    job.finish().expect_death_by_ctrl_c();
}

#[test]
fn a_rank_that_reads_the_terminal_stops_a_job_that_is_sent_to_the_background() {
    let script = r#"set -m; "$0" run -n 1 sh -c 'echo ready; read name; echo "<$name>"'
        bg; until [ -n "$(jobs -s)" ]; do sleep 0.02; done; echo halted; fg"#;
    let (mut terminal, job) = Terminal::start(script);
    terminal.await_text("ready");
    terminal.type_text("\x1a");
    terminal.await_text("halted");
    terminal.type_text("Ada\n");
    terminal.await_text("<Ada>");
    job.finish().expect_code(0);
}
