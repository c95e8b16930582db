//! The link to each peer, and the frames that wait for room on it.

use std::{collections::VecDeque, mem, sync::Arc, task::Waker};

use super::{
    Choice, Route,
    health::Pulse,
    signal::{Chore, Signal},
    survey,
};
use crate::{
    codec,
    error::{Cause, ErrorKind},
    frame::{Control, Header, Kind},
    link::{Link, Sent},
    loopback::Loopback,
    roster::Roster,
};

const SPIN_NANOS: u32 = 25;

/// How far a pair has come.
#[derive(Default)]
pub(crate) enum Status {
    #[default]
    Idle,
    Dialing,
    /// One connection has been chosen, and its two ends are negotiating.
    Claimed,
    Up(Box<Connection>),
    Gone(Box<Cause>),
}

pub(crate) struct Connection {
    link: Box<dyn Link>,
    choice: Choice,
    waker: Waker,
    peek_nanos: u32,
    /// The epoch in which a waiter last polled the link.
    attended_in: u64,
    /// Whether a parked task waits for room.
    room_wanted: bool,
    syncs_unanswered: usize,
    pulse: Pulse,
    bytes_sent: u64,
    bytes_read: u64,
}

#[derive(Default)]
struct Peer {
    status: Status,
    /// Protocol frames that found the link full or not yet made. Payload never waits here.
    outbox: VecDeque<(Header, Vec<u8>)>,
    /// The route that a rank had until it left the job.
    last_route: Option<Box<Route>>,
}

pub(crate) struct Links {
    pub rank: usize,
    pub roster: Arc<Roster>,
    peers: Vec<Peer>,
    /// The peers whose status is `Up`.
    connected: Vec<usize>,
    /// Links that hold bytes or have an outbox.
    backlog: Vec<usize>,
    /// Links left to the waiters that poll them. The library's thread checks on them at each tick.
    pub unarmed: Vec<usize>,
    /// Whether the library's thread should tick, even if every link is armed.
    pub tick_wanted: bool,
    /// Advances when waiters are presumed to have stopped polling.
    epoch: u64,
    /// What the peeks since it was last taken have cost.
    pub spent_nanos: u32,
    /// How often the present attempt may look at an empty link.
    pub tries: u32,
    /// After the farewell, nothing more is sent.
    pub leaving: bool,
    signal: Arc<Signal>,
}

impl Links {
    pub fn new(rank: usize, roster: Arc<Roster>, signal: Arc<Signal>) -> Self {
        let mut links = Self {
            rank,
            peers: roster.members.iter().map(|_| Peer::default()).collect(),
            roster,
            connected: Vec::new(),
            backlog: Vec::new(),
            unarmed: Vec::new(),
            tick_wanted: false,
            epoch: 1,
            spent_nanos: 0,
            tries: 0,
            leaving: false,
            signal,
        };
        links.install(rank, Box::new(Loopback::default()), Choice::of("self"));
        links
    }

    pub fn status(&self, peer: usize) -> &Status {
        &self.peers[peer].status
    }

    /// Moves a pair that is not `Up` to another such status.
    pub fn set_status(&mut self, peer: usize, status: Status) {
        self.peers[peer].status = status;
    }

    #[inline]
    pub fn gone(&self, peer: usize) -> Option<&Cause> {
        match &self.peers[peer].status {
            Status::Gone(cause) => Some(cause),
            _ => None,
        }
    }

    pub fn connected(&self) -> &[usize] {
        &self.connected
    }

    /// Whether any other rank is connected, or about to be.
    pub fn any_open(&self) -> bool {
        self.connected.iter().any(|&peer| peer != self.rank)
            || self.peers.iter().any(|peer| matches!(peer.status, Status::Claimed))
    }

    pub fn transport_to(&self, peer: usize) -> Option<&'static str> {
        match &self.peers.get(peer)?.status {
            Status::Up(connection) => Some(connection.choice.transport),
            _ => None,
        }
    }

    pub fn route_to(&self, peer: usize) -> Option<Route> {
        match &self.peers[peer].status {
            Status::Up(connection) => Some((connection.choice.clone(), connection.link.rails())),
            _ => self.peers[peer].last_route.as_deref().cloned(),
        }
    }

    #[inline]
    fn connection(&mut self, peer: usize) -> Option<&mut Connection> {
        match &mut self.peers[peer].status {
            Status::Up(connection) => Some(connection),
            _ => None,
        }
    }

    #[inline]
    pub fn link(&mut self, peer: usize) -> Option<&mut dyn Link> {
        Some(&mut *self.connection(peer)?.link)
    }

    /// The link, for a waiter that is about to poll it. Dials if there is none yet.
    #[inline]
    pub fn attend(&mut self, peer: usize) -> Option<&mut dyn Link> {
        self.connect(peer);
        let Status::Up(connection) = &mut self.peers[peer].status else { return None };
        connection.attended_in = self.epoch;
        self.spent_nanos =
            self.spent_nanos.saturating_add(connection.peek_nanos.max(self.tries * SPIN_NANOS));
        Some(&mut *connection.link)
    }

    pub fn pulse(&mut self, peer: usize) -> Option<&mut Pulse> {
        Some(&mut self.connection(peer)?.pulse)
    }

    /// Counts bytes that were read from the peer's memory.
    pub fn count_read(&mut self, peer: usize, len: usize) {
        self.connection(peer)
            .into_iter()
            .for_each(|connection| connection.bytes_read += len as u64);
    }

    pub fn traffic(&self) -> Vec<survey::Peer> {
        let others = self.peers.iter().enumerate().filter(|(rank, _)| *rank != self.rank);
        let links = others.filter_map(|(rank, peer)| {
            let Status::Up(connection) = &peer.status else { return None };
            let Connection { choice: Choice { transport, .. }, bytes_sent, bytes_read, .. } =
                **connection;
            Some(survey::Peer { rank, transport: transport.into(), bytes_sent, bytes_read })
        });
        links.collect()
    }

    pub fn is_attended(&self, peer: usize) -> bool {
        matches!(self.status(peer), Status::Up(connection) if connection.attended_in == self.epoch)
    }

    /// Has the library's thread look in once more, in case the waiters leave something undone.
    pub fn want_tick(&mut self) {
        if !mem::replace(&mut self.tick_wanted, true) && self.unarmed.is_empty() {
            self.signal.push(Chore::Tick);
        }
    }

    pub fn needs_tick(&self) -> bool {
        self.tick_wanted || !self.unarmed.is_empty()
    }

    pub fn next_epoch(&mut self) {
        self.epoch += 1;
    }

    #[inline]
    pub fn connect(&mut self, peer: usize) {
        if matches!(self.peers[peer].status, Status::Idle) {
            self.dial(peer);
        }
    }

    #[cold]
    fn dial(&mut self, peer: usize) {
        if !self.leaving {
            self.peers[peer].status = Status::Dialing;
            self.signal.push(Chore::Dial(peer));
        }
    }

    pub fn install(&mut self, peer: usize, link: Box<dyn Link>, choice: Choice) {
        self.peers[peer].status = Status::Up(Box::new(Connection {
            peek_nanos: link.peek_nanos(),
            link,
            choice,
            waker: self.signal.waker_for(peer),
            attended_in: 0,
            room_wanted: false,
            syncs_unanswered: 0,
            pulse: Pulse::default(),
            bytes_sent: 0,
            bytes_read: 0,
        }));
        self.connected.push(peer);
        if !self.flush(peer) {
            self.backlog.push(peer);
        }
        self.arm(peer);
    }

    /// Takes the link out of service without closing it. The peer must be [removed](Self::remove) next.
    pub fn detach(&mut self, peer: usize) -> Option<Box<dyn Link>> {
        self.connection(peer)?.link.disarm();
        let Status::Up(connection) = mem::take(&mut self.peers[peer].status) else { return None };
        Some(connection.link)
    }

    /// Drops the link and all that waits for it.
    pub fn remove(&mut self, peer: usize, cause: Cause) {
        let last_route = self.route_to(peer).filter(|_| cause.kind == ErrorKind::Closed);
        self.peers[peer] = Peer {
            status: Status::Gone(Box::new(cause)),
            outbox: VecDeque::new(),
            last_route: last_route.map(Box::new),
        };
        for list in [&mut self.connected, &mut self.backlog, &mut self.unarmed] {
            list.retain(|&listed| listed != peer);
        }
    }

    /// Sends a frame now if there is room, and returns how much of `body` went.
    #[inline(always)]
    pub fn send(
        &mut self,
        peer: usize,
        header: Header,
        prefix: &[u8],
        body: &[u8],
    ) -> Option<usize> {
        self.connect(peer);
        if !self.peers[peer].outbox.is_empty() && !self.flush(peer) {
            return None;
        }
        let connection = self.connection(peer)?;
        let sent = connection.link.send(header, prefix, body);
        let (Sent::Taken(len) | Sent::Held(len)) = sent else { return None };
        connection.bytes_sent += len as u64;
        if matches!(sent, Sent::Held(_)) {
            self.note_backlog(peer);
        }
        Some(len)
    }

    /// Sends a protocol frame, now or as soon as there is room.
    pub fn post(&mut self, peer: usize, header: Header, payload: &[u8]) {
        if self.leaving || self.gone(peer).is_some() {
            return;
        }
        if self.send(peer, header, payload, &[]).is_none() {
            self.peers[peer].outbox.push_back((header, payload.to_vec()));
            self.note_backlog(peer);
        }
        if self.backlog.contains(&peer) {
            self.arm(peer);
        }
    }

    /// Posts a frame that is only a header.
    pub fn notify(&mut self, peer: usize, kind: Kind, route: u64, sequence: u64, value: u64) {
        self.post(peer, Header::new(kind, route, sequence, value), &[]);
    }

    pub fn tell(&mut self, peer: usize, control: &Control) {
        self.post(peer, control.header(), &codec::to_bytes(control));
    }

    pub fn tell_others(&mut self, control: &Control) {
        for peer in self.connected.clone() {
            if peer != self.rank {
                self.tell(peer, control);
            }
        }
    }

    fn note_backlog(&mut self, peer: usize) {
        if !self.backlog.contains(&peer) && self.connection(peer).is_some() {
            self.backlog.push(peer);
        }
    }

    /// Returns whether everything went.
    fn flush(&mut self, peer: usize) -> bool {
        let Peer { status: Status::Up(connection), outbox, .. } = &mut self.peers[peer] else {
            return false;
        };
        while let Some((header, payload)) = outbox.front() {
            if connection.link.send(*header, payload, &[]) == Sent::Full {
                return false;
            }
            outbox.pop_front();
        }
        connection.link.flush()
    }

    #[inline]
    pub fn flush_backlog(&mut self) {
        if !self.backlog.is_empty() {
            let mut backlog = mem::take(&mut self.backlog);
            backlog.retain(|&peer| !self.flush(peer));
            self.backlog = backlog;
        }
    }

    /// Leaves what is still held to the library's thread, because a sender is done polling.
    #[inline(always)]
    pub fn settle(&mut self) {
        if !self.backlog.is_empty() {
            self.arm_backlog();
        }
    }

    fn arm_backlog(&mut self) {
        self.flush_backlog();
        for index in 0..self.backlog.len() {
            self.arm(self.backlog[index]);
        }
    }

    /// Has the library's thread woken for whatever the link waits for.
    pub fn arm(&mut self, peer: usize) {
        let backlogged = self.backlog.contains(&peer);
        if let Some(connection) = self.connection(peer) {
            connection.link.arm(&connection.waker, backlogged || connection.room_wanted);
        }
    }

    pub fn arm_all(&mut self) {
        self.next_epoch();
        while let Some(peer) = self.unarmed.pop() {
            self.arm(peer);
        }
        self.settle();
    }

    pub fn want_room(&mut self, peer: usize) {
        if let Some(connection) = self.connection(peer) {
            connection.room_wanted = true;
            self.arm(peer);
        }
    }

    /// Disarms a link that woke the library's thread. Returns whether a task waited for room on it.
    pub fn disarm(&mut self, peer: usize) -> bool {
        self.connection(peer).is_some_and(|connection| {
            connection.link.disarm();
            mem::take(&mut connection.room_wanted)
        })
    }

    /// Asks every peer to confirm that all sent so far has arrived.
    pub fn sync(&mut self) {
        self.connected.clone().into_iter().for_each(|peer| self.sync_with(peer));
    }

    pub fn sync_with(&mut self, peer: usize) {
        if let Some(connection) = self.connection(peer) {
            connection.syncs_unanswered += 1;
            self.tell(peer, &Control::Sync);
        }
    }

    pub fn is_synced(&self, peer: usize) -> bool {
        !matches!(self.status(peer), Status::Up(connection) if connection.syncs_unanswered > 0)
    }

    pub fn on_synced(&mut self, peer: usize) {
        if let Some(connection) = self.connection(peer) {
            connection.syncs_unanswered = connection.syncs_unanswered.saturating_sub(1);
        }
    }

    pub fn all_synced(&self) -> bool {
        self.connected.iter().all(|&peer| self.is_synced(peer))
    }
}
