//! The state of one link.
//!
//! - Frames are records in one ordered stream, which the first open rail carries, or else the socket.
//! - A large payload stays with the sender. The receiver reads it over whichever rail is next.
//! - The sender keeps records and payloads until it gets credit for them, so a failure loses none.
//! - A rail that is closed is tried again from time to time.
//! - Once a rail is closed, nothing is posted until the peer has closed it too. So a write that
//!   was held up in the network never lands on memory that has been used again.

mod devices;
mod failover;
mod receiving;
mod reopening;
mod sending;
mod transfer;
mod windows;

use std::{collections::VecDeque, io, sync::Arc, task::Waker, time::Duration};

use rankwire_transport_api::link::{Arrival, Pair};
use tokio::runtime::Handle;

use self::{sending::Lent, transfer::Transfer, windows::Windows};
use crate::{
    host::Seat,
    pages::Pages,
    pool::Pool,
    port_pair::PortPair,
    rail::Rail,
    ring::{CELL, Credit, Inbox, Outbox, Shape, Word, malformed},
    side::Side,
};

pub use self::{
    devices::DeviceKey,
    windows::{Progress, Request},
};
/// How many remote payloads may be under way in each direction.
const DEPTH: usize = 16;
/// An idle rail is polled only this often, since it can only bring news of a failure.
const SWEEP_EVERY: u8 = 64;

pub struct Connection {
    // Declared first, so that the devices stop before any memory is given back.
    rails: Vec<Option<Rail>>,
    /// Those of each.
    ports: Vec<Arc<PortPair>>,
    /// The rail that carries this end's records, and the one on which the peer's came last.
    carrier: Option<usize>,
    heard_on: usize,
    reopening: reopening::Reopening,
    until_sweep: u8,
    failures: failover::Failures,
    rings: Arc<Pages>,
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
    /// For each GPU by its PCI address, the rails that are nearest to it.
    nearest: Vec<(String, u8)>,
    side: Side,
    /// Whether a sender has found no room, and nothing has come from the peer since.
    stalled: bool,
    end: Option<io::Error>,
    pool: Arc<Pool>,
    seat: Seat,
    /// This rank and the peer, as messages name them.
    ranks: [String; 2],
    /// Whether this end is the one that reports a failed rail, and tries it again.
    leads: bool,
    peer_timeout: Duration,
    runtime: Handle,
}

impl Connection {
    /// Call this on the progress thread. The `rails` are in the same order at both ends.
    pub fn new(
        rails: Vec<(Arc<PortPair>, Option<Rail>)>,
        rings: Arc<Pages>,
        pool: Arc<Pool>,
        side: Side,
        seat: Seat,
        ranks: [String; 2],
        pair: &Pair,
    ) -> Self {
        let (ports, mut rails): (_, Vec<_>) = rails.into_iter().unzip();
        rails.iter_mut().flatten().for_each(|rail| rail.is_usable = true);
        let mut connection = Self {
            carrier: rails.iter().position(Option::is_some),
            rails,
            ports,
            heard_on: 0,
            reopening: Default::default(),
            until_sweep: 0,
            failures: Default::default(),
            rings,
            shape: Shape::for_job(pair.roster.first_size),
            outbox: Outbox::default(),
            inbox: Inbox::default(),
            head: None,
            lent: VecDeque::new(),
            returned: 0,
            fetches: VecDeque::new(),
            reads: Default::default(),
            windows: Windows::default(),
            nearest: Vec::new(),
            side,
            stalled: false,
            end: None,
            pool,
            seat,
            ranks,
            leads: pair.settings.rank < pair.peer,
            peer_timeout: pair.settings.peer_timeout,
            runtime: Handle::current(),
        };
        connection.tend_closed_rails();
        connection
    }

    /// Has the link look at its timers after `delay`.
    fn stir_after(&self, delay: Duration) {
        let stir = self.side.stirrer(&self.seat.bell);
        self.runtime.spawn(async move {
            tokio::time::sleep(delay).await;
            stir();
        });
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
            let serves = |rail: &Rail| !self.lent.is_empty() && !rail.queue.is_offloaded();
            let is_busy =
                || self.rails[index].as_ref().is_some_and(|rail| rail.is_busy() || serves(rail));
            if Some(index) == self.carrier || index == self.heard_on || sweeps || is_busy() {
                self.poll_rail(index)?;
            }
        }
        if is_stirred || self.carrier.is_none() {
            self.listen()?;
            self.tend_closed_rails();
        }
        self.scan()?;
        if !self.fetches.is_empty() || !self.windows.is_idle() {
            self.check_lost_writes()?;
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
                Word::Closed { closes, cells } => news = Some((closes, cells)),
            }
        });
        self.inbox.arrived += arrived;
        if let Some(credit) = credit {
            (rail.tally.writes_credited, self.heard_on) = (credit.writes, index);
            self.take_credit(credit)?;
        }
        match polled {
            Ok(moved) => self.stalled &= !moved,
            Err(breakdown) => self.close_rail(index, Some(breakdown)),
        }
        news.map_or(Ok(()), |(closes, cells)| {
            self.on_closed(self.failures.widen(closes), self.outbox.locate(cells))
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
        self.reopening = Default::default();
        (0..self.ports.len()).for_each(|index| self.retain_reachable(index));
        self.lent.clear();
        self.windows.end();
        self.seat.bell.ring();
    }

    /// A provider may go on serving the peer's reads and writes after their rail has been closed.
    fn retain_reachable(&self, index: usize) {
        let reachable =
            (Vec::from_iter(self.lent.iter().filter_map(Lent::allocation)), self.windows.exposed());
        if !reachable.0.is_empty() || !reachable.1.is_empty() {
            self.ports[index].adapter.nic.retain(Box::new(reachable));
        }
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
        self.rails.iter_mut().flatten().for_each(|rail| rail.queue.disarm());
    }

    /// Whether a fruitless poll costs no system call.
    pub fn is_offloaded(&self) -> bool {
        self.rails.iter().flatten().all(|rail| rail.queue.is_offloaded())
    }

    pub fn has_socket(&self) -> bool {
        !self.side.is_cut_off()
    }

    fn usable_rails(&self) -> impl Iterator<Item = (usize, &Rail)> {
        let open =
            self.rails.iter().enumerate().filter_map(|(index, rail)| Some((index, rail.as_ref()?)));
        open.filter(|(_, rail)| rail.is_usable)
    }

    pub fn rail_names(&self) -> Vec<String> {
        let mut names = Vec::new();
        for ports in self.usable_rails().map(|(index, _)| &self.ports[index]) {
            if !names.contains(&ports.ports[0].name) {
                names.push(ports.ports[0].name.clone());
            }
        }
        if names.is_empty() { vec!["tcp".into()] } else { names }
    }
}
