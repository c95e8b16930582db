//! A rank's UDP socket, with the kernel's batching in both directions.

use std::{
    io::{self, IoSliceMut},
    net::{IpAddr, SocketAddr, UdpSocket},
    sync::Arc,
};

use quinn_udp::{RecvMeta, Transmit, UdpSocketState};
use rankwire_transport_api::link::Pair;
use socket2::Type;

use crate::ports;

/// Asked of the kernel, which may grant less. All of a rank's peers share it.
pub const BUFFER: usize = 4 << 20;
/// The kernel cuts up and joins runs of datagrams to this length.
const LONGEST_RUN: usize = 65_000;
const RUNS_PER_READ: usize = 4;
const ROOM_PER_RUN: usize = 64 << 10;

pub struct Socket {
    pub socket: Arc<UdpSocket>,
    pub address: SocketAddr,
    /// `None` where the socket options for batching are refused, as under Wine. Datagrams then go one by one.
    state: Option<UdpSocketState>,
}

/// What one read brought.
pub struct Inbox {
    bytes: Vec<u8>,
    runs: [RecvMeta; RUNS_PER_READ],
    len: usize,
}

impl Socket {
    pub fn open(pair: &Pair) -> io::Result<Self> {
        let (socket, address) = ports::bind(pair, Type::DGRAM)?;
        // Smaller buffers only cost speed.
        let _ = socket.set_recv_buffer_size(BUFFER).and(socket.set_send_buffer_size(BUFFER));
        let socket = Arc::new(UdpSocket::from(socket));
        Ok(Self { state: UdpSocketState::new((&socket).into()).ok(), socket, address })
    }

    /// `address` as this socket reports its senders.
    pub fn in_own_family(&self, address: SocketAddr) -> SocketAddr {
        match address {
            SocketAddr::V4(v4) if self.address.is_ipv6() => {
                (v4.ip().to_ipv6_mapped(), v4.port()).into()
            }
            _ => address,
        }
    }

    pub fn may_fragment(&self) -> bool {
        self.state.as_ref().map_or(!self.address.ip().is_loopback(), UdpSocketState::may_fragment)
    }

    pub fn datagrams_per_run(&self, datagram: u16) -> usize {
        self.state
            .as_ref()
            .map_or(1, UdpSocketState::max_gso_segments)
            .min(LONGEST_RUN / usize::from(datagram))
    }

    /// Returns false if the socket has no room. Any other failure counts as a lost packet.
    pub fn send(&self, transmit: &quinn_proto::Transmit, bytes: &[u8], source: IpAddr) -> bool {
        let transmit = Transmit {
            destination: transmit.destination,
            ecn: transmit.ecn.and_then(|ecn| quinn_udp::EcnCodepoint::from_bits(ecn as u8)),
            contents: &bytes[..transmit.size],
            segment_size: transmit.segment_size,
            src_ip: self.address.ip().is_unspecified().then_some(source),
        };
        let sent = match &self.state {
            Some(state) => state.try_send((&self.socket).into(), &transmit),
            None => self.socket.send_to(transmit.contents, transmit.destination).map(drop),
        };
        !sent.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }
}

impl Inbox {
    pub fn new() -> Self {
        Self { bytes: vec![0; RUNS_PER_READ * ROOM_PER_RUN], runs: Default::default(), len: 0 }
    }

    /// Returns whether the socket may hold more.
    pub fn read(&mut self, from: &Socket) -> bool {
        let mut rooms = self.bytes.chunks_mut(ROOM_PER_RUN);
        let mut rooms =
            [(); RUNS_PER_READ].map(|()| IoSliceMut::new(rooms.next().unwrap_or_default()));
        let Some(state) = &from.state else {
            let run = &mut self.runs[0];
            self.len = from
                .socket
                .recv_from(&mut rooms[0])
                .map(|(len, sender)| (run.len, run.stride, run.addr) = (len, len, sender))
                .is_ok()
                .into();
            return self.len > 0;
        };
        self.len = state.recv((&from.socket).into(), &mut rooms, &mut self.runs).unwrap_or(0);
        self.len == RUNS_PER_READ.min(quinn_udp::BATCH_SIZE)
    }

    /// Runs of datagrams from one sender, each [`RecvMeta::stride`] long.
    pub fn runs(&self) -> impl Iterator<Item = (&RecvMeta, &[u8])> {
        let runs = self.runs[..self.len].iter().zip(self.bytes.chunks(ROOM_PER_RUN));
        runs.map(|(run, room)| (run, &room[..run.len])).filter(|(run, _)| run.stride > 0)
    }
}
