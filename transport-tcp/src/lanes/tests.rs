//! Lanes in memory, which take and deliver any number of bytes at any time.

use std::{collections::VecDeque, io::Read, sync::Arc};

use fastrand::Rng;
use parking_lot::Mutex;

use super::*;
use crate::tests::{FENCE, MESSAGE, PIPE, header_of, number_of};

const LANES: usize = 3;

#[derive(Default)]
struct Wire {
    bytes: VecDeque<u8>,
    is_stalled: bool,
    is_closed: bool,
}

struct Memory {
    wires: Arc<Mutex<[Wire; LANES]>>,
    random: Rng,
}

impl Carrier for Memory {
    fn lanes(&self) -> usize {
        LANES
    }

    fn read(&mut self, lane: usize, buffer: &mut [u8]) -> io::Result<usize> {
        let wire = &mut self.wires.lock()[lane];
        if wire.is_closed && wire.bytes.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let len = if wire.is_stalled { 0 } else { self.random.usize(1..100_000).min(buffer.len()) };
        wire.bytes.read(&mut buffer[..len])
    }

    fn readable(&mut self, lane: usize) -> usize {
        let wire = &self.wires.lock()[lane];
        if wire.is_stalled { 0 } else { wire.bytes.len() }
    }

    fn write(&mut self, lane: usize, parts: [&[u8]; 3]) -> usize {
        let (wire, bytes) = (&mut self.wires.lock()[lane], parts.concat());
        let len = bytes.len().min((3 * STRIPE).saturating_sub(wire.bytes.len()));
        wire.bytes.extend(&bytes[..len]);
        len
    }

    fn choose(&mut self, _: usize, _: bool, _: impl Fn(usize) -> usize) -> usize {
        self.random.usize(..LANES)
    }

    fn arm(&mut self, _: &Waker, _: impl Fn(usize) -> Watch) {}

    fn disarm(&mut self) {}

    fn rails(&self) -> Vec<String> {
        Vec::new()
    }
}

/// The frame at the head, which must be readable to its end without waiting.
fn receive(link: &mut impl Link, random: &mut Rng) -> io::Result<Option<(usize, Vec<u8>)>> {
    let Some(Arrival { header, remaining, .. }) = link.peek()? else { return Ok(None) };
    let mut payload = Vec::new();
    loop {
        let mut run = vec![0; random.usize(1..100_000)];
        let len = if random.bool() {
            link.read_into(&mut run)?
        } else {
            run = link.payload()?.take(run.len()).to_vec();
            link.consume(run.len());
            run.len()
        };
        assert!(len > 0 || remaining == 0);
        payload.extend_from_slice(&run[..len]);
        if payload.len() == remaining {
            return Ok(Some((number_of(header), payload)));
        }
    }
}

#[test]
fn frames_keep_the_order_that_their_headers_ask_for_and_the_end_comes_last() {
    let bytes: Vec<u8> = (0..2 * STRIPE).map(|index| (index % 251) as u8).collect();
    let mut overtakings = 0;
    for seed in 0..20 {
        let (random, wires) = (&mut Rng::with_seed(seed), Arc::<Mutex<[Wire; LANES]>>::default());
        let [mut near, mut far] =
            [(); 2].map(|()| Lanes::new(Memory { wires: wires.clone(), random: random.fork() }));
        let (mut sent, mut missing) = (Vec::<(Header, usize)>::new(), Vec::<usize>::new());
        for step in 0.. {
            assert!(step < 100_000, "seed {seed} is stuck");
            let is_done = near.flush() && sent.len() >= 300;
            for wire in wires.lock().iter_mut() {
                (wire.is_stalled, wire.is_closed) = (!is_done && random.bool(), is_done);
            }
            for _ in 0..if sent.len() < 300 { random.usize(..8) } else { 0 } {
                let kind = random.choice([PIPE, PIPE, PIPE, MESSAGE, MESSAGE, FENCE]).unwrap();
                let (header, scale) = (header_of(kind, sent.len()), random.choice([2, 12, 18, 18]));
                let body = &bytes[..random.usize(..1 << scale.unwrap())];
                if let Sent::Accepted(len) | Sent::Held(len) = near.send(header, &[], body) {
                    missing.push(sent.len());
                    sent.push((header, len));
                }
            }
            match receive(&mut far, random) {
                Ok(Some((number, payload))) => {
                    let (header, len) = sent[number];
                    assert!(payload == bytes[..len], "seed {seed}");
                    let at = missing.binary_search(&number).expect("a frame came twice");
                    for &passed in &missing[..at] {
                        assert!(
                            sent[passed].0.may_be_overtaken() && !header.is_fence(),
                            "seed {seed}"
                        );
                        overtakings += 1;
                    }
                    missing.remove(at);
                }
                Ok(None) => {}
                Err(error) => {
                    assert_eq!((error.kind(), missing.len()), (io::ErrorKind::UnexpectedEof, 0));
                    break;
                }
            }
        }
    }
    assert!(overtakings > 0);
}
