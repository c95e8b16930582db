//! One link over several ordered streams of bytes: a pair's TCP connections, or its QUIC streams.
//!
//! Small frames take the first lane. The [`Carrier`] picks the lane of each bulk frame, and the
//! receiver restores as much of the [order] as the frames need.

mod inlet;
mod order;
mod outlet;
#[cfg(test)]
mod tests;

use std::{io, task::Waker, time::Instant};

use bytemuck::{Pod, Zeroable};
use rankwire_transport_api::{
    alarm::Watch,
    frame::Header,
    link::{Arrival, Link, Sent},
    span::Span,
};

use self::{
    inlet::{Front, Inlet},
    order::{Counts, Numbering, Position},
    outlet::Outlet,
};
use crate::wire::Preamble;

/// A longer payload is bulk.
const LONGEST_SMALL: usize = 16 << 10;
/// The longest payload, and so the unit in which lanes share a transfer.
const STRIPE: usize = 128 << 10;

/// What precedes each payload on a lane.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Label {
    preamble: Preamble,
    place: Position,
}

/// The streams under a link. No method blocks.
pub trait Carrier: Send {
    fn lanes(&self) -> usize;

    /// Takes in what has reached this host. Returns whether another read may bring something.
    fn refresh(&mut self) -> bool {
        false
    }

    /// Returns 0 if nothing has come, and an error once nothing more will.
    fn read(&mut self, lane: usize, buffer: &mut [u8]) -> io::Result<usize>;

    /// How many bytes are sure to be there for reading.
    fn readable(&mut self, _lane: usize) -> usize {
        0
    }

    /// Returns how many bytes were taken. A failure is for reading to report.
    fn write(&mut self, lane: usize, parts: [&[u8]; 3]) -> usize;

    /// Sends on what it has taken and not sent. Returns whether there is no more of that.
    fn flush(&mut self, _lane: usize) -> bool {
        true
    }

    /// The lane for a bulk frame. `held` tells how many bytes wait to be written to a lane.
    fn choose(&mut self, len: usize, is_loose: bool, held: impl Fn(usize) -> usize) -> usize;

    /// Hears that a bulk frame went where [`choose`](Self::choose) said.
    fn note_sent(&mut self, _lane: usize, _len: usize) {}

    /// Like [`Link::arm`], for what `watch` says of each lane.
    fn arm(&mut self, waker: &Waker, watch: impl Fn(usize) -> Watch);

    fn disarm(&mut self);

    fn rails(&self) -> Vec<String>;
}

pub struct Lanes<C> {
    carrier: C,
    inlets: Vec<Inlet>,
    outlets: Vec<Outlet>,
    numbering: Numbering,
    delivered: Counts,
    /// The frame that is being consumed, and its lane.
    head: Option<(usize, Arrival)>,
    /// Who is owed a wake-up for the next frame.
    armed: Option<Waker>,
}

impl<C: Carrier> Lanes<C> {
    pub fn new(carrier: C) -> Self {
        Self {
            inlets: (0..carrier.lanes()).map(Inlet::new).collect(),
            outlets: (0..carrier.lanes()).map(Outlet::new).collect(),
            carrier,
            numbering: Numbering::default(),
            delivered: Counts::default(),
            head: None,
            armed: None,
        }
    }

    /// The oldest frame that is due and has all arrived, with its lane.
    fn find(&mut self) -> io::Result<Option<(usize, Front)>> {
        let mut oldest = None::<(i32, usize, Front)>;
        for (lane, inlet) in self.inlets.iter_mut().enumerate() {
            let Some(front) = inlet.look(&mut self.carrier)? else { continue };
            let distance = self.delivered.distance_to(&front.place);
            if self.delivered.admits(&front.place)
                && oldest.is_none_or(|(least, ..)| distance < least)
                && inlet.gather(&mut self.carrier, front.len)
            {
                oldest = Some((distance, lane, front));
                if distance <= 0 {
                    break;
                }
            }
        }
        Ok(oldest.map(|(_, lane, front)| (lane, front)))
    }

    /// Whether the lane's first frame waits for one on another lane.
    fn is_waiting(&self, inlet: &Inlet) -> bool {
        inlet.front.is_some_and(|front| !self.delivered.admits(&front.place))
    }

    /// Whether a lane has been cut, or no byte that may still come would make a frame due.
    fn is_stuck(&self) -> bool {
        let is_cut = |inlet: &Inlet| {
            inlet.ended.as_ref().is_some_and(|it| it.kind() != io::ErrorKind::UnexpectedEof)
        };
        self.inlets.iter().any(is_cut)
            || self.inlets.iter().all(|inlet| inlet.ended.is_some() || self.is_waiting(inlet))
    }

    #[cold]
    fn failure(&self) -> io::Error {
        match self.inlets.iter().find_map(|inlet| inlet.ended.as_ref()) {
            Some(error) => io::Error::new(error.kind(), error.to_string()),
            None => io::Error::new(io::ErrorKind::InvalidData, "frames that wait for each other"),
        }
    }

    fn advance(&mut self, len: usize) {
        let Some((lane, head)) = &mut self.head else { return };
        (head.consumed, head.remaining) = (head.consumed + len, head.remaining - len);
        if head.remaining == 0 {
            self.inlets[*lane].front.take().inspect(|front| self.delivered.add(&front.place));
            self.head = None;
        }
    }
}

impl<C: Carrier> Link for Lanes<C> {
    fn send(&mut self, header: Header, prefix: &[u8], body: &[u8]) -> Sent {
        let body = &body[..body.len().min(STRIPE - prefix.len())];
        let len = prefix.len() + body.len();
        let is_bulk = len > LONGEST_SMALL;
        let is_loose = is_bulk && header.may_be_overtaken();
        let held = |lane: usize| self.outlets[lane].held();
        let lane = if is_bulk { self.carrier.choose(len, is_loose, held) } else { 0 };
        let place = self.numbering.place(is_loose, header.is_fence(), Instant::now);
        let label = Label { preamble: Preamble::new(header, len), place };
        let parts = [bytemuck::bytes_of(&label), prefix, body];
        let sent = self.outlets[lane].send(&mut self.carrier, parts);
        if sent != Sent::Full {
            self.numbering.sent.add(&place);
            if is_bulk {
                self.carrier.note_sent(lane, len);
            }
        }
        sent
    }

    fn flush(&mut self) -> bool {
        let flushed = self.outlets.iter_mut().map(|outlet| outlet.flush(&mut self.carrier));
        flushed.filter(|is_empty| !is_empty).count() == 0
    }

    fn peek(&mut self) -> io::Result<Option<Arrival>> {
        if self.head.is_none() {
            let mut found = self.find()?;
            if found.is_none() && self.carrier.refresh() {
                found = self.find()?;
            }
            let Some((lane, Front { header, len, .. })) = found else {
                return if self.is_stuck() { Err(self.failure()) } else { Ok(None) };
            };
            self.head = Some((lane, Arrival { header, consumed: 0, remaining: len }));
            // A read can empty the carrier before it is seen ready, and leave later frames buffered.
            self.armed.take().into_iter().for_each(Waker::wake);
        }
        Ok(self.head.map(|(_, arrival)| arrival))
    }

    fn lead(&self) -> i32 {
        let front = self.head.and_then(|(lane, _)| self.inlets[lane].front);
        front.map_or(0, |front| self.delivered.distance_to(&front.place))
    }

    fn payload(&mut self) -> io::Result<Span<'_>> {
        let Some((lane, Arrival { remaining, .. })) = self.head else { return Ok([][..].into()) };
        if remaining > 0 && self.inlets[lane].buffered().is_empty() {
            self.inlets[lane].fill(&mut self.carrier, remaining);
            if self.inlets[lane].ended.is_some() {
                return Err(self.failure());
            }
        }
        Ok(Span::from(self.inlets[lane].buffered()).take(remaining))
    }

    fn consume(&mut self, len: usize) {
        if let Some((lane, _)) = self.head {
            self.inlets[lane].skip(len);
            self.advance(len);
        }
    }

    fn read_into(&mut self, destination: &mut [u8]) -> io::Result<usize> {
        let Some((lane, Arrival { remaining, .. })) = self.head else { return Ok(0) };
        let (inlet, wanted) = (&mut self.inlets[lane], remaining.min(destination.len()));
        let mut len = wanted.min(inlet.buffered().len());
        destination[..len].copy_from_slice(&inlet.buffered()[..len]);
        inlet.skip(len);
        if len < wanted {
            len += self.carrier.read(lane, &mut destination[len..wanted])?;
        }
        self.advance(len);
        Ok(len)
    }

    fn arm(&mut self, waker: &Waker, room: bool) {
        let is_full = |outlet: &Outlet| outlet.refused || !outlet.is_flushed();
        if self.head.is_some()
            || self.is_stuck()
            || self.inlets.iter().any(|inlet| inlet.has_buffered() && !self.is_waiting(inlet))
            || room && !self.outlets.iter().any(is_full)
        {
            return waker.wake_by_ref();
        }
        self.armed = Some(waker.clone());
        let Self { carrier, inlets, outlets, delivered, .. } = self;
        carrier.arm(waker, |lane| match &inlets[lane] {
            Inlet { ended: Some(_), .. } => Watch::default(),
            Inlet { front, .. } => Watch {
                bytes: front.is_none_or(|front| delivered.admits(&front.place)),
                room: room && is_full(&outlets[lane]),
            },
        });
    }

    fn disarm(&mut self) {
        self.armed = None;
        self.outlets.iter_mut().for_each(|outlet| outlet.refused = false);
        self.carrier.disarm();
    }

    fn peek_nanos(&self) -> u32 {
        // Less than the system calls take: a reply is microseconds away, so bursts should be long.
        200
    }

    fn whole_frame(&self) -> usize {
        STRIPE
    }

    fn rails(&self) -> Vec<String> {
        self.carrier.rails()
    }
}
