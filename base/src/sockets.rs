//! Binding a socket on a host that may lack IPv4 or IPv6.

use std::{
    io::{self, ErrorKind::*},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use socket2::{Domain, Socket, Type};

use crate::{fork, os};

/// This host alone.
pub const LOOPBACK: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
/// Each of its addresses.
pub const EVERY_ADDRESS: [IpAddr; 2] =
    [IpAddr::V6(Ipv6Addr::UNSPECIFIED), IpAddr::V4(Ipv4Addr::UNSPECIFIED)];

/// Binds the first address, or the second where the host lacks that one's family, and returns where.
///
/// The socket does not block, and forked children do not keep it. With `reuse`, it may share the port with
/// lingering connections and with the launcher's reservation, but never with another listener.
pub fn bind(
    choices: [IpAddr; 2],
    port: u16,
    kind: Type,
    reuse: bool,
) -> io::Result<(Socket, SocketAddr)> {
    let bind_to = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), kind, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        fork::close_in_children(&socket);
        socket.set_nonblocking(true)?;
        if reuse {
            os::reuse_address(&socket)?;
        }
        socket.bind(&address.into())?;
        let address = socket.local_addr()?.as_socket().ok_or(AddrNotAvailable)?;
        io::Result::Ok((socket, address))
    };
    bind_to((choices[0], port).into()).or_else(|first| match first.kind() {
        AddrInUse => Err(first),
        // That a family is missing says least.
        _ => bind_to((choices[1], port).into()).map_err(|it| {
            if matches!(it.kind(), AddrInUse | PermissionDenied) { it } else { first }
        }),
    })
}
