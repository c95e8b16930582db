//! The link to each peer.

mod attention;
mod sending;

use std::{collections::VecDeque, mem, sync::Arc, task::Waker};

use super::{
    Choice, Route,
    health::Pulse,
    signal::{Chore, Signal},
    survey,
};
use crate::{
    error::{Cause, ErrorKind},
    frame::Header,
    link::Link,
    loopback::Loopback,
    roster::Roster,
};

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
    /// The epoch in which a waiter last took a frame that had been copied aside.
    wanted_in: u64,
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
            wanted_in: 0,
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
}
