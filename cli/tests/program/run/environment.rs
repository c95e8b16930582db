//! What a rank is started with.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use rustix::process::getpid;
use rustix::thread::sched_getaffinity;

use crate::harness::{Launch, process_status};

const AWKWARD: [&[u8]; 9] = [
    b"two words",
    b"'single' \"double\"",
    b"$(touch x) `y` $HOME",
    b"a\nb\n",
    b"\xff\xfe",
    b"",
    b"--help",
    b"--",
    b"-n",
];

#[test]
fn arguments_arrive_as_identical_bytes() {
    let launch = Launch::rankwire(r"run -n 1 printf %s\0");
    let job =
        launch.with(|command| command.args(AWKWARD.map(OsStr::from_bytes))).run().expect_code(0);
    assert_eq!(job.stdout, AWKWARD.map(|word| [word, b"\0"].concat()).concat());
}

#[test]
fn variables_arrive_as_identical_bytes() {
    for value in AWKWARD {
        let launch = Launch::rankwire("run -n 1 printenv -0 AWKWARD");
        let job = launch
            .with(|command| command.env("AWKWARD", OsStr::from_bytes(value)))
            .run()
            .expect_code(0);
        assert_eq!(job.stdout, [value, b"\0"].concat());
    }
}

#[test]
fn ranks_share_a_fresh_identity_that_replaces_an_inherited_one() {
    let script = "echo $rank $RANKWIRE_SIZE ${RANKWIRE_TERMINAL-no} $RANKWIRE_SECRET $RANKWIRE_JOB $RANKWIRE_LAUNCHER";
    let inherited = ["RANK", "SIZE", "TERMINAL", "SECRET", "JOB", "LAUNCHER"]
        .map(|name| (format!("RANKWIRE_{name}"), "9"));
    let mut tokens = HashSet::new();
    for _ in 0..2 {
        let job = Launch::script("-n 2", script)
            .with(|command| command.envs(inherited.clone()))
            .run()
            .expect_code(0);
        let lines = job.sorted_lines();
        let shared = lines[0].strip_prefix("0 2 no ").unwrap();
        assert_eq!(lines[1], format!("1 2 no {shared}"));
        let secret = shared.split(' ').next().unwrap();
        assert!(secret.len() == 64 && secret.bytes().all(|byte| byte.is_ascii_hexdigit()));
        tokens.extend(shared.split(' ').map(str::to_owned));
    }
    assert_eq!(tokens.len(), 6);
}

#[test]
fn ranks_inherit_no_stray_descriptor() {
    let job = Launch::shell(r#""$0" run -n 2 sh -c 'ls /proc/$$/fd; true' 7</dev/null"#)
        .run()
        .expect_code(0);
    assert_eq!(job.sorted_lines(), ["0", "0", "1", "1", "2", "2"]);
}

#[test]
fn many_ranks_start_under_a_low_soft_limit_and_inherit_it() {
    let script = r#"ulimit -Sn 64; "$0" run -n 256 sh -c 'echo $RANKWIRE_RANK $(ulimit -Sn)'"#;
    let mut expected: Vec<_> = (0..256).map(|rank| format!("{rank} 64")).collect();
    expected.sort();
    assert_eq!(Launch::shell(script).run().expect_code(0).sorted_lines(), expected);
}

/// Each rank's list of CPUs, in the kernel's notation.
fn allowed_cpus(options: &str) -> Vec<String> {
    let job = Launch::rankwire(&format!("run {options} grep Cpus_allowed_list /proc/self/status"))
        .run()
        .expect_code(0);
    job.text().lines().map(|line| line.split_whitespace().last().unwrap().to_owned()).collect()
}

#[test]
fn ranks_get_cores_of_their_own_where_there_are_enough() {
    let cpus = sched_getaffinity(None).unwrap().count() as usize;
    let all = process_status(getpid(), "Cpus_allowed_list");

    let single_cpus: HashSet<usize> =
        allowed_cpus(&format!("-n {cpus}")).iter().flat_map(|cpu| cpu.parse()).collect();
    assert_eq!(single_cpus.len(), cpus);
    assert_eq!(allowed_cpus("-n 1"), [&*all]);
    assert_eq!(allowed_cpus(&format!("-n {cpus} --bind none")), vec![&*all; cpus]);
    assert_eq!(allowed_cpus(&format!("-n {}", cpus + 1)), vec![&*all; cpus + 1]);
}
