//! The connection of `RANKWIRE_LAUNCHER`. The ranks are these same tests.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::process::exit;
use std::time::Duration;
use std::{env, fs, thread};

use crate::harness::{Launch, rank, wait_until};

fn connect(text: &str) -> UnixStream {
    let address = SocketAddr::from_abstract_name(env::var("RANKWIRE_LAUNCHER").unwrap()).unwrap();
    let mut stream = UnixStream::connect_addr(&address).unwrap();
    stream.write_all(text.as_bytes()).unwrap();
    stream
}

/// Rank 0 blames rank 1 and exits with 1. Rank 1 returns from here once that exit has been seen.
fn fail_rank_0_first(rank: usize) {
    if rank == 0 {
        wait_until("rank 1", || fs::exists("ready").unwrap());
        fs::write("pid.new", std::process::id().to_string()).unwrap();
        fs::rename("pid.new", "pid").unwrap();
        let _connection = connect("rank 0\nblames 1\n");
        exit(1);
    }
    fs::write("ready", "").unwrap();
    let is_reaped = |pid| !fs::exists(format!("/proc/{pid}")).unwrap_or(true);
    wait_until("rank 0's exit", || fs::read_to_string("pid").is_ok_and(is_reaped));
}

#[test]
fn the_blamed_rank_is_named_first_though_it_exits_last() {
    if let Some(rank) = rank() {
        fail_rank_0_first(rank);
        exit(3);
    }
    let job = Launch::test_as_ranks(
        "-n 2",
        "run::blame::the_blamed_rank_is_named_first_though_it_exits_last",
    )
    .run();
    assert_eq!(
        job.expect_code(3).notices(),
        [
            "rank 1 exited with status 3",
            "rank 0 exited with status 1, after a call failed because of rank 1"
        ]
    );
}

#[test]
fn a_blamed_rank_that_lives_on_is_stopped() {
    if let Some(rank) = rank() {
        fail_rank_0_first(rank);
        thread::sleep(Duration::from_secs(600));
    }
    let job =
        Launch::test_as_ranks("-n 2", "run::blame::a_blamed_rank_that_lives_on_is_stopped").run();
    assert_eq!(
        job.expect_code(1).notices(),
        ["rank 0 exited with status 1, after a call failed because of rank 1"]
    );
}

#[test]
fn keep_going_fails_if_a_survivor_does() {
    match rank() {
        Some(2) => exit(0),
        Some(rank) => {
            fail_rank_0_first(rank);
            exit(3);
        }
        None => Launch::test_as_ranks(
            "-n 3 --keep-going",
            "run::blame::keep_going_fails_if_a_survivor_does",
        ),
    }
    .run()
    .expect_code(3);
}

#[test]
fn the_connection_stays_open_whatever_a_rank_writes() {
    if rank().is_some() {
        let mut first = connect(&format!(
            "rank 0\nblames 99\nblames x\nblames 0\n{}\n",
            "noise".repeat(100_000)
        ));
        first.shutdown(Shutdown::Write).unwrap();
        first.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        // Each new connection makes the agent look for abandoned ones.
        for _ in 0..3 {
            let _another = connect("blames 0\nrank 7\n");
            assert_eq!(first.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        }
        exit(5);
    }
    let job = Launch::test_as_ranks(
        "-n 1",
        "run::blame::the_connection_stays_open_whatever_a_rank_writes",
    )
    .run();
    assert_eq!(job.expect_code(5).notices(), ["rank 0 exited with status 5"]);
}
