//! Reserves the port where rank 0 listens.
//!
//! A socket that is bound with `SO_REUSEADDR` and never listens keeps the kernel from choosing its
//! port for anyone else, yet lets rank 0 bind that port, also with `SO_REUSEADDR`, and listen.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::unix::net::UnixListener;
use std::{env, io};

use anyhow::{Context, Result, anyhow};
use socket2::{Domain, Socket, Type};

use crate::os;

/// A loopback port, held until this is dropped.
pub struct RootPort {
    address: SocketAddr,
    _socket: Socket,
    _claim: Option<UnixListener>,
}

impl RootPort {
    /// Reserves a port in `RANKWIRE_PORTS`, or else one of the kernel's choice.
    pub fn reserve() -> Result<Self> {
        let any_port = Self::bind(Ipv4Addr::LOCALHOST.into(), 0)
            .or_else(|error| Self::bind(Ipv6Addr::LOCALHOST.into(), 0).map_err(|_| error))
            .context(
                "cannot bind 127.0.0.1 or ::1; is the loopback interface up (`ip link set lo up`)?",
            )?;
        let Some(setting) = env::var_os("RANKWIRE_PORTS").filter(|setting| !setting.is_empty())
        else {
            return Ok(any_port);
        };
        let setting = setting.to_string_lossy();
        let ports = parse_ports(&setting).with_context(|| {
            format!("RANKWIRE_PORTS is `{setting}`: give one port or a range `low-high`, from 1 to 65535")
        })?;
        let mut cause = io::ErrorKind::AddrInUse.into();
        for port in ports {
            match Self::claim(any_port.address.ip(), port) {
                Ok(reserved) => return Ok(reserved),
                Err(error) => cause = error,
            }
        }
        Err(anyhow!(
            "no port of RANKWIRE_PORTS={setting} is free ({cause}): choose other ports, or unset it"
        ))
    }

    /// The value of `RANKWIRE_ROOT`.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Two launchers could both bind a port that they name, so a socket name serves as a lock.
    /// Binding without `SO_REUSEADDR` would do too, but fails for a minute after the previous job.
    fn claim(ip: IpAddr, port: u16) -> io::Result<Self> {
        let claim = os::abstract_socket::listen(&format!("rankwire-port-{port}"))?;
        Ok(Self { _claim: Some(claim), ..Self::bind(ip, port)? })
    }

    fn bind(ip: IpAddr, port: u16) -> io::Result<Self> {
        let wanted = SocketAddr::new(ip, port);
        let socket = Socket::new(Domain::for_address(wanted), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&wanted.into())?;
        let address = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(Self { address, _socket: socket, _claim: None })
    }
}

fn parse_ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    let (low, high) = (low.trim().parse().ok()?, high.trim().parse().ok()?);
    (0 < low && low <= high).then_some(low..=high)
}
