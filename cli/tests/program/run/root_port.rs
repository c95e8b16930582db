//! The reserved port of `RANKWIRE_ROOT`.

use std::collections::HashSet;
use std::env;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use rankwire_base::os::System;

use crate::harness::{Launch, Running, rank, wait_until};

/// Rank 0 listens, with `SO_REUSEADDR` as the standard library does, and greets rank 1.
fn meet_at_root(rank: usize) {
    let (root, job) = (env::var("RANKWIRE_ROOT").unwrap(), env::var("RANKWIRE_JOB").unwrap());
    if rank == 0 {
        let listener = TcpListener::bind(root).unwrap();
        listener.accept().unwrap().0.write_all(job.as_bytes()).unwrap();
    } else {
        let mut greeting = String::new();
        wait_until("rank 0", || {
            TcpStream::connect(&root).and_then(|mut to| to.read_to_string(&mut greeting)).is_ok()
        });
        assert_eq!(greeting, job);
    }
}

fn holding_job(ports: &str) -> Launch {
    Launch::script("-n 1", "echo $RANKWIRE_ROOT; exec sleep 600")
        .with(|command| command.env("RANKWIRE_PORTS", ports))
}

fn root_of(job: &Running) -> SocketAddr {
    job.await_line("stdout").parse().unwrap()
}

#[test]
fn twenty_jobs_at_once_each_meet_at_their_own_root() {
    if let Some(rank) = rank() {
        return meet_at_root(rank);
    }
    let name = "run::root_port::twenty_jobs_at_once_each_meet_at_their_own_root";
    let jobs: Vec<_> = (0..20).map(|_| Launch::test_as_ranks("-n 2", name).start()).collect();
    for job in jobs {
        assert_eq!(job.finish().expect_code(0).text().matches("1 passed").count(), 2);
    }
}

#[test]
fn concurrent_jobs_hold_different_loopback_ports() {
    // A port that is not held must not be ephemeral, or any listener may be given it.
    let usual = if System::OWN == System::Linux { 1..=65535 } else { 1024..=32767 };
    for (setting, range) in [("", usual), ("21000-21099", 21000..=21099)] {
        let jobs: Vec<_> = (0..20).map(|_| holding_job(setting).start()).collect();
        let roots: HashSet<_> = jobs.iter().map(root_of).collect();
        assert_eq!(roots.len(), 20);
        assert!(
            roots.iter().all(|root| root.ip().is_loopback() && range.contains(&root.port())),
            "{roots:?}"
        );
    }
}

#[test]
fn one_named_port_serves_jobs_in_quick_succession() {
    if let Some(rank) = rank() {
        return meet_at_root(rank);
    }
    let probe = Launch::rankwire("run -n 1 printenv RANKWIRE_ROOT");
    let probe =
        probe.with(|command| command.env("RANKWIRE_PORTS", "21100-21199")).run().expect_code(0);
    let port = probe.text().trim().parse::<SocketAddr>().unwrap().port().to_string();
    for _ in 0..2 {
        let job = Launch::test_as_ranks(
            "-n 2",
            "run::root_port::one_named_port_serves_jobs_in_quick_succession",
        );
        let job = job.with(|command| command.env("RANKWIRE_PORTS", &port)).run().expect_code(0);
        assert_eq!(job.text().matches("1 passed").count(), 2);
    }
}

#[test]
fn a_busy_port_fails_by_number() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let other_job = holding_job("21200-21299").start();
    for port in [listener.local_addr().unwrap().port(), root_of(&other_job).port()] {
        holding_job(&port.to_string())
            .run()
            .expect_error(&[&format!("RANKWIRE_PORTS={port}"), "in use"]);
    }
}

#[test]
fn a_rank_of_another_job_leaves_a_reserved_port_alone() {
    let other_job = holding_job("21500-21599").start();
    let root = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut rank = Launch::rankwire("bench barrier");
    rank.command.envs([("RANKWIRE_RANK", "1"), ("RANKWIRE_SIZE", "2"), ("RANKWIRE_SECRET", "s")]);
    rank.command.env("RANKWIRE_ROOT", root.local_addr().unwrap().to_string());
    rank.command.env("RANKWIRE_PORTS", root_of(&other_job).port().to_string());
    rank.run().expect_error(&["cannot listen", "Widen RANKWIRE_PORTS"]);
}

#[test]
fn a_bad_range_names_the_variable() {
    for setting in ["many", "0", "9-3", "1-70000", "5-"] {
        holding_job(setting).run().expect_error(&["RANKWIRE_PORTS", setting, "40000-40100"]);
    }
}
