use std::{
    io::{ErrorKind, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::Wake,
    time::{Duration, Instant},
};

use rankwire_transport_api::{
    frame::{Header, WHOLE_FRAME},
    link::{Link, Sent},
    noise,
    stream::Stream,
};

use crate::{
    link::TcpLink,
    wire::{PREAMBLE, Preamble},
};

pub const TIME_LIMIT: Duration = Duration::from_secs(60);

/// The first and last words of headers of three kinds.
pub const PIPE: [u64; 2] = [0, 0];
pub const MESSAGE: [u64; 2] = [2, 0];
pub const FENCE: [u64; 2] = [11, 1];

pub fn header_of(kind: [u64; 2], number: usize) -> Header {
    let header: Header = bytemuck::cast([kind[0], number as u64, kind[1]]);
    assert_eq!((header.may_be_overtaken(), header.is_fence()), (kind == PIPE, kind == FENCE));
    header
}

pub fn number_of(header: Header) -> usize {
    bytemuck::cast::<_, [u64; 3]>(header)[1] as usize
}

pub fn sockets() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    (near, listener.accept().unwrap().0)
}

fn clear(socket: TcpStream) -> TcpLink {
    TcpLink::new(Stream::new(socket, None).unwrap())
}

/// The two ends of a connection that has been through the handshake.
async fn encrypted() -> [Stream; 2] {
    let [mut near, mut far] = <[_; 2]>::from(sockets()).map(|socket| {
        socket.set_nonblocking(true).unwrap();
        tokio::net::TcpStream::from_std(socket).unwrap()
    });
    let calling = noise::call(&mut near, &[7; 32], &[]).await.unwrap();
    let answered = noise::answer(&mut far, &[7; 32], &[]).await.unwrap();
    let called = calling.finish(&mut near).await.unwrap();
    [(near, called), (far, answered)]
        .map(|(socket, cipher)| Stream::new(socket.into_std().unwrap(), Some(cipher)).unwrap())
}

async fn links_of_both_kinds() -> [[TcpLink; 2]; 2] {
    [<[_; 2]>::from(sockets()).map(clear), encrypted().await.map(TcpLink::new)]
}

#[tokio::test]
async fn frames_survive_a_full_socket_and_any_way_of_reading() {
    links_of_both_kinds().await.into_iter().for_each(exchange_frames);
}

fn exchange_frames([mut near, mut far]: [TcpLink; 2]) {
    let mut random = fastrand::Rng::with_seed(1);
    let bytes: Vec<u8> = (0..1 << 19).map(|_| random.u8(..)).collect();
    let (mut sent, mut held) = (Vec::new(), 0);
    let (mut checked, mut payload, start) = (0, Vec::new(), Instant::now());
    while checked < 3000 {
        assert!(start.elapsed() < TIME_LIMIT);
        loop {
            let scale = random.u32(..20);
            let (prefix, len) = (random.usize(..17), random.usize(..1 << scale));
            let header: Header = bytemuck::cast([sent.len() as u64; 3]);
            match near.send(
                header,
                &bytes[..prefix],
                &bytes[prefix..prefix + len.min(bytes.len() - prefix)],
            ) {
                Sent::Full => break,
                Sent::Accepted(taken) => sent.push((header, prefix + taken)),
                Sent::Held(taken) => {
                    held += 1;
                    sent.push((header, prefix + taken));
                }
            }
        }
        for _ in 0..500 {
            let Some(arrival) = far.peek().unwrap() else { break };
            let (header, len) = sent[checked];
            assert_eq!(
                (arrival.header, arrival.consumed, arrival.remaining),
                (header, payload.len(), len - payload.len())
            );
            let mut run = vec![0; random.usize(1..100_000)];
            let read = if random.bool() {
                far.read_into(&mut run).unwrap()
            } else {
                let shown = far.payload().unwrap();
                assert!(len > WHOLE_FRAME || shown.len() == arrival.remaining);
                run = shown.take(run.len()).to_vec();
                far.consume(run.len());
                run.len()
            };
            payload.extend_from_slice(&run[..read]);
            if payload.len() == len {
                assert!(payload == bytes[..len]);
                payload.clear();
                checked += 1;
            }
        }
    }
    assert!(held > 0, "the socket never took part of a frame");
}

#[tokio::test]
async fn stray_bytes_are_an_error() {
    let (mut near, far) = sockets();
    let mut far = clear(far);
    near.write_all(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    let start = Instant::now();
    while matches!(far.peek(), Ok(None)) {
        assert!(start.elapsed() < TIME_LIMIT);
    }
    assert_eq!(far.peek().unwrap_err().kind(), ErrorKind::InvalidData);
}

#[tokio::test]
async fn an_armed_link_wakes_for_frames_that_a_peek_took_from_the_socket() {
    struct Flag(AtomicBool);

    impl Wake for Flag {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    for [mut near, mut far] in links_of_both_kinds().await {
        let woken = Arc::new(Flag(AtomicBool::new(false)));
        far.arm(&woken.clone().into(), false);
        assert_eq!(near.send(bytemuck::cast([0u64; 3]), &[], &[1]), Sent::Accepted(1));
        let start = Instant::now();
        while far.peek().unwrap().is_none() {
            assert!(start.elapsed() < TIME_LIMIT);
        }
        while !woken.0.load(Ordering::Relaxed) {
            assert!(start.elapsed() < TIME_LIMIT, "the frame waits in the link, and nobody knows");
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

/// The kernel's own timers would also release the tail, so this checks what makes it prompt.
#[tokio::test]
async fn a_bursts_tail_follows_a_marked_frame_and_arrives_without_its_sender() {
    let (near, far) = sockets();
    let (sender, receiver) = (near.try_clone().unwrap(), far.try_clone().unwrap());
    let (mut near, mut far) = (clear(near), clear(far));
    let (start, mut sent) = (Instant::now(), 0);
    let mut receive = |number| {
        let arrival = loop {
            assert!(start.elapsed() < TIME_LIMIT, "frame {number} is held back");
            if let Some(arrival) = far.peek().unwrap() {
                break arrival;
            }
        };
        assert_eq!(number_of(arrival.header), number);
        far.consume(0);
    };
    while sender.nodelay().unwrap() {
        assert!(start.elapsed() < TIME_LIMIT, "no burst begins");
        (0..sent).for_each(&mut receive);
        sent = 0;
        while sent < 20 && sender.nodelay().unwrap() {
            assert_eq!(near.send(header_of(MESSAGE, sent), &[], &[]), Sent::Accepted(0));
            sent += 1;
        }
    }
    let mut stream = vec![0; sent * PREAMBLE];
    while receiver.peek(&mut stream).ok() != Some(stream.len()) {
        assert!(start.elapsed() < TIME_LIMIT);
    }
    let last: Preamble = bytemuck::pod_read_unaligned(&stream[(sent - 1) * PREAMBLE..]);
    assert!(last.is_in_burst());

    for number in sent..sent + 100 {
        assert_eq!(near.send(header_of(MESSAGE, number), &[], &[]), Sent::Accepted(0));
    }
    (0..sent + 100).for_each(receive);
    near.peek().unwrap();
    assert!(sender.nodelay().unwrap(), "looking for an answer ends the burst");
}

/// Takes a record off the wire before its receiver sees it, and puts `forged` ones in its place.
async fn received_after(forged: impl Fn(Vec<u8>) -> Vec<u8>) -> (Vec<u8>, ErrorKind) {
    const TEXT: &[u8] = b"not for the wire";
    let [mut near, mut far] = encrypted().await;
    assert_eq!(near.write([TEXT, &[], &[]]), TEXT.len());
    let (mut record, start) = (vec![0; TEXT.len() + 18], Instant::now());
    while far.socket().peek(&mut record).ok() != Some(record.len()) {
        assert!(start.elapsed() < TIME_LIMIT);
    }
    (&**far.socket()).read_exact(&mut record).unwrap();
    assert!(!record.windows(TEXT.len()).any(|run| run == TEXT));
    (&**near.socket()).write_all(&forged(record)).unwrap();
    drop(near);
    let (mut received, mut buffer) = (Vec::new(), [0; 100]);
    loop {
        assert!(start.elapsed() < TIME_LIMIT);
        match far.read(&mut buffer) {
            Ok(len) => received.extend_from_slice(&buffer[..len]),
            Err(error) => return (received, error.kind()),
        }
    }
}

#[tokio::test]
async fn a_record_that_is_changed_or_repeated_is_an_error() {
    let text = b"not for the wire".to_vec();
    assert_eq!(received_after(|record| record).await, (text.clone(), ErrorKind::UnexpectedEof));
    assert_eq!(received_after(|record| record.repeat(2)).await, (text, ErrorKind::InvalidData));
    for at in 2..34 {
        let flip = |mut record: Vec<u8>| {
            record[at] ^= 1;
            record
        };
        assert_eq!(received_after(flip).await, (vec![], ErrorKind::InvalidData), "byte {at}");
    }
}
