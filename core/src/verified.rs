//! `RANKWIRE_VERIFY`: a link that checksums every frame, round any other link.
//!
//! The sum is taken from the sender's own buffer. A frame is checked before anything acts on it, and
//! what is copied to a destination is checked there again. Reads of a peer's memory use no frames, so
//! those who read compare sums of their own.

use std::{io, ops::Range, task::Waker};

use rankwire_transport_api::{
    frame::{Header, WHOLE_FRAME},
    link::{Arrival, Link, Sent},
    remote::{Exposed, RemoteKey, RemoteMemory},
    roster::Roster,
    span::Span,
};

const SUM: usize = size_of::<u64>();

fn sum_of(header: &Header, parts: [&[u8]; 2]) -> u64 {
    let mut sum = crc64fast::Digest::new();
    [bytemuck::bytes_of(header), parts[0], parts[1]].into_iter().for_each(|part| sum.write(part));
    sum.sum64()
}

fn corrupt(header: &Header) -> io::Error {
    let text = format!("a chunk at offset {} that failed its checksum", header.offset());
    io::Error::new(io::ErrorKind::InvalidData, text)
}

pub(crate) struct Verified {
    inner: Box<dyn Link>,
    outgoing_prefix: Vec<u8>,
    /// The frame being gathered or shown, with its sum in front.
    frame: Vec<u8>,
    head: Option<Arrival>,
    lead: i32,
}

impl Verified {
    pub fn new(inner: Box<dyn Link>) -> Self {
        Self { inner, outgoing_prefix: Vec::new(), frame: Vec::new(), head: None, lead: 0 }
    }

    fn unconsumed(&self) -> &[u8] {
        self.head.map_or(&[], |head| &self.frame[SUM + head.consumed..])
    }
}

impl Link for Verified {
    fn send(&mut self, header: Header, prefix: &[u8], body: &[u8]) -> Sent {
        let room = self.inner.whole_frame().max(WHOLE_FRAME + SUM) - SUM - prefix.len();
        let body = &body[..body.len().min(room)];
        self.outgoing_prefix.clear();
        self.outgoing_prefix.extend(sum_of(&header, [prefix, body]).to_le_bytes());
        self.outgoing_prefix.extend_from_slice(prefix);
        self.inner.send(header, &self.outgoing_prefix, body)
    }

    fn flush(&mut self) -> bool {
        self.inner.flush()
    }

    fn peek(&mut self) -> io::Result<Option<Arrival>> {
        while self.head.is_none()
            && let Some(Arrival { header, consumed, remaining }) = self.inner.peek()?
        {
            self.frame.truncate(consumed);
            self.lead = self.inner.lead();
            let arrived = self.inner.payload()?;
            let len = arrived.len();
            arrived.append_to(&mut self.frame);
            self.inner.consume(len);
            if len == remaining {
                match self.frame.split_first_chunk() {
                    Some((sum, payload))
                        if u64::from_le_bytes(*sum) == sum_of(&header, [payload, &[]]) =>
                    {
                        self.head = Some(Arrival { header, consumed: 0, remaining: payload.len() });
                    }
                    _ => return Err(corrupt(&header)),
                }
            } else if len == 0 {
                break;
            }
        }
        Ok(self.head)
    }

    fn lead(&self) -> i32 {
        self.lead
    }

    fn payload(&mut self) -> io::Result<Span<'_>> {
        Ok(self.unconsumed().into())
    }

    fn consume(&mut self, len: usize) {
        if let Some(head) = &mut self.head {
            (head.consumed, head.remaining) = (head.consumed + len, head.remaining - len);
        }
        self.head.take_if(|head| head.remaining == 0);
    }

    fn read_into(&mut self, destination: &mut [u8]) -> io::Result<usize> {
        let Some(head) = self.head else { return Ok(0) };
        let len = head.remaining.min(destination.len());
        destination[..len].copy_from_slice(&self.unconsumed()[..len]);
        if std::hint::black_box(&destination[..len]) != &self.unconsumed()[..len] {
            return Err(corrupt(&head.header));
        }
        self.consume(len);
        Ok(len)
    }

    fn arm(&mut self, waker: &Waker, room: bool) {
        if self.head.is_some() {
            waker.wake_by_ref();
        } else {
            self.inner.arm(waker, room);
        }
    }

    fn disarm(&mut self) {
        self.inner.disarm();
    }

    fn peek_nanos(&self) -> u32 {
        self.inner.peek_nanos()
    }

    fn whole_frame(&self) -> usize {
        self.inner.whole_frame() - SUM
    }

    /// A window's accesses have no sums of their own, so they go in frames.
    fn expose(&mut self, memory: Exposed<'_>) -> Option<RemoteKey> {
        matches!(memory, Exposed::Bytes(_)).then(|| self.inner.expose(memory))?
    }

    fn prefers_remote_read(&self, bytes: &[u8]) -> bool {
        self.inner.prefers_remote_read(bytes)
    }

    fn shows_end(&self) -> bool {
        self.inner.shows_end()
    }

    fn rails(&self) -> Vec<String> {
        self.inner.rails()
    }

    fn open(&mut self, key: &RemoteKey, len: usize) -> io::Result<Box<dyn RemoteMemory>> {
        self.inner.open(key, len)
    }
}

/// Says that what the world rank `reader` read from the memory of `owner` was wrong.
pub(crate) fn misread(
    roster: &Roster,
    transport: Option<&str>,
    [reader, owner]: [usize; 2],
    offset: usize,
) -> String {
    format!(
        "{} read from {} over {} a chunk at offset {offset} that failed its checksum. Check their memory",
        roster.describe(reader),
        roster.describe(owner),
        transport.unwrap_or("a link that has closed")
    )
}

/// The runs of a message that is read in place which have a sum each. Those fit in one frame.
pub(crate) fn chunks_of(len: usize) -> impl Iterator<Item = Range<usize>> {
    let chunk = len.div_ceil(512).next_multiple_of(64 << 10).max(1);
    (0..len).step_by(chunk).map(move |start| start..len.min(start + chunk))
}
