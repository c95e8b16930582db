//! Writing frames straight from the caller's memory.

use std::{io::IoSlice, net::TcpStream};

use rankwire_core::{
    frame::{Header, WHOLE_FRAME},
    link::Sent,
};
use rustix::{
    io::Errno,
    net::{self, SendAncillaryBuffer, SendFlags},
};
use socket2::SockRef;

use crate::{
    burst::Burst,
    wire::{LARGEST_PAYLOAD, PREAMBLE, Preamble},
};

/// Up to this size, one buffer costs the kernel less than three.
const GATHER_UP_TO: usize = 512;

#[derive(Default)]
pub struct Writer {
    /// The rest of a frame that the socket took only part of. Its owner may not be polled again.
    held: Vec<u8>,
    written: usize,
    pub burst: Burst,
}

/// Why a socket fails is the reader's to report, after what has arrived.
fn or_nothing(written: Result<usize, Errno>) -> usize {
    written.unwrap_or(0)
}

/// The longest payload whose frame ends with a full segment. A short one would cost as much.
fn whole_segments(socket: &TcpStream) -> usize {
    let segment = SockRef::from(socket).tcp_mss().map_or(1, |len| len as usize);
    LARGEST_PAYLOAD - (PREAMBLE + LARGEST_PAYLOAD) % segment.clamp(1, 1 << 16)
}

impl Writer {
    pub fn send(&mut self, socket: &TcpStream, header: Header, prefix: &[u8], body: &[u8]) -> Sent {
        if !self.flush(socket) {
            return Sent::Full;
        }
        let is_cut = prefix.len() + body.len() > LARGEST_PAYLOAD;
        let body = if is_cut { &body[..whole_segments(socket) - prefix.len()] } else { body };
        let is_in_burst = self.burst.admits(socket, prefix.len() + body.len() <= WHOLE_FRAME);
        let preamble = Preamble::new(header, prefix.len() + body.len()).in_burst(is_in_burst);
        let parts = [bytemuck::bytes_of(&preamble), prefix, body];
        let len = PREAMBLE + prefix.len() + body.len();
        let mut written = or_nothing(if len <= GATHER_UP_TO {
            let (mut frame, mut end) = ([0; GATHER_UP_TO], 0);
            for part in parts {
                frame[end..end + part.len()].copy_from_slice(part);
                end += part.len();
            }
            net::send(socket, &frame[..len], SendFlags::NOSIGNAL)
        } else {
            let no_control = &mut SendAncillaryBuffer::default();
            net::sendmsg(socket, &parts.map(IoSlice::new), no_control, SendFlags::NOSIGNAL)
        });
        if written == len {
            self.burst.count(socket, is_in_burst);
            return Sent::Taken(body.len());
        }
        self.burst.end(socket);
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
    pub fn flush(&mut self, socket: &TcpStream) -> bool {
        if !self.held.is_empty() {
            self.written +=
                or_nothing(net::send(socket, &self.held[self.written..], SendFlags::NOSIGNAL));
            if self.written == self.held.len() {
                self.held.clear();
                self.written = 0;
            }
        }
        self.held.is_empty()
    }
}
