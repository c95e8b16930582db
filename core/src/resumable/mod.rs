//! A link that outlives its connections.
//!
//! Each end keeps what it has sent until the other confirms it. When a connection breaks, the link
//! only shows no frames and no room, and asks for another. On each new connection:
//!
//! ```text
//! Missing... Position    what this end has received. Nothing else is sent until the other's has come
//! Restart                it has come, so the frames that follow are numbered anew
//! frames                 first those that the other end lacks, in their old order
//! ```
//!
//! An end that has not seen the `Restart` tells its old position again, so any step may be cut short.

mod received;
mod sent;

use std::{
    collections::VecDeque,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::Waker,
};

use parking_lot::Mutex;
use rankwire_transport_api::{
    frame::{Header, Kind},
    link::{Arrival, Link, Sent},
    span::Span,
};

use self::{
    received::{Position, Received, weight},
    sent::Unconfirmed,
};
use crate::{
    chores::{Chore, Chores},
    protocol::malformed,
};

/// The most that is kept for one peer, and so the most in flight.
const WINDOW: usize = 32 << 20;
/// A receiver confirms after this much. The more peers it has, the sooner.
const CONFIRM_AFTER: std::ops::RangeInclusive<usize> = 64 << 10..=1 << 20;

// The notes, as the context of a `Kind::Resume` frame.
/// All frames before the value have been consumed.
const CONFIRMED: u64 = 0;
/// The frame of that value is lacking, after as many bytes as the sequence says.
const MISSING: u64 = 1;
/// The sequence is the generation, and the value the next frame.
const POSITION: u64 = 2;
const RESTART: u64 = 3;

/// A broken connection.
#[derive(Clone)]
pub(crate) struct Outage {
    pub reason: String,
    /// Whether the peer may lack some of what was sent.
    pub has_unconfirmed: bool,
}

/// The engine's hold on a [`Resumable`], which works while that is checked out.
#[derive(Default)]
pub(crate) struct Handle {
    has_offer: AtomicBool,
    state: Mutex<Change>,
}

#[derive(Default)]
struct Change {
    outage: Option<Outage>,
    offer: Option<Box<dyn Link>>,
}

impl Handle {
    /// `None` also once a new connection has been offered.
    pub fn outage(&self) -> Option<Outage> {
        let Change { outage, offer } = &*self.state.lock();
        outage.clone().filter(|_| offer.is_none())
    }

    /// The link changes over to `connection` at its next peek.
    pub fn offer(&self, connection: Box<dyn Link>) {
        let unused = self.state.lock().offer.replace(connection);
        self.has_offer.store(true, SeqCst);
        drop(unused);
    }
}

/// What lasts as long as one connection.
struct Current {
    link: Box<dyn Link>,
    /// How many frames it has taken, notes included.
    count: u64,
    notes: VecDeque<Header>,
    is_holding: bool,
    received: Received,
    /// The peer's position, until it is complete.
    theirs: Option<Position>,
    has_restarted: bool,
}

pub(crate) struct Resumable {
    peer: usize,
    current: Option<Current>,
    unconfirmed: Unconfirmed,
    /// Where the last connection that carried anything has ended.
    position: Position,
    confirm_after: usize,
    /// The weight that was sent since the link was last read.
    unread_for: usize,
    /// A breach of the protocol that was found while sending.
    failure: Option<io::Error>,
    armed: Option<Waker>,
    handle: Arc<Handle>,
    chores: Arc<Chores>,
}

impl Current {
    fn note(&mut self, note: u64, sequence: u64, value: u64) {
        self.notes.push_back(Header::new(Kind::Resume, note, sequence, value));
    }

    /// Returns how much of `body` was taken, and the frame's number.
    #[inline]
    fn send(&mut self, header: Header, prefix: &[u8], body: &[u8]) -> Option<(usize, u64)> {
        let sent = self.link.send(header, prefix, body);
        let (Sent::Accepted(len) | Sent::Held(len)) = sent else { return None };
        self.is_holding |= matches!(sent, Sent::Held(_));
        self.count += 1;
        Some((len, self.count - 1))
    }
}

impl Resumable {
    /// The link to `peer`, in a job of so many `ranks`.
    pub fn new(
        connection: Box<dyn Link>,
        peer: usize,
        ranks: usize,
        chores: Arc<Chores>,
    ) -> (Self, Arc<Handle>) {
        let handle = Arc::<Handle>::default();
        let mut link = Self {
            peer,
            current: None,
            unconfirmed: Unconfirmed::default(),
            position: Position::default(),
            confirm_after: (WINDOW / ranks).clamp(*CONFIRM_AFTER.start(), *CONFIRM_AFTER.end()),
            unread_for: 0,
            failure: None,
            armed: None,
            handle: handle.clone(),
            chores,
        };
        link.connect(connection);
        (link, handle)
    }

    fn connect(&mut self, link: Box<dyn Link>) {
        self.disconnect();
        let (count, notes, is_holding, received, has_restarted) = Default::default();
        let current = self.current.insert(Current {
            link,
            count,
            notes,
            is_holding,
            received,
            theirs: Some(Position::default()),
            has_restarted,
        });
        for (&number, &consumed) in &self.position.missing {
            current.note(MISSING, consumed as u64, number);
        }
        current.note(POSITION, self.position.generation, self.position.next);
        self.wake();
    }

    fn disconnect(&mut self) {
        if let Some(current) = self.current.take().filter(|it| it.has_restarted) {
            self.position = current.received.into_position();
        }
    }

    #[cold]
    fn take_offer(&mut self) {
        self.handle.has_offer.store(false, SeqCst);
        let offer = self.handle.state.lock().offer.take();
        if let Some(link) = offer {
            self.handle.state.lock().outage = None;
            self.connect(link);
        }
    }

    /// A connection's failure shows as a lack of bytes. Other errors are the link's.
    #[cold]
    fn absorb(&mut self, error: io::Error) -> io::Result<()> {
        if matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::OutOfMemory) {
            return Err(error);
        }
        self.disconnect();
        let outage =
            Outage { reason: error.to_string(), has_unconfirmed: self.unconfirmed.weight() > 0 };
        self.handle.state.lock().outage = Some(outage);
        self.chores.push(Chore::Redial(self.peer));
        Ok(())
    }

    /// The connection's own alarm may not cover what has just changed.
    fn wake(&mut self) {
        self.armed.take().into_iter().for_each(Waker::wake);
    }

    /// Whether something waits for room in the connection.
    #[inline]
    fn has_backlog(&self) -> bool {
        self.current.as_ref().is_some_and(|it| {
            !it.notes.is_empty()
                || it.is_holding
                || it.theirs.is_none() && self.unconfirmed.has_unsent()
        })
    }

    /// Whether only the connection could refuse a frame.
    #[inline]
    fn is_open(&self) -> bool {
        self.current.as_ref().is_some_and(|it| it.theirs.is_none())
            && self.unconfirmed.weight() < WINDOW
    }

    /// Sends the notes, and the frames that are due again. Returns whether all have been taken.
    fn catch_up(&mut self) -> bool {
        let Some(current) = &mut self.current else { return true };
        if current.is_holding {
            current.is_holding = !current.link.flush();
        }
        while let Some(&note) = current.notes.front() {
            if current.send(note, &[], &[]).is_none() {
                return false;
            }
            current.notes.pop_front();
        }
        while current.theirs.is_none()
            && let Some((header, payload)) = self.unconfirmed.next_unsent()
        {
            let Some((len, number)) = current.send(header, &[], payload) else { return false };
            self.unconfirmed.note_resent(number, len);
        }
        true
    }

    fn confirm(&mut self) {
        let Some(current) = self.current.as_mut().filter(|it| it.has_restarted) else { return };
        current.received.unreported = 0;
        current.notes.retain(|note| note.context != CONFIRMED);
        current.note(CONFIRMED, 0, current.received.first_lacking());
        self.catch_up();
        if self.has_backlog() {
            self.wake();
        }
    }

    #[inline]
    fn advance(&mut self, len: usize) {
        if let Some(current) = &mut self.current {
            current.received.consume(len);
            if current.received.unreported >= self.confirm_after {
                self.confirm();
            }
        }
    }

    /// The frame at the head, once the notes before it are taken in.
    #[inline]
    fn next_frame(&mut self) -> io::Result<Option<Arrival>> {
        self.unread_for = 0;
        while let Some(current) = &mut self.current {
            match current.link.peek() {
                Ok(Some(arrival)) => {
                    if !current.received.has_head() {
                        current.received.begin(current.link.lead(), arrival.remaining);
                    }
                    match arrival.header.kind() {
                        Some(Kind::Resume) => self.take_note(&arrival)?,
                        _ if current.has_restarted => return Ok(Some(arrival)),
                        _ => return Err(malformed("a frame before its connection was in step")),
                    }
                }
                Ok(None) => break,
                Err(error) => self.absorb(error)?,
            }
        }
        Ok(None)
    }

    fn take_note(&mut self, &Arrival { header, remaining, .. }: &Arrival) -> io::Result<()> {
        let (was_open, Some(current)) = (self.is_open(), &mut self.current) else { return Ok(()) };
        match (header.context, &mut current.theirs) {
            _ if remaining > 0 => return Err(malformed("a note with a payload")),
            (CONFIRMED, None) => self.unconfirmed.confirm(header.value.min(current.count)),
            (MISSING, Some(theirs)) => {
                theirs.missing.extend([(header.value, header.sequence() as usize)])
            }
            (POSITION, Some(theirs)) => {
                (theirs.generation, theirs.next) = (header.sequence(), header.value);
                self.unconfirmed.rewind(theirs);
                current.theirs = None;
                current.note(RESTART, self.unconfirmed.generation, 0);
            }
            (RESTART, None) => {
                (current.has_restarted, current.received.position.generation) =
                    (true, header.sequence())
            }
            _ => return Err(malformed("a note out of place")),
        }
        current.link.consume(0);
        current.received.consume(0);
        if !was_open {
            self.catch_up();
            self.wake();
        }
        Ok(())
    }
}

impl Link for Resumable {
    fn send(&mut self, header: Header, prefix: &[u8], body: &[u8]) -> Sent {
        // A task that only sends must see the confirmations too.
        let is_overdue = self.unconfirmed.weight() > self.confirm_after
            && self.unread_for >= self.confirm_after / 4;
        if (is_overdue || !self.is_open()) && self.failure.is_none() {
            self.failure = self.next_frame().err();
            if self.failure.is_some() {
                self.wake();
            }
        }
        if self.has_backlog() && !self.catch_up() || !self.is_open() {
            return Sent::Full;
        }
        let Some(current) = &mut self.current else { return Sent::Full };
        let Some((len, number)) = current.send(header, prefix, body) else { return Sent::Full };
        // After the send, so that the peer has the bytes meanwhile.
        self.unconfirmed.keep(number, header, [prefix, &body[..len]]);
        self.unread_for += weight(len);
        if current.is_holding { Sent::Held(len) } else { Sent::Accepted(len) }
    }

    fn flush(&mut self) -> bool {
        self.catch_up();
        !self.has_backlog()
    }

    fn peek(&mut self) -> io::Result<Option<Arrival>> {
        if self.handle.has_offer.load(SeqCst) {
            self.take_offer();
        }
        if self.has_backlog() {
            self.catch_up();
        }
        self.failure.take().map_or_else(|| self.next_frame(), Err)
    }

    fn payload(&mut self) -> io::Result<Span<'_>> {
        // Twice, since the span would keep the connection borrowed in the case of an error too.
        match self.current.as_mut().map(|it| it.link.payload().map(Span::len)) {
            Some(Ok(1..)) => {
                return self.current.as_mut().map_or(Ok([][..].into()), |it| it.link.payload());
            }
            Some(Err(error)) => self.absorb(error)?,
            Some(Ok(0)) | None => {}
        }
        Ok([][..].into())
    }

    fn consume(&mut self, len: usize) {
        self.current.iter_mut().for_each(|it| it.link.consume(len));
        self.advance(len);
    }

    fn read_into(&mut self, destination: &mut [u8]) -> io::Result<usize> {
        match self.current.as_mut().map_or(Ok(0), |it| it.link.read_into(destination)) {
            Ok(len) => {
                self.advance(len);
                Ok(len)
            }
            Err(error) => self.absorb(error).map(|()| 0),
        }
    }

    fn arm(&mut self, waker: &Waker, room: bool) {
        if self.failure.is_some() || self.handle.has_offer.load(SeqCst) {
            return waker.wake_by_ref();
        }
        self.armed = Some(waker.clone());
        let room = room && self.is_open() || self.has_backlog();
        self.current.iter_mut().for_each(|it| it.link.arm(waker, room));
    }

    fn disarm(&mut self) {
        self.armed = None;
        self.current.iter_mut().for_each(|it| it.link.disarm());
    }

    fn peek_nanos(&self) -> u32 {
        self.current.as_ref().map_or(u32::MAX, |it| it.link.peek_nanos())
    }

    fn rest(&mut self) {
        self.confirm();
        self.unconfirmed.shrink();
    }

    fn rails(&self) -> Vec<String> {
        self.current.as_ref().map(|it| it.link.rails()).unwrap_or_default()
    }
}
