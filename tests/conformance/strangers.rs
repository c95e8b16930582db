//! A job's listeners: where they are, and what callers that are no ranks can do to them.

use std::{
    fs,
    io::{Read, Write},
    net::{IpAddr, SocketAddr, TcpStream},
};

use rankwire_transport_api::link::MOST_STRANGERS;

use crate::harness::*;

pub const ESTABLISHED: &str = "01";
const LISTENING: &str = "0A";

/// The local addresses of a process's TCP sockets that are in `state`.
pub fn tcp_sockets_of(id: u32, state: &str) -> Vec<SocketAddr> {
    let descriptors = fs::read_dir(format!("/proc/{id}/fd")).unwrap();
    let targets: Vec<_> =
        descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok()).collect();
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")));
    let rows = tables.iter().flat_map(|table| table.as_ref().unwrap().lines().skip(1));
    let found = rows.filter_map(|row| {
        let fields: Vec<_> = row.split_whitespace().collect();
        let socket = format!("socket:[{}]", fields[9]);
        let is_ours = targets.iter().any(|target| target.as_os_str() == &*socket);
        (fields[3] == state && is_ours).then(|| parse_address(fields[1]))
    });
    found.collect()
}

fn parse_address(text: &str) -> SocketAddr {
    let (words, port) = text.split_once(':').unwrap();
    let word_at = |start| u32::from_str_radix(&words[start..start + 8], 16).unwrap().to_ne_bytes();
    let bytes: Vec<_> = (0..words.len()).step_by(8).flat_map(word_at).collect();
    let ip = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(bytes) => IpAddr::from(bytes),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(&bytes[..]).unwrap()),
    };
    SocketAddr::new(ip, u16::from_str_radix(port, 16).unwrap())
}

/// Waits for the listeners of a process, which must all be on loopback.
fn loopback_listeners(job: &mut Processes, process: usize) -> Vec<SocketAddr> {
    let listeners = job.until(|job| {
        Some(tcp_sockets_of(job.id(process), LISTENING)).filter(|found| !found.is_empty())
    });
    assert!(listeners.iter().all(|address| address.ip().is_loopback()), "{listeners:?}");
    listeners
}

/// Says each wrong thing twice, hanging up after one. Returns the calls that stay open.
fn pester(listener: SocketAddr) -> Vec<TcpStream> {
    let wrong_proof = [&b"RANKWIRE\x02"[..], &[0xFF; 200]].concat();
    let lines = [&b""[..], b"GET / HTTP/1.1\r\n\r\n", b"RANK", b"RANKWIRE\x01", &wrong_proof];
    let call = |bytes: &[u8]| {
        let mut stream = TcpStream::connect(listener).unwrap();
        // The listener may well hang up first.
        let _ = stream.write_all(bytes);
        stream
    };
    drop(call(&pattern(16 * KIB, 0)));
    lines.into_iter().inspect(|bytes| drop(call(bytes))).map(call).collect()
}

fn survives_strangers(transport: Transport) {
    as_rank(async {
        let world = rankwire::init().await?;
        mark(&format!("joined-{}", world.rank()));
        await_mark("pestered");
        assert_eq!(world.allreduce_value(1, Sum).await?, 3);
        world.close().await
    });
    let mut job = Processes::new(3, transport.loopback, Processes::TIME_LIMIT);
    let mut strangers = Vec::new();
    for rank in 0..3 {
        job.start(rank, &[("RANKWIRE_TRANSPORTS", transport.name)]);
        strangers.extend(loopback_listeners(&mut job, rank).into_iter().flat_map(pester));
    }
    for rank in 0..3 {
        job.until(|job| job.is_marked(&format!("joined-{rank}")).then_some(()));
        strangers.extend(loopback_listeners(&mut job, rank).into_iter().flat_map(pester));
    }
    let latecomer = job.start(1, &[]);
    job.expect_error(latecomer, &["[Join]", "already formed"]);
    job.mark("pestered");
    job.expect_success(0..3);
}

#[test]
fn an_ipv4_job_listens_on_loopback_and_survives_strangers() {
    survives_strangers(Transport::SHM);
}

#[test]
fn an_ipv6_job_listens_on_loopback_and_survives_strangers() {
    survives_strangers(Transport::TCP_V6);
}

pub fn sockets_of(id: u32) -> usize {
    let descriptors = fs::read_dir(format!("/proc/{id}/fd")).unwrap();
    let targets = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
}

fn descriptors_of(id: u32) -> usize {
    fs::read_dir(format!("/proc/{id}/fd")).unwrap().count()
}

/// Silent callers that outnumber the cap, which must hold while rank 0 takes every one of them in.
fn besiege(job: &Processes) -> Vec<TcpStream> {
    /// The links and control requests that the job itself may begin meanwhile.
    const OWN: usize = 16;
    let before = descriptors_of(job.id(0));
    let silent: Vec<_> = (0..2 * MOST_STRANGERS).map(|_| call(job.root())).collect();
    // Callers are taken in order, so this one's answer comes after all the others were accepted.
    let mut last = call(job.root());
    last.write_all(&greeting("a guess").0).unwrap();
    last.read_exact(&mut [0]).unwrap();
    let held = descriptors_of(job.id(0)).saturating_sub(before);
    assert!(held <= MOST_STRANGERS + OWN, "{held} descriptors are held for strangers");
    silent
}

#[test]
fn a_listener_holds_few_strangers_and_still_admits_ranks() {
    as_rank(async {
        let world = rankwire::init().await?;
        mark("joined");
        await_mark("besieged");
        assert_eq!(world.allreduce_value(1, Sum).await?, 4);
        world.close().await
    });
    let mut job = Processes::of(4);
    job.start(0, &[]);
    loopback_listeners(&mut job, 0);
    let _while_forming = besiege(&job);
    for rank in 1..4 {
        job.start(rank, &[]);
    }
    job.until(|job| job.is_marked("joined").then_some(()));
    let _once_formed = besiege(&job);
    job.mark("besieged");
    job.expect_success(0..4);
}
