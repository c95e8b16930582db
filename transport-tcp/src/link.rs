//! One non-blocking socket as a link.

use std::{io, net::TcpStream, task::Waker};

use rankwire_core::{
    Span,
    alarm::Alarm,
    frame::Header,
    link::{Arrival, Link, Sent},
    stream::Stream,
};

use crate::{interfaces::device_of, reader::Reader, wire::LARGEST_PAYLOAD, writer::Writer};

pub struct TcpLink {
    stream: Stream,
    reader: Reader,
    writer: Writer,
    alarm: Alarm<TcpStream>,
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
            writer: Writer::default(),
        }
    }
}

impl Link for TcpLink {
    fn send(&mut self, header: Header, prefix: &[u8], body: &[u8]) -> Sent {
        self.writer.send(&mut self.stream, header, prefix, body)
    }

    fn flush(&mut self) -> bool {
        self.writer.flush(&mut self.stream)
    }

    fn peek(&mut self) -> io::Result<Option<Arrival>> {
        self.writer.burst.end(self.stream.socket());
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
            self.alarm.set(waker, room);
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
