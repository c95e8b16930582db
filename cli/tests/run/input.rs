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
