//! Writing frames straight from the caller's memory.

use std::{io::IoSlice, net::TcpStream};

use rankwire_core::{frame::Header, link::Sent};
use rustix::{
    io::Errno,
    net::{self, SendAncillaryBuffer, SendFlags},
};

use crate::wire::{LARGEST_PAYLOAD, PREAMBLE, Preamble};

/// Up to this size, one buffer costs the kernel less than three.
const GATHER_UP_TO: usize = 512;

#[derive(Default)]
pub struct Writer {
    /// The rest of a frame that the socket took only part of. Its owner may not be polled again.
    held: Vec<u8>,
    written: usize,
}

/// Why a socket fails is the reader's to report, after what has arrived.
fn or_nothing(written: Result<usize, Errno>) -> usize {
    written.unwrap_or(0)
}

impl Writer {
    pub fn send(&mut self, socket: &TcpStream, header: Header, prefix: &[u8], body: &[u8]) -> Sent {
        if !self.flush(socket) {
            return Sent::Full;
        }
        let body = &body[..body.len().min(LARGEST_PAYLOAD - prefix.len())];
        let preamble = Preamble::new(header, prefix.len() + body.len());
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
            return Sent::Taken(body.len());
        }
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
