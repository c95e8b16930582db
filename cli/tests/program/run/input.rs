//! Standard input goes to rank 0 alone.

use std::io::Write;
use std::process::Stdio;
use std::thread;

use crate::harness::Launch;

#[test]
fn rank_0_gets_exactly_the_piped_bytes_and_the_others_none() {
    let bytes: Vec<u8> =
        (0..3_000_000u32).map(|i| (i.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    let script = "if [ $rank = 0 ]; then cat; else wc -c >&2; fi";
    let mut job =
        Launch::script("-n 3", script).with(|command| command.stdin(Stdio::piped())).start();
    let (mut stdin, sent) = (job.child.stdin.take().unwrap(), bytes.clone());
    let writer = thread::spawn(move || stdin.write_all(&sent));
    let job = job.finish().expect_code(0);
    writer.join().unwrap().unwrap();
    assert!(job.stdout == bytes, "the bytes differ");
    assert_eq!(job.stderr, "0\n0\n");
}

#[test]
fn input_that_never_ends_does_not_keep_the_job_alive() {
    Launch::rankwire("run -n 2 true")
        .with(|command| command.stdin(Stdio::piped()))
        .run()
        .expect_code(0);
    Launch::shell(r#"yes | "$0" run -n 2 sleep 0.2"#).run().expect_code(0);
}

#[test]
fn a_loop_over_a_list_of_jobs_keeps_its_list() {
    let jobs = r#"while read -r job; do "$0" run -n 2 sh -c "sleep 0.05; echo $job"; done"#;
    for script in [format!("{jobs} < list"), format!("cat list | {jobs}")] {
        let job = Launch::shell(&script).write("list", "a\nb\nc\n").run().expect_code(0);
        assert_eq!(job.text(), "a\na\nb\nb\nc\nc\n");
    }
}

#[test]
fn another_rank_or_none_may_have_the_input() {
    for (reader, expected) in [("2", ["0 ", "1 ", "2 text"]), ("none", ["0 ", "1 ", "2 "])] {
        let script = format!(
            r#"echo text | "$0" run -n 3 --stdin {reader} sh -c 'echo "$RANKWIRE_RANK $(cat)"'"#
        );
        assert_eq!(Launch::shell(&script).run().expect_code(0).sorted_lines(), expected);
    }
    Launch::rankwire("run -n 2 --stdin 2 true").run().expect_error(&["--stdin names rank 2"]);
}
