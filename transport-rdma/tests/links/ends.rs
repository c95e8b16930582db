//! Making a link, and driving both its ends.

use std::{
    future::poll_fn,
    io,
    net::{TcpListener, TcpStream},
    sync::Arc,
    task::Poll,
    time::Duration,
};

use rankwire_transport_api::{
    frame::Header,
    link::{Link, Pair, Sent, Transport},
    roster::{Host, Member, Roster},
    settings::{Settings, Variables},
    stream::Stream,
};
use rankwire_transport_rdma::Rdma;
use tokio::{runtime, time};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const ONE_RAIL: [&str; 2] = ["rxe0", "rxe1"];
pub const TWO_RAILS: [&str; 2] = ["rxe0,rxe2", "rxe1,rxe3"];

/// Runs a test. Its ends only ever park, so a lost wake-up runs into the time limit.
pub fn run(test: impl Future<Output = ()>) {
    let runtime = runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        tokio::select! {
            biased;
            () = time::sleep(Duration::from_secs(120)) => panic!("the test ran past its time limit"),
            () = test => {}
        }
    });
}

pub fn settings(rank: usize, size: usize, devices: &str) -> Settings {
    let mut variables = Variables::default();
    variables.set("RANK", rank);
    variables.set("SIZE", size);
    variables.set("RDMA_DEVICES", devices);
    Settings::new(&variables).unwrap()
}

pub fn pair(rank: usize, size: usize, devices: &str) -> Pair {
    let address = "127.0.0.1:1".parse().unwrap();
    let member = Member { host: 0, listener: address, shares_memory: false, ranks_per_core: 2 };
    let host = Host {
        name: "guest".into(),
        identity: "guest".into(),
        addresses: Vec::new(),
        system: rankwire_transport_api::os::System::OWN,
    };
    Pair {
        settings: Arc::new(settings(rank, size, devices)),
        roster: Arc::new(Roster {
            instance: 1,
            verify: false,
            algorithm: None,
            hosts: vec![host].into(),
            members: vec![member; size].into(),
            first_size: size,
        }),
        peer: 1 - rank,
        is_dialer: rank == 0,
        local: address,
        remote: address,
        key: [7; 32],
        encrypts: false,
    }
}

/// Links ranks 0 and 1 of a job of `size`.
pub async fn link(
    ranks: [&Rdma; 2],
    size: usize,
    devices: [&str; 2],
) -> io::Result<[Box<dyn Link>; 2]> {
    link_beside(ranks, size, devices, sockets()).await
}

/// The two ends of a connection.
pub fn sockets() -> [TcpStream; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0]
}

pub async fn link_beside(
    ranks: [&Rdma; 2],
    size: usize,
    devices: [&str; 2],
    [first, second]: [TcpStream; 2],
) -> io::Result<[Box<dyn Link>; 2]> {
    let mut setups = [0, 1].map(|rank| ranks[rank].setup(&pair(rank, size, devices[rank])));
    let mut said = Vec::new();
    for turn in 0..setups[0].turns() {
        said = setups[turn % 2].turn(turn, said).await?;
    }
    let [dialer, listener] = setups;
    Ok([dialer.finish(Stream::new(first, None)?)?, listener.finish(Stream::new(second, None)?)?])
}

pub async fn fresh_link(devices: [&str; 2]) -> [Box<dyn Link>; 2] {
    link([&Rdma::verbs(), &Rdma::verbs()], 2, devices).await.unwrap()
}

pub fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn header(message: usize, offset: usize) -> Header {
    bytemuck::cast([0, message as u64, offset as u64])
}

/// A place in a list of messages.
#[derive(Clone, Copy, Default)]
struct Cursor {
    message: usize,
    offset: usize,
}

impl Cursor {
    fn advance(&mut self, len: usize, messages: &[&[u8]]) {
        self.offset += len;
        if self.offset == messages[self.message].len() {
            *self = Self { message: self.message + 1, offset: 0 };
        }
    }
}

/// Sends each end's `messages` to the other, both at once, and checks every byte and their order.
/// `watch` is told how many bytes have arrived.
pub async fn exchange(
    links: &mut [Box<dyn Link>; 2],
    messages: [&[&[u8]]; 2],
    mut watch: impl FnMut(usize),
) {
    let (mut sent, mut received, mut total) = ([Cursor::default(); 2], [Cursor::default(); 2], 0);
    poll_fn(|context| {
        for (end, link) in links.iter_mut().enumerate() {
            link.disarm();
            let (ours, theirs) = (messages[end], messages[1 - end]);
            let (sent, received) = (&mut sent[end], &mut received[end]);
            while let Some(message) = ours.get(sent.message)
                && let Sent::Accepted(len) | Sent::Held(len) =
                    link.send(header(sent.message, sent.offset), &[], &message[sent.offset..])
            {
                sent.advance(len, ours);
            }
            while let Some(arrival) = link.peek().unwrap() {
                assert_eq!(arrival.header, header(received.message, received.offset));
                let mut bytes = vec![0; arrival.remaining];
                assert_eq!(link.read_into(&mut bytes).unwrap(), bytes.len());
                assert!(bytes == theirs[received.message][received.offset..][..bytes.len()]);
                received.advance(bytes.len(), theirs);
                total += bytes.len();
                watch(total);
            }
            let room = sent.message < ours.len() || !link.flush();
            link.arm(context.waker(), room);
        }
        let is_done =
            [0, 1].into_iter().all(|end| received[end].message == messages[1 - end].len());
        if is_done { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

/// Slices of `bytes` of every kind of length, about `total` bytes in all.
pub fn assortment(bytes: &[u8], total: usize, seed: u64) -> Vec<&[u8]> {
    let (mut random, mut messages, mut sum) = (fastrand::Rng::with_seed(seed), Vec::new(), 0);
    while sum < total {
        let longest =
            [0, 100, 100, 100, 9 * KIB, 9 * KIB, 20 * KIB, bytes.len()][random.usize(..8)];
        let len = random.usize(..=longest);
        messages.push(&bytes[random.usize(..=bytes.len() - len)..][..len]);
        sum += len;
    }
    messages
}

/// Serves `links` as the progress thread would, for ever.
pub async fn serve<T>(links: &mut [Box<dyn Link>]) -> T {
    poll_fn(|context| {
        for link in &mut *links {
            assert!(link.peek().unwrap().is_none());
            link.arm(context.waker(), false);
        }
        Poll::Pending
    })
    .await
}
