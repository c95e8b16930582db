//! Forming a job, and refusing the processes that do not belong in it.

use std::{
    fs,
    net::{TcpListener, TcpStream},
    thread,
    time::Duration,
};

use rankwire_core::protocol::PROTOCOL_VERSION;

use crate::harness::*;

#[test]
fn rank_zero_may_start_last() {
    as_rank(async {
        mark(&format!("started-{}", std::env::var("RANKWIRE_RANK").unwrap()));
        join_and_sum().await
    });
    let mut job = Processes::of(3);
    for rank in [2, 1] {
        job.start(rank, &[]);
        job.until(|job| job.is_marked(&format!("started-{rank}")).then_some(()));
    }
    thread::sleep(Duration::from_millis(300));
    job.start(0, &[]);
    job.expect_success(0..3);
}

#[test]
fn twenty_jobs_start_at_once() {
    as_rank(join_and_sum());
    let mut jobs: Vec<_> = (0..20).map(|_| Processes::of(3)).collect();
    for rank in [1, 0, 2] {
        for job in &mut jobs {
            job.start(rank, &[]);
        }
    }
    jobs.iter_mut().for_each(|job| job.expect_success(0..3));
}

#[test]
fn a_busy_port_fails_at_once_by_number() {
    as_rank(join_and_sum());
    let mut job = Processes::of(2);
    let busy = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = busy.local_addr().unwrap();
    let port = address.port().to_string();
    let root = job.start(0, &[("RANKWIRE_ROOT", &address.to_string())]);
    job.expect_error(root, &["[Join]", &port]);
    let other = job.start(1, &[("RANKWIRE_PORTS", &port)]);
    job.expect_error(other, &["[Join]", "RANKWIRE_PORTS", &port]);
}

#[test]
fn two_claimants_of_a_rank_are_both_named() {
    as_rank(join_and_sum());
    let mut job = Processes::of(3);
    let processes = [0, 1, 1].map(|rank| job.start(rank, &[]));
    let [first, second] = [1, 2].map(|process| format!("process {} ", job.id(process)));
    for process in processes {
        job.expect_error(process, &["[Join]", "rank 1", &first, &second]);
    }
}

#[test]
fn a_second_rank_zero_fails_and_the_job_forms() {
    as_rank(join_and_sum());
    let mut job = Processes::of(2);
    let first = job.start(0, &[]);
    job.until(|job| TcpStream::connect(job.root()).ok());
    let (second, port) = (job.start(0, &[]), job.root().port().to_string());
    job.expect_error(second, &["[Join]", &port]);
    let other = job.start(1, &[]);
    job.expect_success([first, other]);
}

#[test]
fn another_size_is_named_with_both_values() {
    as_rank(join_and_sum());
    let mut job = Processes::of(2);
    for process in [job.start(0, &[]), job.start(1, &[("RANKWIRE_SIZE", "5")])] {
        job.expect_error(process, &["[Join]", "RANKWIRE_SIZE=5", "has 2"]);
    }
}

#[test]
fn another_secret_or_attempt_is_refused_and_the_job_forms() {
    as_rank(join_and_sum());
    let (mut job, attempt) = (Processes::of(2), ("RANKWIRE_JOB", "second-try"));
    let root = job.start(0, &[attempt]);
    let outsider = job.start(1, &[attempt, ("RANKWIRE_SECRET", "hunter2")]);
    let file = job.folder().join("rankwire").join("secret");
    let remedy = ["different secrets", "RANKWIRE_SECRET", file.to_str().unwrap()];
    job.expect_error(outsider, &[&["[Join]"][..], &remedy].concat());
    job.until(|job| job.output(root).contains("turned a caller away").then_some(()));
    assert_says(&job.output(root), &remedy);
    assert!(!job.output(outsider).contains("hunter2"));
    let stale = job.start(1, &[("RANKWIRE_JOB", "first-try")]);
    job.expect_error(stale, &["[Join]", "first-try", "second-try"]);
    let member = job.start(1, &[attempt]);
    job.expect_success([root, member]);
}

/// Plays a later release by hand, which also pins the greeting that all versions must share.
#[test]
fn another_protocol_version_is_named_with_both_values() {
    as_rank(join_and_sum());
    let mut job = Processes::of(2);
    let root = job.start(0, &[]);
    job.until(|job| TcpStream::connect(job.root()).ok());
    let _later = Member::of(job.root(), 999, 1);
    job.expect_error(root, &["[Join]", "version 999", &format!("this rank {PROTOCOL_VERSION}")]);
}

#[test]
fn ranks_that_never_start_are_listed() {
    as_rank(join_and_sum());
    let mut job = Processes::of(4);
    let waiting = job.start(2, &[]);
    let root = job.start(0, &[("RANKWIRE_JOIN_TIMEOUT", "3s")]);
    for process in [root, waiting] {
        job.expect_error(process, &["[Join]", "missing ranks 1, 3", "RANKWIRE_JOIN_TIMEOUT"]);
    }
}

#[test]
fn a_root_that_never_starts_is_named() {
    as_rank(join_and_sum());
    let mut job = Processes::of(2);
    let (alone, root) = (job.start(1, &[("RANKWIRE_JOIN_TIMEOUT", "200ms")]), job.root());
    job.expect_error(alone, &["[Join]", "rank 0", &root.to_string()]);
}

#[test]
fn without_a_secret_the_ranks_share_a_private_file() {
    as_rank(join_and_sum());
    let (mut job, unset) = (Processes::of(4), [("RANKWIRE_SECRET", "")]);
    let ranks = [0, 1, 2, 3].map(|rank| job.start(rank, &unset));
    job.expect_success(ranks);
    let file = job.folder().join("rankwire").join("secret");
    assert!(rankwire_base::os::is_private(&file).unwrap());
    #[cfg(unix)]
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&fs::metadata(&file).unwrap()) & 0o777, 0o600);
    assert_eq!(fs::read_dir(file.parent().unwrap()).unwrap().count(), 1);

    open_to_all(&file);
    let exposed = job.start(0, &unset);
    job.expect_error(
        exposed,
        &["[Join]", file.to_str().unwrap(), if cfg!(windows) { "icacls" } else { "chmod" }],
    );
}

/// The TCP connections that a process has open.
#[cfg(target_os = "linux")]
fn connections_of(id: u32) -> usize {
    crate::strangers::tcp_sockets_of(id, crate::strangers::ESTABLISHED).len()
}

#[cfg(target_os = "linux")]
#[test]
fn rank_zero_holds_few_of_the_ranks_that_wait() {
    const SIZE: usize = 4 * rankwire_core::bootstrap::tree::FAN_OUT;
    as_rank(join_and_sum());
    let mut job = Processes::of(SIZE);
    for rank in 0..SIZE - 1 {
        job.start(rank, &[]);
    }
    job.until(|job| {
        let all_wait = (1..SIZE - 1).all(|rank| connections_of(job.id(rank)) > 0);
        (all_wait && connections_of(job.id(0)) == rankwire_core::bootstrap::tree::FAN_OUT)
            .then_some(())
    });
    job.start(SIZE - 1, &[]);
    job.expect_success(0..SIZE);
}

/// The new attempt has the same root, secret and name, so only its instance tells it apart.
#[cfg(target_os = "linux")]
#[test]
fn a_rank_of_an_earlier_attempt_that_wakes_up_is_refused() {
    as_rank(async {
        let world = rankwire::init().await?;
        let (tx, rx) = world.channel::<u8>("news")?;
        if std::env::var_os("EARLIER").is_none() {
            mark("restarted");
            await_mark("ended-2");
            assert_waits(&mut Box::pin(rx.recv())).await;
            assert_eq!(world.allreduce_value(1, Sum).await?, 4);
            return world.close().await;
        }
        if world.rank() != 2 {
            await_mark("stopped");
            die();
        }
        signal(std::process::id(), SIGSTOP);
        let outcome = tx.send(0, &1).await.and(rx.recv_from(0).await);
        assert_fails(outcome, ErrorKind::PeerLost, Some(0));
        Ok(())
    });
    let mut job = Processes::of(4);
    let [first, second, sleeper, fourth] =
        [0, 1, 2, 3].map(|rank| job.start(rank, &[("EARLIER", "1")]));
    job.until(|job| is_stopped(job.id(sleeper)).then_some(()));
    job.mark("stopped");
    job.expect([first, second, fourth].map(|process| (process, Ending::KILLED)));
    let restarted = [0, 1, 2, 3].map(|rank| job.start(rank, &[]));
    job.until(|job| job.is_marked("restarted").then_some(()));
    signal(job.id(sleeper), SIGCONT);
    job.expect_success(restarted.into_iter().chain([sleeper]));
}
