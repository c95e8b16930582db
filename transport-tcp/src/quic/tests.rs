use std::{
    collections::VecDeque,
    net::{SocketAddr, UdpSocket},
    time::Duration,
};

use rankwire_transport_api::{
    link::{Link, Sent},
    roster::{Host, Member, Roster},
    settings::Variables,
    stream::Stream,
};
use tokio::time::{self, Instant};

use super::*;
use crate::tests::{MESSAGE, PIPE, TIME_LIMIT, header_of, number_of, sockets};

const KEY: [u8; 32] = [1; 32];

fn pair(rank: usize, key: [u8; 32]) -> Pair {
    let (mut variables, address) = (Variables::default(), "127.0.0.1:1".parse().unwrap());
    variables.set("RANK", rank);
    variables.set("SIZE", 2);
    variables.set("ROOT", address);
    variables.set("PEER_TIMEOUT", "4s");
    let host = Host {
        name: "host".into(),
        identity: "host".into(),
        addresses: Vec::new(),
        system: rankwire_transport_api::os::System::OWN,
    };
    let member = Member { host: 0, listener: address, shares_memory: false, ranks_per_core: 1 };
    let roster = Roster {
        instance: 0,
        verify: false,
        algorithm: None,
        hosts: vec![host].into(),
        members: vec![member; 2].into(),
        first_size: 2,
    };
    Pair {
        settings: Arc::new(Settings::new(&variables).unwrap()),
        roster: Arc::new(roster),
        peer: 1 - rank,
        is_dialer: rank == 0,
        local: address,
        remote: address,
        key,
        encrypts: false,
    }
}

async fn link(ranks: &[Quic; 2], keys: [[u8; 32]; 2]) -> io::Result<[Box<dyn Link>; 2]> {
    link_through(ranks, keys, None).await
}

/// With a `relay`, the dialer is told that port in place of the listener's.
async fn link_through(
    ranks: &[Quic; 2],
    keys: [[u8; 32]; 2],
    relay: Option<u16>,
) -> io::Result<[Box<dyn Link>; 2]> {
    let (mut setups, mut heard) =
        ([0, 1].map(|end| ranks[end].setup(&pair(end, keys[end]))), vec![]);
    for turn in 0..setups[0].turns() {
        heard = setups[turn % 2].turn(turn, heard).await?;
        if let (1, Some(port)) = (turn, relay) {
            heard = port.to_le_bytes().into();
        }
    }
    let ([near, far], (one, other)) = (setups, sockets());
    Ok([near.finish(Stream::new(one, None)?)?, far.finish(Stream::new(other, None)?)?])
}

async fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        match attempt() {
            Some(found) => return found,
            None => assert!(start.elapsed() < TIME_LIMIT),
        }
        time::sleep(Duration::from_millis(1)).await;
    }
}

async fn next_number(link: &mut dyn Link) -> usize {
    let arrival = until(|| link.peek().unwrap()).await;
    assert_eq!(link.read_into(&mut vec![0; arrival.remaining]).unwrap(), arrival.remaining);
    number_of(arrival.header)
}

#[tokio::test]
async fn a_small_frame_passes_the_bulk_that_fills_the_link() {
    let [mut near, mut far] = link(&Default::default(), [KEY; 2]).await.unwrap();
    // Nothing else runs meanwhile, so nothing is acknowledged.
    let is_taken =
        |&number: &usize| near.send(header_of(PIPE, number), &[], &[7; 100_000]) != Sent::Full;
    let bulk = (0..100).take_while(is_taken).count();
    assert!((3..20).contains(&bulk), "a new link buffered {bulk} frames");
    assert_eq!(near.send(header_of(MESSAGE, bulk), &[], &[1]), Sent::Accepted(1));
    let mut order = Vec::new();
    for _ in 0..=bulk {
        until(|| {
            near.flush();
            far.peek().unwrap()
        })
        .await;
        order.push(next_number(&mut *far).await);
    }
    assert_ne!(order.last(), Some(&bulk));
    order.retain(|&number| number != bulk);
    assert_eq!(order, Vec::from_iter(0..bulk));
}

#[tokio::test]
async fn the_end_of_the_lifeline_follows_the_last_frame() {
    let [mut near, mut far] = link(&Default::default(), [KEY; 2]).await.unwrap();
    assert_eq!(near.send(header_of(MESSAGE, 5), &[], &[1]), Sent::Accepted(1));
    drop(near);
    time::sleep(Duration::from_millis(20)).await;
    assert_eq!(next_number(&mut *far).await, 5);
    assert_eq!(until(|| far.peek().err()).await.kind(), io::ErrorKind::UnexpectedEof);
}

#[tokio::test]
async fn ends_with_different_keys_are_not_linked_and_can_try_again() {
    let ranks = Default::default();
    let error = link(&ranks, [KEY, [2; 32]]).await.err().unwrap().to_string();
    assert!(error.contains("UDP to 127.0.0.1:") && error.contains("RANKWIRE_PORTS"), "{error}");
    link(&ranks, [KEY; 2]).await.unwrap();
}

/// The ticket travels in the clear, so it must not be what admits anyone.
#[tokio::test]
async fn the_ticket_without_the_key_fails_the_handshake() {
    let ends = [0, 1].map(|end| Quic::default().endpoint(&pair(end, KEY)).unwrap());
    let (address, ticket) = (ends[1].lock().socket.address, config::ticket(&KEY));
    ends[1].lock().reserve(ticket, config::server(&KEY, address).unwrap(), address.ip());
    let mut client = config::client(&[2; 32], address).unwrap();
    client.initial_dst_cid_provider(Arc::new(move || ticket));
    let near = ends[0].lock().connect(client, address.ip(), address).unwrap();
    let ended = || Some(ends[0].lock().connection(near)?.ended.as_ref()?.to_string());
    let error = until(ended).await;
    assert!(error.contains("UnknownIssuer"), "{error}");
    let far = ends[1].lock().release(ticket).unwrap();
    assert!(!ends[1].lock().connection(far).unwrap().is_established);
}

#[tokio::test]
async fn strangers_get_no_answer_and_do_no_harm() {
    let ranks = Default::default();
    let [mut near, mut far] = link(&ranks, [KEY; 2]).await.unwrap();
    let address = ranks[1].endpoint(&pair(1, KEY)).unwrap().lock().socket.address;
    assert!(address.ip().is_loopback());
    let (stranger, mut random) =
        (UdpSocket::bind("127.0.0.1:0").unwrap(), fastrand::Rng::with_seed(1));
    for number in 0..500 {
        let len = random.choice([0, 1, 6, 30, 1200, 1300]).unwrap();
        let mut datagram: Vec<_> = (0..len).map(|_| random.u8(..)).collect();
        // Some look like a client's first packet, of this version or of one that calls for an answer.
        let start = [0xC0, 0, 0, 0, random.u8(1..3), random.choice([0, 8, 16, 21]).unwrap()];
        if len >= start.len() && random.bool() {
            datagram[..start.len()].copy_from_slice(&start);
        }
        stranger.send_to(&datagram, address).unwrap();
        assert_eq!(near.send(header_of(MESSAGE, number), &[], &[1]), Sent::Accepted(1));
        assert_eq!(next_number(&mut *far).await, number);
    }
    stranger.set_nonblocking(true).unwrap();
    assert_eq!(stranger.recv(&mut [0; 1500]).unwrap_err().kind(), io::ErrorKind::WouldBlock);
}

/// Passes datagrams between two ends after a delay. Returns once it holds `enough` bytes at a time.
async fn delay(relay: tokio::net::UdpSocket, ends: [SocketAddr; 2], enough: usize) {
    const ONE_WAY: Duration = Duration::from_millis(150);
    let (mut travelling, mut held) = (VecDeque::<(Instant, SocketAddr, Vec<u8>)>::new(), 0);
    let mut room = vec![0; 1 << 16];
    while held < enough {
        let due = travelling.front().map_or(Instant::now() + TIME_LIMIT, |first| first.0);
        tokio::select! {
            Ok((len, from)) = relay.recv_from(&mut room) => {
                let to = ends[usize::from(from == ends[0])];
                travelling.push_back((Instant::now() + ONE_WAY, to, room[..len].to_vec()));
                held += len;
            }
            () = time::sleep_until(due) => {
                while let Some((_, to, bytes)) = travelling.pop_front_if(|first| first.0 <= due) {
                    held -= relay.send_to(&bytes, to).await.unwrap();
                }
            }
        }
    }
}

#[tokio::test]
#[ignore = "takes seconds, and needs net.core.rmem_max of some MiB"]
async fn a_long_link_is_filled_beyond_the_usual_windows() {
    let ranks = <[Quic; 2]>::default();
    let ends =
        [0, 1].map(|end| ranks[end].endpoint(&pair(end, KEY)).unwrap().lock().socket.address);
    let relay = tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap();
    socket2::SockRef::from(&relay).set_recv_buffer_size(socket::BUFFER).unwrap();
    let port = relay.local_addr().unwrap().port();
    let sending = async {
        let [mut near, mut far] = link_through(&ranks, [KEY; 2], Some(port)).await.unwrap();
        let mut bytes = vec![0; 1 << 17];
        let flow = || {
            while near.send(header_of(PIPE, 0), &[], &bytes) != Sent::Full {}
            while far.peek().unwrap().is_some() {
                far.read_into(&mut bytes).unwrap();
            }
            None::<()>
        };
        until(flow).await
    };
    // quinn's default window for a stream is 1.25 MB.
    tokio::select! {
        () = delay(relay, ends, 4 << 20) => {}
        () = sending => unreachable!("it sends until the time limit"),
    }
}
