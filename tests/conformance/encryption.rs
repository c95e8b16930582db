//! Encryption between hosts: what it hides, and that it is never left out in silence.

#![cfg_attr(not(target_os = "linux"), allow(unused, reason = "the capture needs Linux"))]

use std::io::{ErrorKind::WouldBlock, Read};

use rankwire_base::settings::Variables;
use rankwire_core::bootstrap::observe;
use socket2::{Domain, Socket, Type};

use crate::{harness::*, rails::add_second_link};

const ENCRYPT: &str = "RANKWIRE_ENCRYPT";
const JOB: &str = "the-name-of-this-job";
const OTHER_JOB: &str = "the-name-of-another";
const CHANNEL: &str = "the-name-of-a-channel";
/// What the route between the hosts must say.
const ROUTE: &str = "CONFORMANCE_ROUTE";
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
fn ranks_of_which_only_one_is_in_the_clear_are_both_refused() {
    as_rank(join_and_sum());
    for without in 0..2 {
        let mut job = Processes::of(2);
        job.start(without, &[(ENCRYPT, "0")]);
        job.start(1 - without, &[]);
        let reason =
            format!("rank {without} has RANKWIRE_ENCRYPT=0 and rank {} does not", 1 - without);
        (0..2).for_each(|process| job.expect_error(process, &["[Join]", &reason]));
    }
}

#[test]
fn a_rank_of_another_job_that_differs_in_it_is_only_turned_away() {
    as_rank(join_and_sum());
    let (mut job, ours) = (Processes::of(2), [(ENCRYPT, "0"), ("RANKWIRE_JOB", JOB)]);
    let (first, stray) = (job.start(0, &ours), job.start(1, &[("RANKWIRE_JOB", OTHER_JOB)]));
    job.expect_error(stray, &[JOB, OTHER_JOB]);
    let second = job.start(1, &ours);
    job.expect_success([first, second]);
}

/// Keeps every packet that passes the test hosts' switch.
#[cfg(target_os = "linux")]
struct Capture(Socket);

#[cfg(target_os = "linux")]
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

#[cfg(target_os = "linux")]
async fn say_everything() -> Result<()> {
    let world = rankwire::init().await?;
    let ((tx, rx), rank) = (world.channel::<[u8]>(CHANNEL)?, world.rank());
    for message in [SHORT.to_owned(), LONG.repeat(4 * MIB / LONG.len())] {
        tx.send((rank + 1) % 4, message.as_bytes()).await?;
        assert!(rx.recv_from((rank + 3) % 4).await? == message.as_bytes());
    }
    world.allreduce(&mut REDUCED.repeat(10_000).into_bytes(), Max).await?;
    let route = world.route(rank ^ 1).await?;
    assert_says(&route, &[&std::env::var(ROUTE).unwrap()]);
    assert_eq!(route.is_in_the_clear(), std::env::var(ENCRYPT).is_ok_and(|value| value == "0"));
    assert_eq!(world.route(rank ^ 2).await?.transport(), "shm");
    if rank == 1 {
        // Rank 0 asks every rank for this.
        assert_says(&look_into_the_job().await?, &[file!(), "host0", "host1"]);
    }
    meet(&world, "looked");
    world.close().await
}

/// The markers that can be found on the wire.
#[cfg(target_os = "linux")]
fn eavesdrop(network: &Network, variables: &[(&str, &str)]) -> Vec<&'static str> {
    let (capture, mut job) = (Capture::start(), Processes::of(4));
    let start = |job: &mut Processes, rank, name| {
        let variables = [variables, &[("RANKWIRE_JOB", name)]].concat();
        network.start_rank(job, rank % 2, rank, &[], &variables)
    };
    // A refusal tells both jobs' names.
    let (first, stray) = (start(&mut job, 0, JOB), start(&mut job, 1, OTHER_JOB));
    job.expect_error(stray, &[JOB, OTHER_JOB]);
    let others = [1, 2, 3].map(|rank| start(&mut job, rank, JOB));
    job.expect_success([first].into_iter().chain(others));

    let seen = capture.finish();
    assert!(seen.len() > 16 * MIB, "only {} bytes were captured", seen.len());
    let has =
        |marker: &[u8]| seen.windows(marker.len()).any(|run| run[0] == marker[0] && run == marker);
    let markers = [JOB, OTHER_JOB, CHANNEL, SHORT, LONG, REDUCED, file!(), "host0", "host1"];
    markers.into_iter().filter(|marker| has(marker.as_bytes())).collect()
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs root and network namespaces"]
fn a_capture_shows_nothing_unless_encryption_is_turned_off() {
    as_rank(say_everything());
    Network::of(2, |network| {
        let control = eavesdrop(network, &[(ENCRYPT, "0"), (ROUTE, "tcp on eth0, not encrypted")]);
        assert_eq!(control, [CHANNEL, SHORT, LONG, REDUCED]);
        let assert_hidden = |variables: &[(&str, &str)]| {
            assert_eq!(eavesdrop(network, variables), [""; 0], "in the clear with {variables:?}");
        };
        assert_hidden(&[(ROUTE, "tcp on eth0, encrypted")]);
        assert_hidden(&[(ENCRYPT, "1"), (ROUTE, "tcp on eth0, encrypted")]);
        #[cfg(feature = "quic")]
        assert_hidden(&[("RANKWIRE_TRANSPORTS", "shm,quic"), (ROUTE, "quic on eth0, encrypted")]);
        add_second_link(network);
        assert_hidden(&[(ROUTE, "tcp on eth0, eth1, encrypted")]);
    });
}
