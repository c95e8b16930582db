//! Whole lines, nothing lost, and the two streams apart.

use std::fs::File;
use std::io::{self, Read};

use crate::harness::{Launch, process_status};

#[test]
fn fragments_are_joined_into_whole_lines_in_order() {
    let script = r#"for i in $(seq 200); do
        printf "$rank "; printf "$rank " >&2; printf "out "; printf "err " >&2; echo $i; echo $i >&2
    done"#;
    let job = Launch::script("-n 4", script).run().expect_code(0);
    for (text, word) in [(job.text(), "out"), (&job.stderr, "err")] {
        assert_eq!(text.lines().count(), 800);
        for rank in 0..4 {
            let lines: Vec<_> =
                text.lines().filter(|line| line.starts_with(&format!("{rank} "))).collect();
            assert_eq!(lines, (1..=200).map(|i| format!("{rank} {word} {i}")).collect::<Vec<_>>());
        }
    }
}

#[test]
fn a_line_stays_whole_while_another_rank_prints() {
    let script = r#"case $rank in
        0) printf 'first half, '; touch begun; until [ -s stdout ]; do sleep 0.02; done; echo second half;;
        1) await begun; echo between;;
    esac"#;
    assert_eq!(
        Launch::script("-n 2", script).run().expect_code(0).text(),
        "between\nfirst half, second half\n"
    );
}

#[test]
fn very_long_lines_stay_whole_in_bounded_memory() {
    const LENGTH: usize = 48 << 20;
    let script = format!(
        "echo $PPID > agent; head -c {LENGTH} /dev/zero | tr '\\0' $rank; echo; echo > printed$rank; await measured"
    );
    let job = Launch::script("-n 2", &script).start();
    job.await_line("printed0");
    job.await_line("printed1");
    for process in [job.pid(), job.await_pid("agent")] {
        let peak_kib: usize =
            process_status(process, "VmHWM").trim_end_matches(" kB").parse().unwrap();
        assert!(peak_kib < 32 << 10, "{peak_kib} KiB");
    }
    job.create("measured");
    let job = job.finish().expect_code(0);
    assert!(
        job.sorted_lines() == ["0".repeat(LENGTH), "1".repeat(LENGTH)],
        "the lines are not whole"
    );
}

#[test]
fn an_unfinished_long_line_does_not_block_the_other_ranks_for_good() {
    let script = r#"case $rank in
        0) head -c 2000000 /dev/zero | tr '\0' x; touch begun; await done; echo;;
        1) await begun; seq 100000; touch done;;
    esac"#;
    let job = Launch::script("-n 2", script).run().expect_code(0);
    assert_eq!(job.text().matches('x').count(), 2_000_000);
    assert!(job.text().lines().filter_map(|line| line.parse::<u32>().ok()).eq(1..=100_000));
}

#[test]
fn invalid_utf8_and_a_missing_final_newline_pass_unchanged() {
    let job = Launch::script("-n 1", r"printf '\377\376\000\r\nend'").run().expect_code(0);
    assert_eq!(job.stdout, b"\xff\xfe\0\r\nend");
}

#[test]
fn unfinished_last_lines_are_not_run_together() {
    let job = Launch::script("-n 3", r#"printf "last $rank""#).run().expect_code(0);
    assert_eq!(job.sorted_lines(), ["last 0", "last 1", "last 2"]);
    let merged = Launch::shell(r#""$0" run -n 1 sh -c 'printf out; printf err >&2' 2>&1"#)
        .run()
        .expect_code(0);
    assert_eq!(merged.sorted_lines(), ["err", "out"]);
}

#[test]
fn labels_appear_when_asked_for() {
    let job = Launch::script("-n 2 --label", r"printf 'a\nb\n'; [ $rank = 0 ] || echo c >&2")
        .run()
        .expect_code(0);
    assert_eq!(job.sorted_lines(), ["[0] a", "[0] b", "[1] a", "[1] b"]);
    assert_eq!(job.stderr, "[1] c\n");
}

#[test]
fn output_of_a_child_that_outlives_its_rank_arrives() {
    let script = "case $rank in 0) (await exited; echo late; touch printed) & ;; 1) touch exited; await printed;; esac";
    assert_eq!(Launch::script("-n 2", script).run().expect_code(0).text(), "late\n");
}

#[test]
fn a_closed_pipe_ends_the_job_quietly() {
    let (mut reader, writer) = io::pipe().unwrap();
    let job = Launch::rankwire("run -n 2 yes").with(|command| command.stdout(writer)).start();
    let reader = std::thread::spawn(move || reader.read_exact(&mut [0; 2]));
    assert_eq!(job.finish().expect_code(141).stderr, "");
    reader.join().unwrap().unwrap();
}

#[test]
fn output_that_cannot_be_written_is_an_error() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    let job = Launch::rankwire("run -n 2 echo lost").with(|command| command.stdout(full)).run();
    job.expect_error(&["cannot write the job's output", "No space left"]);
}

#[test]
fn a_progress_bar_reaches_a_log_file_before_its_line_ends() {
    for bar in [r"\r10%%", r"10%%\r"] {
        let script = format!("printf '{bar}'; until [ -s stdout ]; do sleep 0.02; done; echo done");
        let job = Launch::script("-n 1", &script).run().expect_code(0);
        assert_eq!(job.text(), bar.replace(r"\r", "\r").replace("%%", "%") + "done\n");
    }
}

#[test]
fn each_ranks_output_is_kept_and_a_failed_launch_leaves_it() {
    let script = r#"run() { "$0" run -n 2 --label --output-dir logs/a "$@"; }
        run echo old >/dev/null
        run sh -c 'printf "out $RANKWIRE_RANK"; echo err $RANKWIRE_RANK >&2' >shown 2>&1
        run ./absent 2>/dev/null
        wc -l <shown; cd logs/a; grep '' *"#;
    assert_eq!(
        Launch::shell(script).run().expect_code(0).text().trim_start_matches(['3', '4']),
        "\nrank0.err:err 0\nrank0.out:out 0\nrank1.err:err 1\nrank1.out:out 1\n"
    );
    let launch = Launch::rankwire("run -n 1 --output-dir taken true").write("taken", "");
    launch.run().expect_error(&["taken", "--output-dir"]);
}
