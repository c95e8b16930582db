//! Links that deliver frames late, and out of order where the protocol allows it.

use std::{
    collections::VecDeque,
    fmt::Debug,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::Waker,
    time::{Duration, Instant},
};

use futures_util::future::try_join;
use rankwire::{
    Builder, Comm, Result, Sum,
    internals::{Algorithm, on_hosts},
};
use rankwire_testkit::{forward_sending, wrapped};
use rankwire_transport_api::{
    frame::Header,
    link::{Arrival, Link, Sent},
    remote::{Exposed, RemoteKey, RemoteMemory},
    span::Span,
};

use crate::{
    harness::{assert_bits, forced, job_with, noise},
    moving::check_moves,
    reducing::check_sums,
    sweep::{cases_by_hosts, large_cases, small_cases},
    uneven::check_uneven,
};

const CHUNK: usize = 1024;

type Delay = fn(Header, &mut fastrand::Rng) -> Duration;

/// The job's first chunk is held until so many have overtaken it, so timing does not decide whether
/// any do. Ranks that wait for each chunk before they send the next can send only one past it.
const OVERTAKERS: usize = 2;
/// Only a failing test waits so long.
const LONGEST_HOLD: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Tally {
    has_held: AtomicBool,
    /// The chunks that were delivered while the first was held.
    overtakers: AtomicUsize,
}

impl Tally {
    #[track_caller]
    fn assert_overtaken(&self, what: impl Debug) {
        assert_eq!(self.overtakers.load(Relaxed), OVERTAKERS, "in {what:?}");
    }
}

struct Frame {
    header: Header,
    payload: Vec<u8>,
    consumed: usize,
    due: Instant,
    is_held: bool,
}

impl Frame {
    fn is_chunk(&self) -> bool {
        self.header.may_be_overtaken() && self.payload.len() > CHUNK / 2
    }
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
                let mut frame = Frame { header, payload, consumed: 0, due, is_held: false };
                if frame.is_chunk() && !self.tally.has_held.swap(true, Relaxed) {
                    (frame.is_held, frame.due) = (true, due + LONGEST_HOLD);
                }
                self.in_flight.push_back(frame);
                // The real link owes no wake-up for what was taken from it.
                self.armed.take().into_iter().for_each(Waker::wake);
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
        let frame = self.in_flight.remove(index)?;
        if let Some(held) = self.in_flight.range_mut(..index).find(|earlier| earlier.is_held)
            && frame.is_chunk()
            && self.tally.overtakers.fetch_add(1, Relaxed) + 1 == OVERTAKERS
        {
            (held.is_held, held.due) = (false, now);
        }
        Some(frame)
    }
}

impl Link for Late {
    forward_sending!();

    fn expose(&mut self, memory: Exposed<'_>) -> Option<RemoteKey> {
        self.real.expose(memory)
    }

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

    fn open(&mut self, key: &RemoteKey, len: usize) -> io::Result<Box<dyn RemoteMemory>> {
        self.real.open(key, len)
    }
}

fn now_and_then(header: Header, rng: &mut fastrand::Rng) -> Duration {
    Duration::from_micros(if header.may_be_overtaken() && rng.bool() { rng.u64(..200) } else { 0 })
}

/// Its first chunks need no answer, however the ranks are scheduled.
async fn sum_in_chunks(comm: &Comm, algorithm: Algorithm) -> Result<()> {
    let mut buf = vec![1u32; 32 * CHUNK];
    forced(comm, algorithm, CHUNK).allreduce(&mut buf, Sum).await?;
    assert_bits(&buf, &vec![comm.size() as u32; 32 * CHUNK], algorithm);
    Ok(())
}

#[test]
fn several_chunks_of_one_allreduce_are_in_flight_at_once() {
    for algorithm in [Algorithm::Ring, Algorithm::Pairwise, Algorithm::Hierarchical] {
        let (builder, tally) = late("shm", |_, _| Duration::ZERO);
        job_with(builder, 2, |world| async move {
            let hosts = [0, u32::from(algorithm == Algorithm::Hierarchical)];
            sum_in_chunks(&on_hosts(&world, &hosts).await?, algorithm).await
        });
        tally.assert_overtaken(algorithm);
    }
}

#[test]
fn collectives_are_right_when_frames_overtake() {
    for (transport, size) in [("shm", 5), ("tcp", 2)] {
        let (builder, tally) = late(transport, now_and_then);
        job_with(builder, size, |world| async move {
            sum_in_chunks(&world, Algorithm::Ring).await?;
            let mut cases = small_cases(size);
            cases.truncate(20);
            cases.extend(large_cases(size).into_iter().take(4));
            check_sums(world.clone(), cases.clone()).await?;
            check_moves(world.clone(), cases.clone()).await?;
            check_uneven(world.clone(), cases).await?;

            let apart = on_hosts(&world, &[0, 1, 1, 0, 1][..size]).await?;
            check_sums(apart.clone(), cases_by_hosts(size)).await?;
            check_moves(apart, cases_by_hosts(size)).await
        });
        tally.assert_overtaken(transport);
    }
}

#[test]
fn large_messages_are_whole_and_in_order_when_frames_overtake() {
    // Only a cleared message's frames may overtake. The first is beyond any credit, so it is one.
    const LENS: [usize; 8] = [4_500_001, 5, 200_003, 0, 70_001, 1_000_003, 9, 2_000_003];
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
        tally.assert_overtaken(buffer);
    }
}
