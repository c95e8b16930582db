//! Binding a socket within `RANKWIRE_PORTS`.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use rankwire_transport_api::{link::Pair, sockets};
use socket2::{Socket, Type};

/// Where `rank` listens, if the job is kept to loopback.
pub fn loopback_of(pair: &Pair, rank: usize) -> Option<IpAddr> {
    let is_loopback = pair.settings.root.as_ref().is_some_and(|root| root.is_loopback());
    is_loopback.then(|| pair.roster.members[rank].listener.ip())
}

/// A non-blocking socket on the addresses where this rank listens. A stream socket listens too.
pub fn bind(pair: &Pair, kind: Type) -> io::Result<(Socket, SocketAddr)> {
    let is_stream = kind == Type::STREAM;
    let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
    let choices =
        loopback_of(pair, pair.settings.rank).map_or(sockets::EVERY_ADDRESS, |ip| [ip; 2]);
    let on_port = |port| {
        let (socket, address) = sockets::bind(choices, port, kind, is_stream && port != 0)?;
        // Two ranks can both bind a port, and only `listen` tells the second that it is taken.
        is_stream.then(|| socket.listen(1024)).transpose().map(|_| (socket, address))
    };
    let ports = pair.settings.ports.clone().unwrap_or(0..=0);
    let found = ports.clone().map(on_port).find(|outcome| !outcome.as_ref().is_err_and(is_taken));
    found.unwrap_or_else(|| {
        let (low, high) = ports.into_inner();
        Err(io::Error::other(format!(
            "every port from {low} to {high} is taken. Widen RANKWIRE_PORTS"
        )))
    })
}
