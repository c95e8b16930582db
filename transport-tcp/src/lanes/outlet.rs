//! Writing one lane.

use rankwire_transport_api::link::Sent;

use super::Carrier;

#[derive(Default)]
pub struct Outlet {
    lane: usize,
    /// The rest of a frame that the lane took only part of.
    held: Vec<u8>,
    written: usize,
    /// Whether a sender has found the lane full.
    pub refused: bool,
    /// Whether the carrier holds some of what it has taken.
    is_behind: bool,
}

impl Outlet {
    pub fn new(lane: usize) -> Self {
        Self { lane, ..Self::default() }
    }

    pub fn held(&self) -> usize {
        self.held.len() - self.written
    }

    pub fn is_flushed(&self) -> bool {
        self.held.is_empty() && !self.is_behind
    }

    /// Sends a label, a prefix and a body, all or none.
    pub fn send(&mut self, carrier: &mut impl Carrier, parts: [&[u8]; 3]) -> Sent {
        let mut written = if self.flush(carrier) { carrier.write(self.lane, parts) } else { 0 };
        if written == 0 {
            self.refused = true;
            return Sent::Full;
        }
        for part in parts {
            let skipped = written.min(part.len());
            self.held.extend_from_slice(&part[skipped..]);
            written -= skipped;
        }
        self.is_behind = !carrier.flush(self.lane);
        if self.is_flushed() { Sent::Accepted(parts[2].len()) } else { Sent::Held(parts[2].len()) }
    }

    pub fn flush(&mut self, carrier: &mut impl Carrier) -> bool {
        if !self.held.is_empty() {
            self.written += carrier.write(self.lane, [&self.held[self.written..], &[], &[]]);
            if self.held() == 0 {
                self.held.clear();
                self.written = 0;
            }
        }
        self.is_behind = !carrier.flush(self.lane);
        self.is_flushed()
    }
}
