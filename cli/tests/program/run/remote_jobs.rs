//! What must hold of jobs on the hosts `h1` and `h2`, whether their ssh is a stand-in or real.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::process::{Signal, kill_process, kill_process_group};
use serde_json::Value;

use crate::harness::{Launch, RANKWIRE, Running, process_status, wait_until};

/// Makes `rankwire run` with the options that reach the hosts.
pub struct Remote<'a>(pub &'a dyn Fn() -> Launch);

impl Remote<'_> {
    pub fn run(&self, words: &str) -> Launch {
        self.0().with(|command| command.args(words.split_whitespace()))
    }

    pub fn script(&self, options: &str, script: &str) -> Launch {
        let script = format!("rank=$RANKWIRE_RANK; {script}");
        self.run(options).with(|command| command.args(["sh", "-c", &script]))
    }

    pub fn words_travel_as_data(&self) {
        let awkward: [&[u8]; 7] = [
            b"two words",
            b"'a' \"b\" \\",
            b"$(touch x) `y` $HOME; *",
            b"a\nb\n",
            b"\xff\xfe",
            b"",
            b"--",
        ];
        let script = r#"[ $rank = 0 ] || printf '%s\0' "$V0" "$V1" "$V2" "$V3" "$V4" "${V5-unset}" "$V6" \
            "$GIVEN" "${KEPT_HERE-unset}" "$RANKWIRE_BUFFER" "$0" "$@""#;
        let mut launch = self.run("--hosts h1,h2 -x GIVEN=a=b");
        for (index, value) in awkward.into_iter().enumerate() {
            launch
                .command
                .env(format!("V{index}"), OsStr::from_bytes(value))
                .args(["-x", &format!("V{index}")]);
        }
        launch.command.env("KEPT_HERE", "1").env("RANKWIRE_BUFFER", "1MiB");
        launch
            .command
            .args(["sh", "-c", &format!("rank=$RANKWIRE_RANK; {script}")])
            .args(awkward.map(OsStr::from_bytes));
        let expected = [&awkward[..], &[b"a=b", b"unset", b"1MiB"], &awkward].concat();
        let expected: Vec<u8> =
            expected.iter().flat_map(|word| [word, &b"\0"[..]].concat()).collect();
        assert_eq!(launch.run().expect_code(0).stdout, expected);
    }

    pub fn the_secret_is_on_no_command_line(&self) {
        let job = self
            .script("--hosts h1,h2", "echo $RANKWIRE_SECRET > secret$rank; exec sleep 600")
            .start();
        let secret = job.await_line("secret0");
        assert_eq!((secret.len(), &secret), (64, &job.await_line("secret1")));
        for process in job.processes() {
            let words =
                fs::read(format!("/proc/{}/cmdline", process.as_raw_nonzero())).unwrap_or_default();
            assert!(!String::from_utf8_lossy(&words).contains(&secret));
        }
        kill_process(job.pid(), Signal::TERM).unwrap();
        job.finish().expect_code(143);
    }

    pub fn lines_stay_whole(&self) {
        const LONG: usize = 6 << 20;
        let script = format!(
            r#"printf "frag"; printf "err" >&2; printf "ment $rank\n"; echo "or $rank" >&2
            touch ready$rank; until [ -e ready0 ] && [ -e ready1 ]; do sleep 0.01; done
            head -c {LONG} /dev/zero | tr '\0' $rank; printf '\n\377 last'"#
        );
        let job = self.script("--hosts h1,h2", &script).run().expect_code(0);
        let mut lines: Vec<_> = job.stdout.split(|&byte| byte == b'\n').collect();
        lines.sort_unstable();
        let [zeros, ones] = [b'0', b'1'].map(|digit| vec![digit; LONG]);
        let expected: [&[u8]; 6] =
            [&zeros, &ones, b"fragment 0", b"fragment 1", b"\xff last", b"\xff last"];
        assert!(
            lines == expected,
            "lengths: {:?}",
            lines.iter().map(|line| line.len()).collect::<Vec<_>>()
        );
        assert!(
            ["error 0\nerror 1\n", "error 1\nerror 0\n"].contains(&&*job.stderr),
            "{}",
            job.stderr
        );
    }

    pub fn input_goes_to_rank_0(&self) {
        let input: Vec<u8> =
            (0..300_000u32).map(|index| (index % 251) as u8).chain(*b"\n~.\n").collect();
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, &input).unwrap();
        let launch = self.script("--hosts h1,localhost,h2", "[ $rank = 0 ] && exec cat; wc -c >&2");
        let job =
            launch.with(|command| command.stdin(File::open(&file).unwrap())).run().expect_code(0);
        assert!(job.stdout == input);
        assert_eq!(job.stderr, "0\n0\n");
    }

    pub fn input_that_the_rank_does_not_read_stays(&self) {
        let launcher = self.run("--hosts h1,h2 --stdin 1").command;
        for feed in ["exec < list; jobs", "cat list | jobs"] {
            let script = format!(
                r#"jobs() {{ "${{run[@]}}" true; "${{run[@]}}" sh -c 'read -r line; echo $line'; cat; }}; run=("$@"); {feed}"#
            );
            let shell = Launch::shell(&script).write("list", "first\nsecond\n");
            let job =
                shell.with(|it| it.arg(RANKWIRE).args(launcher.get_args())).run().expect_code(0);
            assert!(
                ["\nfirst\nsecond\n", "first\n\nsecond\n"].contains(&job.text()),
                "{:?}",
                job.text()
            );
        }
    }

    pub fn a_warning_to_every_process_leaves_the_job_running(&self) {
        let script = "trap 'echo > warned$rank' USR1; trap 'sleep 0.3; echo saved; exit' TERM
            echo > ready$rank; while :; do sleep 0.02; done 2>/dev/null";
        let job = self.script("--hosts h1,h2", script).start();
        job.await_line("ready0");
        job.await_line("ready1");
        let ours = || {
            job.processes().into_iter().filter(|&process| {
                let name = fs::read_to_string(format!("/proc/{}/comm", process.as_raw_nonzero()));
                name.is_ok_and(|name| name != "sleep\n")
            })
        };
        ours().for_each(|process| _ = kill_process(process, Signal::USR1));
        job.await_line("warned0");
        job.await_line("warned1");
        kill_process(job.pid(), Signal::TERM).unwrap();
        assert_eq!(job.finish().expect_code(143).text(), "saved\nsaved\n");
    }

    pub fn a_hosts_leftovers_wait_for_the_other_hosts(&self) {
        let script = "if [ $rank = 0 ]; then sleep 1.5; touch done; else (until [ -e done ]; do sleep 0.02; done; echo late) & fi";
        let job = self.script("--hosts h1,h2 --grace 1s", script).run().expect_code(0);
        assert_eq!(job.text(), "late\n");
    }

    pub fn a_failed_rank_is_named_with_its_host(&self) {
        for (end, code, notice) in [
            ("exit 3", 3, "rank 1 on h2 exited with status 3"),
            ("kill -SEGV $$", 139, "rank 1 on h2 was killed by signal 11 (SIGSEGV)"),
        ] {
            let script = format!("ulimit -c 0; [ $rank = 0 ] && exec sleep 600; {end}");
            assert_eq!(
                self.script("--hosts h1,h2", &script).run().expect_code(code).notices(),
                [notice]
            );
        }
    }

    /// Ranks that ignore polite signals, each with a child, a child in its own session, and an orphan.
    fn start_stubborn_job(&self) -> Running {
        let script = r#"trap '' INT TERM HUP; sleep 600 & setsid sleep 600 & (setsid sleep 600 &)
            echo $PPID > agent$rank; wait"#;
        let job =
            self.script("--hosts h1,h2 --grace 300ms --trace trace -x TMPDIR=.", script).start();
        job.await_line("agent0");
        job.await_line("agent1");
        job
    }

    pub fn nothing_is_left(&self) {
        for victim in ["terminal", "launcher", "agent"] {
            let job = self.start_stubborn_job();
            match victim {
                "terminal" => kill_process_group(job.pid(), Signal::INT),
                "launcher" => kill_process(job.pid(), Signal::KILL),
                _ => kill_process(job.await_pid("agent1"), Signal::KILL),
            }
            .unwrap();
            wait_until("the end of all processes", || job.processes().is_empty());
            let mut files: Vec<_> =
                fs::read_dir(job.path("")).unwrap().map(|file| file.unwrap().file_name()).collect();
            files.sort();
            // Only a launcher that is killed leaves its trace unfinished.
            let traces = files.split_off(4);
            assert_eq!(files, ["agent0", "agent1", "stderr", "stdout"]);
            let extensions: Vec<_> =
                traces.iter().map(|name| Path::new(name).extension()).collect();
            match victim {
                "terminal" => assert_eq!(traces, ["trace"]),
                "launcher" => assert_eq!(extensions, [Some("partial".as_ref())]),
                _ => assert!(traces.is_empty(), "{traces:?}"),
            }
            match victim {
                "terminal" => drop(job.finish().expect_death_by_ctrl_c()),
                "launcher" => assert_eq!(job.finish().status.code(), None),
                _ => {
                    let job = job.finish().expect_code(1);
                    let last = job.notices().pop().unwrap();
                    assert!(
                        last.contains("lost the connection to h2") && last.contains("SIGKILL"),
                        "{last}"
                    );
                }
            }
        }
    }

    pub fn keeping_going_survives_a_lost_host(&self) {
        let script = "[ $rank = 1 ] && kill -KILL $PPID && exec sleep 600
            until grep -q 'is lost' stderr; do sleep 0.02; done; echo survived";
        let job = self.script("--hosts h1,h2 --keep-going", script).run().expect_code(0);
        assert_eq!((job.text(), job.notices()[1]), ("survived\n", "rank 1 on h2 is lost"));
    }

    pub fn lost_ranks_are_replaced_on_their_hosts(&self) {
        let name = "run::respawn::every_first_rank_and_then_a_replacement_is_replaced";
        let launch = self.run("--hosts h1:2,h2 --respawn 4").with(|command| {
            command.arg(std::env::current_exe().unwrap()).args(["--exact", name, "--nocapture"])
        });
        super::respawn::expect_whole(launch, [4, 5, 6]);
    }

    pub fn ctrl_z_stops_every_host(&self) {
        let job = self.script("--hosts h1,h2", "echo $$ > rank$rank; exec sleep 600").start();
        let all = [job.pid(), job.await_pid("rank0"), job.await_pid("rank1")];
        let is_stopped = |&process: &_| process_status(process, "State").starts_with('T');
        kill_process(job.pid(), Signal::TSTP).unwrap();
        wait_until("all to stop", || all.iter().all(is_stopped));
        kill_process(job.pid(), Signal::CONT).unwrap();
        wait_until("all to continue", || !all.iter().any(is_stopped));
        kill_process(job.pid(), Signal::TERM).unwrap();
        job.finish().expect_code(143);
    }

    pub fn the_trace_holds_every_hosts_calls(&self) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("trace.json");
        let launch = self.run("--hosts h1,localhost,h2 --bind none --trace").with(|command| {
            command.arg(&path).args([RANKWIRE, "bench", "allreduce", "-b", "8", "-e", "8"])
        });
        launch.run().expect_code(0);
        let events: Vec<Value> = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
        let calls = |rank: usize| {
            events
                .iter()
                .filter(|event| event["pid"] == rank && event["name"] == "allreduce")
                .count()
        };
        assert!(calls(1) > 0);
        assert_eq!([calls(0), calls(2)], [calls(1); 2]);
    }
}
