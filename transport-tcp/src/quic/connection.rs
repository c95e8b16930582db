//! The connection to one peer, with a stream in each direction for each lane.

use std::{io, net::IpAddr, task::Waker, time::Instant};

use quinn_proto::{Dir, Event, ReadError, StreamEvent, StreamId, Transmit};
use rankwire_transport_api::alarm::Watch;

use super::{reassembly::Reassembly, socket::Socket};

/// The most bytes in flight to one peer: 10 Gbit/s over a round trip of 25 ms.
pub const LARGEST_WINDOW: u32 = 32 << 20;

pub const LANES: usize = 2;
/// Its packets are filled first.
pub const URGENT: usize = 0;
pub const BULK: usize = 1;

const SMALLEST_SEND_BUFFER: u64 = 512 << 10;
/// What the urgent lane may add to a send buffer that bulk has filled.
const URGENT_RESERVE: u64 = 256 << 10;

pub struct Connection {
    pub inner: quinn_proto::Connection,
    /// The address that the peer knows this rank by.
    source: IpAddr,
    pub is_established: bool,
    pub ended: Option<io::Error>,
    /// What each lane may have now.
    ready: [Watch; LANES],
    incoming: [Reassembly; LANES],
    /// Who is to be woken, and for what. The end of the handshake wakes it too.
    pub armed: Option<(Waker, [Watch; LANES])>,
    /// Whether its link is left to a task that polls it.
    pub is_polled: bool,
    /// Packets that the socket had no room for.
    unsent: Option<(Transmit, Vec<u8>)>,
}

impl Connection {
    pub fn new(inner: quinn_proto::Connection, source: IpAddr) -> Self {
        Self {
            inner,
            source,
            is_established: false,
            ended: None,
            ready: [Watch { bytes: false, room: true }; LANES],
            incoming: Default::default(),
            armed: None,
            is_polled: false,
            unsent: None,
        }
    }

    fn wake(&mut self) {
        self.armed.take().into_iter().for_each(|(waker, _)| waker.wake());
    }

    pub fn wake_if_ready(&mut self) {
        let Some((_, watches)) = &self.armed else { return };
        let is_due = |(watch, ready): (&Watch, &Watch)| {
            watch.bytes && ready.bytes || watch.room && ready.room
        };
        if self.ended.is_some() || watches.iter().zip(&self.ready).any(is_due) {
            self.wake();
        }
    }

    pub fn end(&mut self, reason: io::Error) {
        self.ended.get_or_insert(reason);
        self.wake();
    }

    fn establish(&mut self) {
        for _ in 0..LANES {
            self.inner.streams().open(Dir::Uni);
        }
        let _ = self.inner.send_stream(self.outgoing(URGENT)).set_priority(1);
        self.is_established = true;
        self.wake();
    }

    fn outgoing(&self, lane: usize) -> StreamId {
        StreamId::new(self.inner.side(), Dir::Uni, lane as u64)
    }

    /// Twice what is in flight keeps the path busy. More would only take memory.
    fn send_buffer(&self) -> u64 {
        let window = self.inner.congestion_state().window();
        window.saturating_mul(2).clamp(SMALLEST_SEND_BUFFER, LARGEST_WINDOW.into())
    }

    pub fn take_events(&mut self) {
        let lane_of = |stream: StreamId| (stream.index() as usize).min(LANES - 1);
        self.inner.set_send_window(self.send_buffer());
        while let Some(event) = self.inner.poll() {
            match event {
                Event::Connected => self.establish(),
                Event::ConnectionLost { reason } => self.end(io::Error::other(reason)),
                Event::Stream(StreamEvent::Opened { .. }) => {
                    (0..LANES).for_each(|lane| self.take_chunks(lane))
                }
                Event::Stream(StreamEvent::Readable { id }) => self.take_chunks(lane_of(id)),
                Event::Stream(StreamEvent::Writable { id }) => self.ready[lane_of(id)].room = true,
                _ => {}
            }
        }
        self.wake_if_ready();
    }

    /// Sends the packets that are due. Returns false if the socket is full.
    pub fn transmit(&mut self, socket: &Socket, scratch: &mut Vec<u8>, now: Instant) -> bool {
        self.unsent.take_if(|(transmit, bytes)| socket.send(transmit, bytes, self.source));
        while self.unsent.is_none() {
            scratch.clear();
            let most = socket.datagrams_per_run(self.inner.current_mtu());
            let Some(transmit) = self.inner.poll_transmit(now, most, scratch) else { return true };
            if !socket.send(&transmit, scratch, self.source) {
                self.unsent = Some((transmit, scratch.clone()));
            }
        }
        false
    }

    /// The engine's window for unconfirmed frames bounds what waits then.
    fn take_chunks(&mut self, lane: usize) {
        let mut stream =
            self.inner.recv_stream(StreamId::new(!self.inner.side(), Dir::Uni, lane as u64));
        let Ok(mut chunks) = stream.read(false) else { return };
        loop {
            match chunks.next(usize::MAX) {
                Ok(Some(chunk)) => self.incoming[lane].insert(chunk.offset, chunk.bytes),
                Err(ReadError::Blocked) => break,
                Ok(None) | Err(ReadError::Reset(_)) => {
                    self.ended.get_or_insert(io::ErrorKind::UnexpectedEof.into());
                    break;
                }
            }
        }
        // The caller transmits next in any case.
        let _ = chunks.finalize();
        self.ready[lane].bytes = self.incoming[lane].has_bytes();
    }

    pub fn read(&mut self, lane: usize, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.incoming[lane].read(buffer);
        self.ready[lane].bytes = self.incoming[lane].has_bytes();
        match &self.ended {
            Some(error) if len == 0 => Err(io::Error::new(error.kind(), error.to_string())),
            _ => Ok(len),
        }
    }

    pub fn write(&mut self, lane: usize, parts: [&[u8]; 3]) -> usize {
        if self.ended.is_some() {
            return 0;
        }
        let reserve = if lane == URGENT { URGENT_RESERVE } else { 0 };
        self.inner.set_send_window(self.send_buffer() + reserve);
        let (mut stream, mut written) = (self.inner.send_stream(self.outgoing(lane)), 0);
        for mut part in parts {
            while !part.is_empty() {
                // Only a write that is refused outright is followed by news of room.
                let Ok(len) = stream.write(part) else {
                    self.ready[lane].room = false;
                    return written;
                };
                (part, written) = (&part[len..], written + len);
            }
        }
        written
    }
}
