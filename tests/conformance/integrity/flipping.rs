//! A link that flips one bit of a marker on its way from rank 0, in a frame or in a read.

use std::{
    env, io,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    task::Waker,
};

use rankwire::Builder;
use rankwire_transport_api::{
    frame::Header,
    link::{Arrival, Link, Sent},
    remote::{Exposed, RemoteKey, RemoteMemory},
    span::Span,
};

use crate::harness::*;

/// Long enough for a frame's end to leave [`RECOGNISED`] bytes of it in one piece.
pub const MARKER: [u8; 2 * RECOGNISED] = [0xA5; _];
const RECOGNISED: usize = 16;

static HAS_FLIPPED: AtomicBool = AtomicBool::new(false);
static IS_JAMMED: AtomicBool = AtomicBool::new(false);

pub fn builder() -> Builder {
    // Ranks with a core each might copy a private message, and leave the reads untested.
    #[cfg(not(target_os = "macos"))]
    keep_to_cores(2);
    let rank: usize = env::var("RANKWIRE_RANK").unwrap().parse().unwrap();
    wrapped(&transport_under_test(), move |real| Box::new(Flipping { real, rank }))
}

/// Lets this process flip another bit.
pub fn rearm() {
    HAS_FLIPPED.store(false, Ordering::Relaxed);
}

/// While jammed, this process's links have no room, as behind a long message.
pub fn jam(is_jammed: bool) {
    IS_JAMMED.store(is_jammed, Ordering::Relaxed);
}

/// Where the bit was flipped, in its message, pipe or remote read.
pub struct Flip {
    pub in_a_read: bool,
    /// Where the frame or the read began.
    pub start: usize,
    pub offset: usize,
}

impl Flip {
    fn record(self) {
        HAS_FLIPPED.store(true, Ordering::Relaxed);
        mark_with("flip", &format!("{} {} {}", u8::from(self.in_a_read), self.start, self.offset));
    }

    pub fn recorded() -> Self {
        let text = read_mark("flip").expect("no bit was flipped");
        let numbers: Vec<usize> = text.split(' ').map(|word| word.parse().unwrap()).collect();
        Self { in_a_read: numbers[0] == 1, start: numbers[1], offset: numbers[2] }
    }
}

fn find_marker(bytes: &[u8]) -> Option<usize> {
    if HAS_FLIPPED.load(Ordering::Relaxed) {
        return None;
    }
    bytes.windows(RECOGNISED).position(|run| run[0] == MARKER[0] && run == &MARKER[..RECOGNISED])
}

struct Flipping {
    real: Box<dyn Link>,
    rank: usize,
}

impl Link for Flipping {
    fn send(&mut self, header: Header, prefix: &[u8], body: &[u8]) -> Sent {
        if IS_JAMMED.load(Ordering::Relaxed) {
            return Sent::Full;
        }
        let Some(index) = (self.rank == 0).then(|| find_marker(body)).flatten() else {
            return self.real.send(header, prefix, body);
        };
        let mut damaged = body.to_vec();
        damaged[index] ^= 1;
        let sent = self.real.send(header, prefix, &damaged);
        if matches!(sent, Sent::Accepted(len) | Sent::Held(len) if len > index) {
            let start = header.offset() as usize;
            Flip { in_a_read: false, start, offset: start + index }.record();
        }
        sent
    }

    fn open(&mut self, key: &RemoteKey, len: usize) -> io::Result<Box<dyn RemoteMemory>> {
        let real = self.real.open(key, len)?;
        Ok(if self.rank == 1 { Box::new(Misread { real, copy: OnceLock::new() }) } else { real })
    }

    fn flush(&mut self) -> bool {
        self.real.flush()
    }

    fn peek(&mut self) -> io::Result<Option<Arrival>> {
        self.real.peek()
    }

    fn payload(&mut self) -> io::Result<Span<'_>> {
        self.real.payload()
    }

    fn consume(&mut self, len: usize) {
        self.real.consume(len);
    }

    fn arm(&mut self, waker: &Waker, room: bool) {
        self.real.arm(waker, room);
    }

    fn disarm(&mut self) {
        self.real.disarm();
    }

    fn peek_nanos(&self) -> u32 {
        self.real.peek_nanos()
    }

    fn whole_frame(&self) -> usize {
        self.real.whole_frame()
    }

    fn expose(&mut self, memory: Exposed<'_>) -> Option<RemoteKey> {
        self.real.expose(memory)
    }

    fn prefers_remote_read(&self, bytes: &[u8]) -> bool {
        self.real.prefers_remote_read(bytes)
    }
}

struct Misread {
    real: Box<dyn RemoteMemory>,
    /// Stands in for a mapping, which cannot be written.
    copy: OnceLock<Vec<u8>>,
}

fn flip_in_read(start: usize, bytes: &mut [u8]) {
    if let Some(index) = find_marker(bytes) {
        bytes[index] ^= 1;
        Flip { in_a_read: true, start, offset: start + index }.record();
    }
}

impl RemoteMemory for Misread {
    fn mapped(&self) -> Option<Span<'_>> {
        let mapped = self.real.mapped()?;
        let copy = self.copy.get_or_init(|| {
            let mut copy = mapped.to_vec();
            // A bit in another rank's share of a whole buffer would never be used here.
            if let Some(own_share) = copy.get_mut(super::BLOCK..2 * super::BLOCK) {
                flip_in_read(super::BLOCK, own_share);
            } else {
                flip_in_read(0, &mut copy);
            }
            copy
        });
        Some(copy[..].into())
    }

    fn read(&self, offset: usize, destination: &mut [u8]) -> io::Result<()> {
        self.real.read(offset, destination)?;
        flip_in_read(offset, destination);
        Ok(())
    }
}
