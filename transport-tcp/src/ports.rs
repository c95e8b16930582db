//! Binding a socket within `RANKWIRE_PORTS`.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use rankwire_transport_api::{fork, link::Pair};
use socket2::{Domain, Socket, Type};

/// Where `rank` listens, if the job is kept to loopback.
pub fn loopback_of(pair: &Pair, rank: usize) -> Option<IpAddr> {
    let is_loopback = pair.settings.root.as_ref().is_some_and(|root| root.is_loopback());
    is_loopback.then(|| pair.roster.members[rank].listener.ip())
}

fn bind_to(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    fork::close_in_children(&socket);
    socket.set_nonblocking(true)?;
    // For streams, this lets a port be taken whose last connections only linger.
    if kind == Type::STREAM && address.port() != 0 {
        rankwire_transport_api::os::reuse_address(&socket)?;
    }
    socket.bind(&address.into())?;
    if kind == Type::STREAM {
        socket.listen(1024)?;
    }
    Ok(socket)
}

/// A non-blocking socket on the addresses where this rank listens. A stream socket listens too.
pub fn bind(pair: &Pair, kind: Type) -> io::Result<(Socket, SocketAddr)> {
    let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
    let on_port = |port| match loopback_of(pair, pair.settings.rank) {
        Some(ip) => bind_to((ip, port).into(), kind),
        None => match bind_to((Ipv6Addr::UNSPECIFIED, port).into(), kind) {
            Err(error) if !is_taken(&error) => bind_to((Ipv4Addr::UNSPECIFIED, port).into(), kind),
            outcome => outcome,
        },
    };
    let ports = pair.settings.ports.clone().unwrap_or(0..=0);
    let found = ports.clone().map(on_port).find(|outcome| !outcome.as_ref().is_err_and(is_taken));
    let socket = found.unwrap_or_else(|| {
        let (low, high) = ports.into_inner();
        Err(io::Error::other(format!(
            "every port from {low} to {high} is taken. Widen RANKWIRE_PORTS"
        )))
    })?;
    let address = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?;
    Ok((socket, address))
}
