//! `RANKWIRE_ENCRYPT`: what it hides, and that it is never left out in silence.

use std::io::{ErrorKind::WouldBlock, Read};

use rankwire_core::{join::observe, settings::Variables};
use sha2::{Digest, Sha256};
use socket2::{Domain, Socket, Type};

use crate::harness::*;

const ENCRYPT: (&str, &str) = ("RANKWIRE_ENCRYPT", "1");
const JOB: &str = "the-name-of-this-job";
const OTHER_JOB: &str = "the-name-of-another";
const CHANNEL: &str = "the-name-of-a-channel";
const SHORT: &str = "a short message";
const LONG: &str = "part of a long message";
const REDUCED: &str = "part of a collective";

/// As `rankwire status` does, knowing only the address and the secret.
async fn look_into_the_job() -> Result<String> {
    let mut variables = Variables::default();
    variables.set("ROOT", std::env::var("RANKWIRE_ROOT").unwrap());
    variables.set("SECRET", Processes::SECRET);
    Ok(format!("{:?}", observe(&variables).await?))
}

#[test]
fn an_encrypted_job_runs_and_can_be_looked_into() {
    as_rank(async {
        let world = rankwire::init().await?;
        assert_eq!(world.allreduce_value(1, Sum).await?, 3);
        assert_says(&look_into_the_job().await?, &[file!()]);
        meet(&world, "looked");
        world.close().await
    });
    let mut job = Processes::of(3);
    let ranks = [0, 1, 2].map(|rank| job.start(rank, &[ENCRYPT, ("RANKWIRE_JOB", JOB)]));
    job.expect_success(ranks);
}

#[test]
fn ranks_that_differ_in_it_are_both_refused() {
    as_rank(join_and_sum());
    for with in 0..2 {
        let mut job = Processes::of(2);
        job.start(with, &[ENCRYPT]);
        job.start(1 - with, &[]);
        let reason = format!("rank {with} has RANKWIRE_ENCRYPT=1 and rank {} does not", 1 - with);
        (0..2).for_each(|process| job.expect_error(process, &["[Join]", &reason]));
    }
}

#[test]
fn a_rank_of_another_job_that_differs_in_it_is_only_turned_away() {
    as_rank(join_and_sum());
    let (mut job, ours) = (Processes::of(2), [ENCRYPT, ("RANKWIRE_JOB", JOB)]);
    let (first, stray) = (job.start(0, &ours), job.start(1, &[("RANKWIRE_JOB", OTHER_JOB)]));
    job.expect_error(stray, &[JOB, OTHER_JOB]);
    let second = job.start(1, &ours);
    job.expect_success([first, second]);
}

/// Keeps every packet that passes the test hosts' switch.
struct Capture(Socket);

impl Capture {
    fn start() -> Self {
        let everything = i32::from((libc::ETH_P_ALL as u16).to_be());
        let socket = Socket::new(Domain::PACKET, Type::RAW, Some(everything.into())).unwrap();
        socket.set_nonblocking(true).unwrap();
        let (room, descriptor) = (256 * MIB as i32, std::os::fd::AsRawFd::as_raw_fd(&socket));
        // SAFETY: the option takes an int, which `room` is.
        let status = unsafe {
            let room = (&raw const room).cast();
            libc::setsockopt(descriptor, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, room, 4)
        };
        assert_eq!(status, 0);
        Self(socket)
    }

    fn finish(mut self) -> Vec<u8> {
        let (mut all, mut packet) = (Vec::new(), vec![0; 256 * KIB]);
        loop {
            match self.0.read(&mut packet) {
                Ok(len) => all.extend_from_slice(&packet[..len]),
                Err(error) if error.kind() == WouldBlock => return all,
                Err(error) => panic!("{error}"),
            }
        }
    }
}

async fn say_everything(between_hosts: &str) -> Result<()> {
    let world = rankwire::init().await?;
    let ((tx, rx), rank) = (world.channel::<[u8]>(CHANNEL)?, world.rank());
    for message in [SHORT.to_owned(), LONG.repeat(MIB / LONG.len())] {
        tx.send((rank + 1) % 4, message.as_bytes()).await?;
        assert!(rx.recv_from((rank + 3) % 4).await? == message.as_bytes());
    }
    world.allreduce(&mut REDUCED.repeat(10_000).into_bytes(), Max).await?;
    assert_eq!(world.route(rank ^ 1).await?.transport(), between_hosts);
    assert_eq!(world.route(rank ^ 2).await?.transport(), "shm");
    if rank == 1 {
        // Rank 0 consults every rank for this.
        assert_says(&look_into_the_job().await?, &[file!(), "host0", "host1"]);
    }
    meet(&world, "looked");
    world.close().await
}

/// The markers that can be found on the wire, and those that cannot.
fn eavesdrop(network: &Network, encrypt: &str) -> [Vec<&'static str>; 2] {
    let (capture, mut job) = (Capture::start(), Processes::of(4));
    let start = |job: &mut Processes, rank, name| {
        network.start_rank(
            job,
            rank % 2,
            rank,
            &[],
            &[(ENCRYPT.0, encrypt), ("RANKWIRE_JOB", name)],
        )
    };
    // A refusal tells both jobs' names.
    let (first, stray) = (start(&mut job, 0, JOB), start(&mut job, 1, OTHER_JOB));
    job.expect_error(stray, &[JOB, OTHER_JOB]);
    let others = [1, 2, 3].map(|rank| start(&mut job, rank, JOB));
    job.expect_success([first].into_iter().chain(others));

    let seen = capture.finish();
    assert!(seen.len() > 4 * MIB, "only {} bytes were captured", seen.len());
    let has =
        |marker: &[u8]| seen.windows(marker.len()).any(|run| run[0] == marker[0] && run == marker);
    let hash = Sha256::digest(JOB);
    let texts = [JOB, OTHER_JOB, CHANNEL, SHORT, LONG, REDUCED, file!(), "\0host0", "\0host1"];
    let markers = texts.map(|text| (text, text.as_bytes())).into_iter();
    let mut verdicts = [Vec::new(), Vec::new()];
    for (name, marker) in markers.chain([("the hash of the job's name", &hash[..])]) {
        verdicts[usize::from(!has(marker))].push(name);
    }
    verdicts
}

#[test]
#[ignore = "needs root and network namespaces"]
fn a_capture_shows_every_marker_without_it_and_none_with_it() {
    as_rank(async {
        say_everything(if std::env::var(ENCRYPT.0).unwrap() == "1" { "quic" } else { "tcp" }).await
    });
    Network::of(2, |network| {
        let [_, hidden] = eavesdrop(network, "0");
        assert!(hidden.is_empty(), "the control run does not show {hidden:?}");
        let [found, _] = eavesdrop(network, "1");
        assert!(found.is_empty(), "in the clear: {found:?}");
    });
}

#[test]
#[ignore = "needs root, network namespaces and nftables"]
fn without_quic_between_two_machines_there_is_no_falling_back_to_tcp() {
    as_rank(join_and_sum());
    Network::of(2, |network| {
        let mut job = network.start(&[0, 1], &[ENCRYPT, ("RANKWIRE_TRANSPORTS", "shm,tcp")]);
        (0..2).for_each(|process| job.expect_error(process, &["[Transport]", ENCRYPT.0, "quic"]));

        network.drop_packets("meta l4proto udp");
        let mut job = network.start(&[0, 1], &[ENCRYPT]);
        let phrases = ["[Transport]", ENCRYPT.0, "UDP to 10.77.0.", "no answer", "RANKWIRE_PORTS"];
        (0..2).for_each(|process| job.expect_error(process, &phrases));
    });
}
