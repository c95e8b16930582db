//! One non-blocking socket as a link.

use std::{io, net::TcpStream, task::Waker};

use rankwire_transport_api::{
    alarm::{Alarm, Watch},
    frame::{Header, WHOLE_FRAME},
    link::{Arrival, Link, Sent},
    noise::RECORD,
    span::Span,
    stream::Stream,
};

use crate::{
    burst::Burst,
    interfaces::device_of,
    reader::Reader,
    wire::{LARGEST_PAYLOAD, PADDED, PREAMBLE, Preamble, lead},
};

pub struct TcpLink {
    stream: Stream,
    reader: Reader,
    /// The rest of a frame that the socket took only part of. Its owner may not be polled again.
    held: Vec<u8>,
    written: usize,
    burst: Burst,
    /// For ends that cannot acknowledge on request, where a burst would wait for a delayed acknowledgement.
    pub shuns_bursts: bool,
    alarm: Alarm,
    /// Who is owed a wake-up for the next frame.
    armed: Option<Waker>,
}

impl TcpLink {
    pub fn new(stream: Stream) -> Self {
        Self {
            alarm: Alarm::new(stream.socket().clone()),
            armed: None,
            stream,
            reader: Reader::new(),
            held: Vec::new(),
            written: 0,
            burst: Burst::default(),
            shuns_bursts: false,
        }
    }
}

/// The longest payload whose frame ends with a full segment. A short one would cost as much.
fn whole_segments(socket: &TcpStream) -> usize {
    let segment = crate::os::segment_size(socket).map_or(1, |len| len as usize);
    LARGEST_PAYLOAD - (PADDED + LARGEST_PAYLOAD) % segment.clamp(1, 1 << 16)
}

impl Link for TcpLink {
    /// Writes straight from the caller's memory.
    fn send(&mut self, header: Header, prefix: &[u8], body: &[u8]) -> Sent {
        if !self.flush() {
            return Sent::Full;
        }
        let body = match prefix.len() + body.len() {
            ..=LARGEST_PAYLOAD => body,
            _ if self.stream.is_encrypted() => {
                &body[..(LARGEST_PAYLOAD - prefix.len()) / RECORD * RECORD]
            }
            _ => &body[..whole_segments(self.stream.socket()) - prefix.len()],
        };
        let len = prefix.len() + body.len();
        let is_in_burst =
            self.burst.admits(self.stream.socket(), len <= WHOLE_FRAME && !self.shuns_bursts);
        let preamble = Preamble::new(header, len).in_burst(is_in_burst);
        let mut padded = [0; PADDED];
        padded[..PREAMBLE].copy_from_slice(bytemuck::bytes_of(&preamble));
        let parts = [&padded[..lead(len)], prefix, body];
        let mut written = self.stream.write(parts);
        if written == lead(len) + len && self.stream.held() == 0 {
            self.burst.count(self.stream.socket(), is_in_burst);
            return Sent::Accepted(body.len());
        }
        self.burst.end(self.stream.socket());
        if written == 0 {
            return Sent::Full;
        }
        for part in parts {
            let skipped = written.min(part.len());
            self.held.extend_from_slice(&part[skipped..]);
            written -= skipped;
        }
        Sent::Held(body.len())
    }

    #[inline]
    fn flush(&mut self) -> bool {
        if !self.held.is_empty() {
            self.written += self.stream.write([&self.held[self.written..], &[], &[]]);
            if self.written == self.held.len() {
                self.held.clear();
                self.written = 0;
            }
        }
        self.held.is_empty() && self.stream.flush()
    }

    fn peek(&mut self) -> io::Result<Option<Arrival>> {
        self.burst.end(self.stream.socket());
        let arrival = self.reader.peek(&mut self.stream)?;
        // A read can empty the socket before the alarm sees it, and leave later frames buffered.
        if let Some(waker) = self.armed.take_if(|_| arrival.is_some()) {
            waker.wake();
        }
        Ok(arrival)
    }

    fn payload(&mut self) -> io::Result<Span<'_>> {
        self.reader.payload(&mut self.stream).map(Span::from)
    }

    fn consume(&mut self, len: usize) {
        self.reader.consume(len);
    }

    fn read_into(&mut self, destination: &mut [u8]) -> io::Result<usize> {
        self.reader.read_into(&mut self.stream, destination)
    }

    fn arm(&mut self, waker: &Waker, room: bool) {
        if self.reader.has_buffered() || self.stream.has_buffered() {
            waker.wake_by_ref();
        } else {
            self.armed = Some(waker.clone());
            self.alarm.set(waker, Watch { bytes: true, room });
        }
    }

    fn disarm(&mut self) {
        self.armed = None;
        self.alarm.clear();
    }

    fn whole_frame(&self) -> usize {
        LARGEST_PAYLOAD
    }

    fn peek_nanos(&self) -> u32 {
        // Less than the system call takes: a reply is microseconds away, so bursts should be long.
        100
    }

    fn rails(&self) -> Vec<String> {
        self.stream.socket().local_addr().iter().map(|address| device_of(address.ip())).collect()
    }
}
