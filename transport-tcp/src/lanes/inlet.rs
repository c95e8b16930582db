//! Reading one lane.

use std::io;

use rankwire_transport_api::frame::{Header, WHOLE_FRAME};

use super::{Carrier, Label, order::Position};

const LABEL: usize = size_of::<Label>();
/// Read at a frame's start. More would copy more of a bulk payload twice.
const BATCH: usize = 2 * WHOLE_FRAME;

/// The first frame of a lane.
#[derive(Clone, Copy)]
pub struct Front {
    pub header: Header,
    pub place: Position,
    pub len: usize,
}

#[derive(Default)]
pub struct Inlet {
    lane: usize,
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    pub front: Option<Front>,
    /// Why nothing more will come.
    pub ended: Option<io::Error>,
}

impl Inlet {
    pub fn new(lane: usize) -> Self {
        Self { lane, ..Self::default() }
    }

    pub fn buffered(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    pub fn skip(&mut self, len: usize) {
        self.start += len;
    }

    /// Reads until `len` bytes are buffered, or none are left to read. Fewer must be buffered now.
    pub fn fill(&mut self, carrier: &mut impl Carrier, len: usize) {
        if self.ended.is_some() {
            return;
        }
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.buffer.len() < len {
            self.buffer.resize(len, 0);
        }
        match carrier.read(self.lane, &mut self.buffer[self.end..len]) {
            Ok(read) => self.end += read,
            Err(error) => self.ended = Some(error),
        }
    }

    /// The first frame, once its label has come.
    pub fn look(&mut self, carrier: &mut impl Carrier) -> io::Result<Option<Front>> {
        if self.front.is_none() && self.buffered().len() < LABEL {
            self.fill(carrier, BATCH);
        }
        if self.front.is_none()
            && let Some(label) = self.buffered().get(..LABEL)
        {
            let Label { preamble, place } = bytemuck::pod_read_unaligned(label);
            let len = preamble.len().ok_or_else(crate::wire::no_frame)?;
            self.front = Some(Front { header: preamble.header, place, len });
            self.start += LABEL;
        }
        Ok(self.front)
    }

    /// Whether all `len` bytes of the first frame's payload can be had without waiting.
    ///
    /// A frame that is handed out half arrived would hold up the other lanes. So one that trickles
    /// in is gathered here, while one that lies whole in the carrier is left there, to save a copy.
    pub fn gather(&mut self, carrier: &mut impl Carrier, len: usize) -> bool {
        let missing = len.saturating_sub(self.buffered().len());
        if missing == 0 || len > WHOLE_FRAME && carrier.readable(self.lane) >= missing {
            return true;
        }
        self.fill(carrier, len + LABEL);
        self.buffered().len() >= len
    }

    /// Whether [`look`](Self::look) or [`gather`](Self::gather) would succeed without reading.
    pub fn has_buffered(&self) -> bool {
        self.buffered().len() >= self.front.map_or(LABEL, |front| front.len)
    }
}
