//! Links that deliver frames late, and out of order where the protocol allows it.

use std::{
    collections::VecDeque,
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::Waker,
    time::{Duration, Instant},
};

use futures_util::future::try_join;
use rankwire::{Builder, Sum, internals::Algorithm};
use rankwire_core::{
    Span,
    frame::{Header, Loan},
    link::{Arrival, Link, PeerMemory, Sent},
};

use crate::{
    harness::{assert_bits, forced, job_with, noise},
    links::{forward_sending, wrapped},
    moving::check_moves,
    reducing::check_sums,
    sweep::{large_cases, small_cases},
    uneven::check_uneven,
};

const CHUNK: usize = 1024;

type Delay = fn(Header, &mut fastrand::Rng) -> Duration;

#[derive(Default)]
struct Tally {
    most_chunks_in_flight: AtomicUsize,
    overtakings: AtomicUsize,
}

struct Frame {
    header: Header,
    payload: Vec<u8>,
    consumed: usize,
    due: Instant,
}

/// Holds each frame back at the receiving end.
struct Late {
    real: Box<dyn Link>,
    delay: Delay,
    rng: fastrand::Rng,
    tally: Arc<Tally>,
    /// What has arrived of the real link's head frame.
    partial: Vec<u8>,
    in_flight: VecDeque<Frame>,
    head: Option<Frame>,
    failure: Option<io::ErrorKind>,
    armed: Option<Waker>,
}

fn late(transport: &str, delay: Delay) -> (Builder, Arc<Tally>) {
    let tally = Arc::new(Tally::default());
    let shared = tally.clone();
    let builder = wrapped(transport, move |real| {
        Box::new(Late {
            real,
            delay,
            rng: fastrand::Rng::with_seed(1),
            tally: shared.clone(),
            partial: Vec::new(),
            in_flight: VecDeque::new(),
            head: None,
            failure: None,
            armed: None,
        })
    });
    (builder, tally)
}

impl Late {
    fn take_arrivals(&mut self) -> io::Result<()> {
        while let Some(Arrival { header, remaining, .. }) = self.real.peek()? {
            let bytes = self.real.payload()?;
            let len = bytes.len();
            if len == 0 && remaining > 0 {
                break;
            }
            bytes.append_to(&mut self.partial);
            self.real.consume(len);
            if len == remaining {
                let due = Instant::now() + (self.delay)(header, &mut self.rng);
                let payload = std::mem::take(&mut self.partial);
                self.in_flight.push_back(Frame { header, payload, consumed: 0, due });
                // The real link owes no wake-up for what was taken from it.
                self.armed.take().into_iter().for_each(Waker::wake);
                let chunks = self.in_flight.iter().filter(|frame| frame.payload.len() > CHUNK / 2);
                self.tally.most_chunks_in_flight.fetch_max(chunks.count(), Relaxed);
            }
        }
        Ok(())
    }

    fn next_due(&mut self) -> Option<Frame> {
        let now = Instant::now();
        let index = self
            .in_flight
            .iter()
            .position(|frame| frame.due <= now || !frame.header.may_be_overtaken())?;
        let frame = &self.in_flight[index];
        if frame.due > now || index > 0 && frame.header.is_fence() {
            return None;
        }
        self.tally.overtakings.fetch_add(index, Relaxed);
        self.in_flight.remove(index)
    }
}

impl Link for Late {
    forward_sending!();

    fn peek(&mut self) -> io::Result<Option<Arrival>> {
        if self.failure.is_none() {
            self.failure = self.take_arrivals().err().map(|error| error.kind());
        }
        if self.head.is_none() {
            self.head = self.next_due();
        }
        match (&self.head, self.failure) {
            (None, Some(failure)) if self.in_flight.is_empty() => Err(failure.into()),
            (head, _) => Ok(head.as_ref().map(|frame| Arrival {
                header: frame.header,
                consumed: frame.consumed,
                remaining: frame.payload.len() - frame.consumed,
            })),
        }
    }

    fn payload(&mut self) -> io::Result<Span<'_>> {
        Ok(self.head.as_ref().map_or(&[][..], |frame| &frame.payload[frame.consumed..]).into())
    }

    fn consume(&mut self, len: usize) {
        self.head.take_if(|frame| {
            frame.consumed += len;
            frame.consumed == frame.payload.len()
        });
    }

    fn arm(&mut self, waker: &Waker, room: bool) {
        self.armed = Some(waker.clone());
        self.real.arm(waker, room);
        // The delays are short enough to poll through.
        if self.head.is_some() || !self.in_flight.is_empty() || self.failure.is_some() {
            waker.wake_by_ref();
        }
    }

    fn disarm(&mut self) {
        self.armed = None;
        self.real.disarm();
    }

    fn borrow(&mut self, loan: Loan, len: usize) -> io::Result<Box<dyn PeerMemory>> {
        self.real.borrow(loan, len)
    }
}

fn now_and_then(header: Header, rng: &mut fastrand::Rng) -> Duration {
    Duration::from_micros(if header.may_be_overtaken() && rng.bool() { rng.u64(..200) } else { 0 })
}

#[test]
fn several_chunks_of_one_allreduce_are_in_flight_at_once() {
    for algorithm in [Algorithm::Pipeline, Algorithm::Pairwise] {
        let (builder, tally) = late("shm", |_, _| Duration::from_millis(5));
        job_with(builder, 2, |world| async move {
            let mut buf = vec![1u32; 32 * CHUNK];
            forced(&world, algorithm, CHUNK).allreduce(&mut buf, Sum).await?;
            assert_bits(&buf, &vec![2; 32 * CHUNK], algorithm);
            Ok(())
        });
        // Ranks that wait for each chunk before they send the next can be two apart.
        let most = tally.most_chunks_in_flight.load(Relaxed);
        assert!(most > 2, "{algorithm:?} had at most {most} chunks in flight");
    }
}

#[test]
fn collectives_are_right_when_frames_overtake() {
    for (transport, size) in [("shm", 5), ("tcp", 2)] {
        let (builder, tally) = late(transport, now_and_then);
        job_with(builder, size, |world| async move {
            let mut cases = small_cases(size);
            cases.truncate(20);
            cases.extend(large_cases(size).into_iter().take(4));
            check_sums(world.clone(), cases.clone()).await?;
            check_moves(world.clone(), cases.clone()).await?;
            check_uneven(world, cases).await
        });
        assert!(tally.overtakings.load(Relaxed) > 0);
    }
}

#[test]
fn large_messages_are_whole_and_in_order_when_frames_overtake() {
    const LENS: [usize; 8] = [3_000_001, 5, 200_003, 0, 70_001, 1_000_003, 9, 2_000_003];
    let slow = |header: Header, rng: &mut fastrand::Rng| 20 * now_and_then(header, rng);
    for buffer in [64 << 10, 64 << 20] {
        let (builder, tally) = late("tcp", slow);
        job_with(builder.buffer(buffer), 2, |world| async move {
            let (tx, rx) = world.channel::<[u8]>("bulk")?;
            let (rank, other) = (world.rank(), 1 - world.rank());
            let sending = async move {
                for len in LENS {
                    tx.send(other, &noise::<u8>(len, rank, len)).await?;
                }
                Ok(())
            };
            let receiving = async {
                for (index, len) in LENS.into_iter().enumerate() {
                    let mut message = vec![0; len];
                    if index % 2 == rank {
                        message = rx.recv_from(other).await?;
                    } else {
                        assert_eq!(rx.recv_into(other, &mut message).await?, len);
                    }
                    assert_bits(&message, &noise(len, other, len), (buffer, index));
                }
                Ok::<_, rankwire::Error>(())
            };
            try_join(sending, receiving).await?;
            world.close().await
        });
        assert!(tally.overtakings.load(Relaxed) > 0);
    }
}
