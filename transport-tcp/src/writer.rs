//! Writing frames straight from the caller's memory.

use std::net::TcpStream;

use rankwire_core::{
    frame::{Header, WHOLE_FRAME},
    link::Sent,
    noise::RECORD,
    stream::Stream,
};
use socket2::SockRef;

use crate::{
    burst::Burst,
    wire::{LARGEST_PAYLOAD, PREAMBLE, Preamble},
};

#[derive(Default)]
pub struct Writer {
    /// The rest of a frame that the socket took only part of. Its owner may not be polled again.
    held: Vec<u8>,
    written: usize,
    pub burst: Burst,
}

/// The longest payload whose frame ends with a full segment. A short one would cost as much.
fn whole_segments(socket: &TcpStream) -> usize {
    let segment = SockRef::from(socket).tcp_mss().map_or(1, |len| len as usize);
    LARGEST_PAYLOAD - (PREAMBLE + LARGEST_PAYLOAD) % segment.clamp(1, 1 << 16)
}

impl Writer {
    pub fn send(
        &mut self,
        stream: &mut Stream,
        header: Header,
        prefix: &[u8],
        body: &[u8],
    ) -> Sent {
        if !self.flush(stream) {
            return Sent::Full;
        }
        let body = match prefix.len() + body.len() {
            ..=LARGEST_PAYLOAD => body,
            _ if stream.is_encrypted() => {
                &body[..(LARGEST_PAYLOAD - prefix.len()) / RECORD * RECORD]
            }
            _ => &body[..whole_segments(stream.socket()) - prefix.len()],
        };
        let is_in_burst =
            self.burst.admits(stream.socket(), prefix.len() + body.len() <= WHOLE_FRAME);
        let preamble = Preamble::new(header, prefix.len() + body.len()).in_burst(is_in_burst);
        let parts = [bytemuck::bytes_of(&preamble), prefix, body];
        let len = PREAMBLE + prefix.len() + body.len();
        let mut written = stream.write(parts);
        if written == len && stream.held() == 0 {
            self.burst.count(stream.socket(), is_in_burst);
            return Sent::Taken(body.len());
        }
        self.burst.end(stream.socket());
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
    pub fn flush(&mut self, stream: &mut Stream) -> bool {
        if !self.held.is_empty() {
            self.written += stream.write([&self.held[self.written..], &[], &[]]);
            if self.written == self.held.len() {
                self.held.clear();
                self.written = 0;
            }
        }
        self.held.is_empty() && stream.flush()
    }
}
