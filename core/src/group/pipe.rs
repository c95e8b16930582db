//! A pipe is the stream of bytes that one rank sends another during one collective.
//!
//! The sender may run a window ahead of what the receiver has taken, so the bytes that wait here
//! are bounded however late the receiver is polled.

use std::{collections::VecDeque, io};

use super::table::Groups;
use crate::{
    engine::{
        dispatch::{discard, worth_leaving},
        links::Links,
        parked::{Key, Parked},
        stash::Piece,
        waiter::Patience,
    },
    frame::{Header, OVERFLOWED},
    link::Arrival,
};

/// What came for a pipe while its collective was not being polled.
#[derive(Default)]
pub(crate) struct Pipe {
    /// In order of offset.
    pub pieces: VecDeque<Piece>,
    /// How much of the opposite pipe the peer has taken.
    pub taken: u64,
    /// Whether a frame has said that the collective has overflowed.
    pub has_overflowed: bool,
}

impl Groups {
    pub fn on_pipe(
        &mut self,
        links: &mut Links,
        parked: &mut Parked,
        peer: usize,
        arrival: &Arrival,
        patience: Patience,
    ) -> io::Result<bool> {
        let Some(link) = links.link(peer) else { return Ok(false) };
        let (group, sequence) = (arrival.header.route, arrival.header.sequence());
        let Some(state) = self.get(group).filter(|state| state.expects(sequence)) else {
            return discard(link, arrival);
        };
        parked.wake(Key::Call { group, sequence });
        if worth_leaving(arrival, patience) {
            return Ok(false);
        }
        let piece = Piece::take(link, arrival, arrival.header.offset())?;
        if piece.bytes.is_empty() {
            return Ok(arrival.remaining == 0);
        }
        let Pipe { pieces, has_overflowed, .. } = state.pipes.entry((sequence, peer)).or_default();
        *has_overflowed |= arrival.header.value & OVERFLOWED != 0;
        pieces.insert(pieces.partition_point(|known| known.offset < piece.offset), piece);
        Ok(true)
    }

    pub fn on_taken(&mut self, parked: &mut Parked, peer: usize, header: Header) {
        let (group, sequence) = (header.route, header.sequence());
        if let Some(state) = self.get(group).filter(|state| state.expects(sequence)) {
            state.pipes.entry((sequence, peer)).or_default().taken = header.value;
            parked.wake(Key::Call { group, sequence });
        }
    }
}
