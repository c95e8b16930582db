//! Jobs of a user who is not root.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::{env, process, thread};

use crate::harness::{Finished, Launch, RANKWIRE, rank};

/// Runs `script` where that user can reach `./rankwire`, and as `./rank` this test. `$nobody` is a prefix.
fn run(script: &str) -> Finished {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
    fs::copy(RANKWIRE, folder.path().join("rankwire")).unwrap();
    fs::copy(env::current_exe().unwrap(), folder.path().join("rank")).unwrap();
    let test =
        format!("./rank --ignored --nocapture --exact {}", thread::current().name().unwrap());
    let nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups";
    // Writing a program and running it do not mix with other threads' forks, so a shell copies them again.
    let script =
        format!("for file in rank rankwire; do cp $file new; mv new $file; done; {script}");
    Launch::shell(&script)
        .with(|it| it.current_dir(&folder).env("nobody", nobody).env("test", test))
        .run()
}

#[test]
#[ignore = "needs root"]
fn ranks_may_give_up_the_launchers_privileges() {
    let job = run("./rankwire run -n 2 $nobody ./rankwire bench allreduce -b 1M -e 1M");
    assert_eq!(job.expect_code(0).stderr, "");
    let script =
        r#"./rankwire run -n 2 $nobody sh -c '[ $RANKWIRE_RANK = 0 ] || ./rankwire bench barrier'"#;
    assert!(run(script).expect_code(1).stderr.contains("rank 0 has ended without joining"));
}

#[test]
#[ignore = "needs root"]
fn signals_traces_and_logs_work_for_any_user() {
    let script = r#"$nobody ./rankwire run -n 2 --trace t --output-dir logs ./rankwire bench barrier >/dev/null
        grep -c process_name t; grep -c '^# barrier' logs/rank0.out
        $nobody ./rankwire run -n 1 sh -c 'trap "echo warned; exit" USR1; touch ready; while :; do sleep 0.02; done' &
        until [ -e ready ]; do sleep 0.02; done; kill -USR1 $!; wait $!"#;
    assert_eq!(run(script).expect_code(0).text(), "2\n1\nwarned\n");
}

#[test]
#[ignore = "needs root"]
fn many_ranks_that_greet_each_other_at_once_all_share_memory() {
    if let Some(rank) = rank() {
        let work = async {
            let world = rankwire::init().await?;
            let peers = (0..world.size()).filter(|&peer| peer != rank);
            for route in futures_util::future::join_all(peers.map(|peer| world.route(peer))).await {
                assert_eq!(route?.transport(), "shm");
            }
            world.barrier().await?;
            world.close().await
        };
        rankwire::block_on(work).unwrap();
        process::exit(0);
    }
    // The limit is also that of the descriptors which this user has in flight.
    assert_eq!(run("ulimit -n 512; $nobody ./rankwire run -n 96 $test").expect_code(0).stderr, "");
}

#[test]
#[ignore = "needs root and strace"]
fn only_ranks_that_share_memory_let_the_launchers_descendants_trace_them() {
    let script = r#"for transports in shm tcp; do
        RANKWIRE_TRANSPORTS=$transports strace -f -o calls -e trace=prctl -e signal=none \
            ./rankwire run -n 2 sh -c 'echo $PPID > agent; exec ./rankwire bench barrier --iters 1' >/dev/null
        echo $(grep -c PR_SET_PTRACER calls) $(grep -c "PR_SET_PTRACER, $(cat agent)\b" calls)
    done"#;
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or("1".into());
    let expected = if scope.trim() == "1" { "2 2\n0 0\n" } else { "0 0\n0 0\n" };
    assert_eq!(run(script).expect_code(0).text(), expected);
}
