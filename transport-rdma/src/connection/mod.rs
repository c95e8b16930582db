//! The state of one link.
//!
//! - Frames are records in one ordered stream, which the first open rail carries, or else the socket.
//! - A large payload stays with the sender. The receiver reads it over whichever rail is next.
//! - The sender keeps records and payloads until it gets credit for them, so a failure loses none.
//! - Once a rail is closed, nothing is posted until the peer has closed it too. So a write that
//!   was held up in the network never lands on memory that has been used again.

mod failover;
mod receiving;
mod sending;
mod transfer;
mod windows;

use std::{collections::VecDeque, io, sync::Arc, task::Waker};

use rankwire_transport_api::link::Arrival;

use self::{sending::Lent, transfer::Transfer, windows::Windows};
use crate::{
    host::Seat,
    pool::Pool,
    rail::Rail,
    ring::{CELL, Credit, Inbox, Outbox, Shape, Word, malformed},
    side::Side,
    verbs::Pages,
};

pub use self::windows::Request;
/// How many remote payloads may be under way in each direction.
const DEPTH: usize = 16;
/// An idle rail is polled only this often, since it can only bring news of a failure.
const SWEEP_EVERY: u8 = 64;

/// What a setup hands over.
pub struct Parts {
    /// In the same order at both ends.
    pub rails: Vec<Rail>,
    pub rings: Pages,
    pub shape: Shape,
    pub pool: Arc<Pool>,
    pub seat: Seat,
    pub side: Side,
    /// This rank and the peer, as messages name them.
    pub ranks: [String; 2],
    /// Whether this end is the one that reports a failed rail.
    pub warns: bool,
}

pub struct Connection {
    // Declared first, so that the devices stop before any memory is given back.
    rails: Vec<Option<Rail>>,
    /// The first of them that is open.
    carrier: Option<usize>,
    until_sweep: u8,
    failures: failover::Failures,
    rings: Pages,
    shape: Shape,
    outbox: Outbox,
    inbox: Inbox,
    /// The frame being shown, with the length of its record, and whether its payload is remote.
    head: Option<(Arrival, usize, bool)>,
    lent: VecDeque<Lent>,
    /// How many payloads the peer has read.
    returned: u64,
    /// The remote payloads of the records that are scanned and not consumed.
    fetches: VecDeque<Transfer>,
    reads: receiving::Reads,
    windows: Windows,
    side: Side,
    /// Whether a sender has found no room, and nothing has come from the peer since.
    stalled: bool,
    end: Option<io::Error>,
    pool: Arc<Pool>,
    seat: Seat,
    ranks: [String; 2],
    warns: bool,
}

impl Connection {
    pub fn new(Parts { rails, rings, shape, pool, seat, side, ranks, warns }: Parts) -> Self {
        Self {
            carrier: (!rails.is_empty()).then_some(0),
            rails: rails.into_iter().map(Some).collect(),
            until_sweep: 0,
            failures: Default::default(),
            rings,
            shape,
            outbox: Outbox::default(),
            inbox: Inbox::default(),
            head: None,
            lent: VecDeque::new(),
            returned: 0,
            fetches: VecDeque::new(),
            reads: Default::default(),
            windows: Windows::default(),
            side,
            stalled: false,
            end: None,
            pool,
            seat,
            ranks,
            warns,
        }
    }

    /// Takes in what has happened, and does all that can be done without waiting.
    #[inline]
    fn advance(&mut self) {
        if self.end.is_none()
            && let Err(error) = self.try_to_advance()
        {
            self.finish(error);
        }
    }

    #[inline]
    fn try_to_advance(&mut self) -> io::Result<()> {
        let is_stirred = self.side.was_stirred();
        let sweeps = self.until_sweep == 0;
        self.until_sweep = if sweeps { SWEEP_EVERY } else { self.until_sweep - 1 };
        for index in 0..self.rails.len() {
            let is_busy = || self.rails[index].as_ref().is_some_and(Rail::is_busy);
            if Some(index) == self.carrier || sweeps || is_busy() {
                self.poll_rail(index)?;
            }
        }
        if is_stirred || self.carrier.is_none() {
            self.listen()?;
        }
        self.scan()?;
        if !self.fetches.is_empty() || !self.windows.is_idle() {
            self.move_transfers();
        }
        self.transmit();
        Ok(())
    }

    #[inline]
    fn poll_rail(&mut self, index: usize) -> io::Result<()> {
        let Some(rail) = &mut self.rails[index] else { return Ok(()) };
        let (mut arrived, mut credit, mut news) = (0, None, None);
        let polled = rail.poll(&self.seat.host.counters, |number, len| {
            arrived += (len - len % CELL) as u64;
            match Word::from(number) {
                Word::Credit(latest) => credit = Some(latest),
                Word::Closed { rails, cells } => news = Some((rails, cells)),
            }
        });
        self.inbox.arrived += arrived;
        if let Some(credit) = credit {
            rail.tally.writes_credited = credit.writes;
            self.take_credit(credit)?;
        }
        match polled {
            Ok(moved) => self.stalled &= !moved,
            Err(breakdown) => self.close_rail(index, Some(breakdown)),
        }
        news.map_or(Ok(()), |(rails, cells)| {
            self.on_closed(rails.into(), self.outbox.locate(cells))
        })
    }

    #[inline]
    fn take_credit(&mut self, credit: Credit) -> io::Result<()> {
        let freed = self.outbox.locate(credit.cells);
        let reads = usize::from(credit.reads.wrapping_sub(self.returned as u8));
        if freed > self.outbox.written || reads > self.lent.len() {
            return Err(malformed("credit for more than was sent"));
        }
        self.outbox.freed = freed;
        self.lent.drain(..reads);
        self.returned += reads as u64;
        Ok(())
    }

    /// Ends the link. The frames that have arrived whole are still shown, and then `error`.
    #[cold]
    fn finish(&mut self, mut error: io::Error) {
        if error.kind() != io::ErrorKind::InvalidData
            && let Err(worse) = (0..self.rails.len())
                .try_for_each(|index| self.poll_rail(index))
                .and_then(|()| self.scan())
        {
            error = worse;
        }
        self.note_completions();
        self.rails.fill_with(|| None);
        (self.carrier, self.end) = (None, Some(error));
        self.lent.clear();
        self.windows.end();
        self.seat.bell.ring();
    }

    /// Has the bell ring at the next completion.
    fn arm_rails(&mut self) {
        self.until_sweep = 0;
        for index in 0..self.rails.len() {
            if let Some(Err(error)) = self.rails[index].as_mut().map(|rail| rail.queue.arm()) {
                self.close_rail(index, Some(error.into()));
            }
        }
    }

    pub fn arm(&mut self, waker: &Waker, room: bool) {
        self.seat.bell.set_engine(Some(waker));
        self.arm_rails();
        self.advance();
        if room && !self.stalled || !matches!(self.show(), Ok(None)) {
            waker.wake_by_ref();
        }
    }

    pub fn disarm(&mut self) {
        self.seat.bell.set_engine(None);
    }

    pub fn has_socket(&self) -> bool {
        !self.side.is_cut_off()
    }

    pub fn rail_names(&self) -> Vec<String> {
        let mut names = Vec::new();
        for Rail { ports: [port, _], .. } in self.rails.iter().flatten() {
            if !names.contains(port) {
                names.push(port.clone());
            }
        }
        if names.is_empty() { vec!["tcp".into()] } else { names }
    }
}
