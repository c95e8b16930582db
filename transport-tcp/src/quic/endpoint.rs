//! A rank's socket and all its connections. Whoever holds the lock moves the packets.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    task::Waker,
    time::Instant,
};

use bytes::BytesMut;
use quinn_proto::{
    ClientConfig, ConnectionHandle, ConnectionId, ConnectionIdGenerator, DatagramEvent,
    EcnCodepoint, EndpointConfig, EndpointEvent, HashedConnectionIdGenerator, Incoming,
    ServerConfig,
};
use rustc_hash::FxHashMap;

use super::{
    config::LONGEST_DATAGRAM,
    connection::Connection,
    socket::{Inbox, Socket},
};

/// The resolution of the runtime's timers.
pub const TICK: std::time::Duration = std::time::Duration::from_millis(1);

/// Bounds how long one caller holds the lock.
const READS_PER_PUMP: usize = 4;

/// The place of a client that is expected.
struct Reservation {
    config: Arc<ServerConfig>,
    source: IpAddr,
    taken_by: Option<ConnectionHandle>,
    waker: Option<Waker>,
}

pub struct Endpoint {
    pub socket: Socket,
    inner: quinn_proto::Endpoint,
    /// Recognises the connection ids that `inner` hands out.
    ids: HashedConnectionIdGenerator,
    reservations: FxHashMap<ConnectionId, Reservation>,
    connections: FxHashMap<ConnectionHandle, Connection>,
    inbox: Option<Inbox>,
    scratch: Vec<u8>,
    /// The connections that the present read has brought something for.
    touched: Vec<ConnectionHandle>,
    /// No connection has anything to do before this.
    pub next_timer: Option<Instant>,
    /// The task that stands in when no link is polled, and when it will next look by itself.
    pub driver: Option<(Waker, Option<Instant>)>,
    /// Whether a link has read the socket since the driver last looked.
    pub was_polled: bool,
    /// Whether the driver has left the socket to the links.
    pub is_unwatched: bool,
}

impl Endpoint {
    pub fn new(socket: Socket) -> io::Result<Self> {
        let key = getrandom::u64().map_err(io::Error::other)?;
        let mut config = EndpointConfig::default();
        config
            .cid_generator(move || Box::new(HashedConnectionIdGenerator::from_key(key)))
            .max_udp_payload_size(LONGEST_DATAGRAM)
            .map_err(io::Error::other)?;
        let finds_mtu = !socket.may_fragment();
        Ok(Self {
            socket,
            inner: quinn_proto::Endpoint::new(Arc::new(config), None, finds_mtu, None),
            ids: HashedConnectionIdGenerator::from_key(key),
            reservations: FxHashMap::default(),
            connections: FxHashMap::default(),
            inbox: Some(Inbox::new()),
            scratch: Vec::new(),
            touched: Vec::new(),
            next_timer: None,
            driver: None,
            was_polled: false,
            is_unwatched: false,
        })
    }

    pub fn connection(&mut self, handle: ConnectionHandle) -> Option<&mut Connection> {
        self.connections.get_mut(&handle)
    }

    pub fn has_polled_links(&self) -> bool {
        self.connections.values().any(|connection| connection.is_polled)
    }

    pub fn connect(
        &mut self,
        config: ClientConfig,
        source: IpAddr,
        remote: SocketAddr,
    ) -> io::Result<ConnectionHandle> {
        let (now, remote) = (Instant::now(), self.socket.in_own_family(remote));
        let (handle, inner) =
            self.inner.connect(now, config, remote, "rank").map_err(io::Error::other)?;
        self.connections.insert(handle, Connection::new(inner, source));
        self.advance(handle, now);
        Ok(handle)
    }

    /// Lets in one client that shows `ticket`.
    pub fn reserve(&mut self, ticket: ConnectionId, config: Arc<ServerConfig>, source: IpAddr) {
        // quinn wants some configuration before it shows a client. Each is accepted with its own.
        self.inner.set_server_config(Some(config.clone()));
        self.reservations
            .insert(ticket, Reservation { config, source, taken_by: None, waker: None });
    }

    /// The connection of the client with `ticket`. Until there is one, `waker` is kept.
    pub fn arrival(&mut self, ticket: ConnectionId, waker: &Waker) -> Option<ConnectionHandle> {
        let reservation = self.reservations.get_mut(&ticket)?;
        reservation.waker = Some(waker.clone());
        reservation.taken_by
    }

    /// Ends a reservation, and returns its connection, which the caller must see removed.
    pub fn release(&mut self, ticket: ConnectionId) -> Option<ConnectionHandle> {
        self.reservations.remove(&ticket)?.taken_by
    }

    /// Forgets a connection without a word: the pair's TCP connection tells the peer.
    pub fn remove(&mut self, handle: ConnectionHandle) {
        if self.connections.remove(&handle).is_some() {
            self.inner.handle_event(handle, EndpointEvent::drained());
        }
    }

    /// Whether a datagram bears an id of ours, or a ticket. No other is parsed, kept or answered.
    fn is_addressed_here(&self, datagram: &[u8]) -> bool {
        let own_len = self.ids.cid_len();
        let id = match datagram {
            [0x80..=0xFF, _, _, _, _, len @ ..=20, rest @ ..] => rest.get(..usize::from(*len)),
            [..0x80, rest @ ..] => rest.get(..own_len),
            _ => None,
        };
        id.map(ConnectionId::new).is_some_and(|id| {
            id.len() == own_len && self.ids.validate(&id).is_ok()
                || self.reservations.contains_key(&id)
        })
    }

    fn admit(&mut self, incoming: Incoming, now: Instant) {
        let reservation = self.reservations.get_mut(incoming.orig_dst_cid());
        let Some(reservation) = reservation.filter(|found| found.taken_by.is_none()) else {
            return self.inner.ignore(incoming);
        };
        let config = Some(reservation.config.clone());
        if let Ok((handle, inner)) = self.inner.accept(incoming, now, &mut Vec::new(), config) {
            self.connections.insert(handle, Connection::new(inner, reservation.source));
            self.touched.push(handle);
            reservation.taken_by = Some(handle);
            reservation.waker.take().into_iter().for_each(Waker::wake);
        }
    }

    fn take_in(&mut self, inbox: &Inbox, now: Instant) {
        for (run, bytes) in inbox.runs() {
            if !bytes.chunks(run.stride).any(|datagram| self.is_addressed_here(datagram)) {
                continue;
            }
            let ecn = run.ecn.and_then(|ecn| EcnCodepoint::from_bits(ecn as u8));
            let mut bytes = BytesMut::from(bytes);
            while !bytes.is_empty() {
                let datagram = bytes.split_to(run.stride.min(bytes.len()));
                match self.inner.handle(now, run.addr, None, ecn, datagram, &mut Vec::new()) {
                    Some(DatagramEvent::ConnectionEvent(handle, event)) => {
                        if let Some(connection) = self.connections.get_mut(&handle) {
                            connection.inner.handle_event(event);
                        }
                        if !self.touched.contains(&handle) {
                            self.touched.push(handle);
                        }
                    }
                    Some(DatagramEvent::NewConnection(incoming)) => self.admit(incoming, now),
                    Some(DatagramEvent::Response(_)) | None => {}
                }
            }
        }
    }

    /// Reads the socket and serves the timers. Returns whether the socket may hold more.
    pub fn pump(&mut self) -> bool {
        let Some(mut inbox) = self.inbox.take() else { return false };
        let mut has_more = true;
        for _ in 0..READS_PER_PUMP {
            has_more = inbox.read(&self.socket);
            let now = Instant::now();
            self.take_in(&inbox, now);
            if self.next_timer.take_if(|timer| *timer <= now).is_some() {
                self.touched.clear();
                self.touched.extend(self.connections.keys());
            }
            while let Some(handle) = self.touched.pop() {
                self.advance(handle, now);
            }
            if !has_more {
                break;
            }
        }
        self.inbox = Some(inbox);
        has_more
    }

    /// Does what one connection has to do now, and notes when it next will.
    pub fn advance(&mut self, handle: ConnectionHandle, now: Instant) {
        let Some(connection) = self.connections.get_mut(&handle) else { return };
        if connection.inner.poll_timeout().is_some_and(|timer| timer <= now) {
            connection.inner.handle_timeout(now);
        }
        while let Some(event) = connection.inner.poll_endpoint_events() {
            // The handle must not go to another connection while a link still has it.
            if !event.is_drained()
                && let Some(reply) = self.inner.handle_event(handle, event)
            {
                connection.inner.handle_event(reply);
            }
        }
        connection.take_events();
        if connection.ended.is_some() {
            return;
        }
        let is_sent = connection.transmit(&self.socket, &mut self.scratch, now);
        let retry = (!is_sent).then(|| now + TICK / 4);
        let Some(timer) = retry.or_else(|| connection.inner.poll_timeout()) else { return };
        self.next_timer = Some(self.next_timer.map_or(timer, |known| known.min(timer)));
        let is_late = |look: Instant| timer + TICK < look;
        if self.driver.as_ref().is_some_and(|(_, look)| look.is_none_or(is_late)) {
            self.wake_driver();
        }
    }

    pub fn wake_driver(&mut self) {
        self.driver.take().into_iter().for_each(|(waker, _)| waker.wake());
    }
}
