//! Reserves the port where rank 0 listens.
//!
//! A socket that is bound with `SO_REUSEADDR` and never listens keeps the kernel from choosing its
//! port for anyone else, yet lets rank 0 bind that port, also with `SO_REUSEADDR`, and listen.
//! That is so only on Linux. Elsewhere the socket is closed, so the port is one that the kernel
//! never chooses, and a lock keeps other jobs off it.

use std::{
    io,
    net::{IpAddr, SocketAddr, TcpListener},
    ops::Range,
    process,
};

use rankwire_base::{
    error::{ErrorKind, Result, error},
    os::System,
    settings::{Root, Variables, parse},
    sockets::{self, EVERY_ADDRESS, LOOPBACK},
};
use serde::{Deserialize, Serialize};
use socket2::{Socket, Type};

use crate::bootstrap::addresses::{BACKLOG, advertised, lock_port};

/// Some PMI servers store no longer value.
const LONGEST_ROOT: usize = 250;
/// Below the ephemeral ports, which start at 49152 on macOS and Windows.
const NOT_EPHEMERAL: Range<u16> = 23_100..24_000;

/// Where a job's ranks may be.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Scope {
    /// All on this host, so the job keeps to loopback.
    Host,
    /// Anywhere.
    Network,
}

/// A port on this host, held until this is dropped.
pub struct RootPort {
    root: Root,
    _socket: Option<Socket>,
    _lock: Option<Box<dyn Send + Sync>>,
}

impl RootPort {
    /// Reserves a port in `RANKWIRE_PORTS`, or else any that is free.
    pub fn reserve(variables: &Variables, scope: Scope) -> Result<Self> {
        let addresses = match scope {
            Scope::Host => Vec::new(),
            Scope::Network => outer_addresses(variables)?,
        };
        let scope = if addresses.is_empty() { Scope::Host } else { scope };
        let failure = |message| error(ErrorKind::Join, message);
        let mut claim = Claim::of(scope, 0).map_err(|cause| {
            failure(format!(
                "cannot bind a port ({cause}); is the loopback interface up (`ip link set lo up`)?"
            ))
        })?;
        if let Some(mut ports) = variables.get("PORTS", parse::ports)? {
            let (low, high) = (*ports.start(), *ports.end());
            let mut cause = io::ErrorKind::AddrInUse.into();
            let found =
                ports.find_map(|port| Claim::of(scope, port).map_err(|error| cause = error).ok());
            claim = found.ok_or_else(|| {
                let range = if low == high { low.to_string() } else { format!("{low}-{high}") };
                failure(format!(
                    "no port of RANKWIRE_PORTS={range} is free ({cause}): choose other ports, or unset it"
                ))
            })?;
        } else if System::OWN != System::Linux {
            // The lock is one user's, so each launcher starts elsewhere.
            let (len, start) = (NOT_EPHEMERAL.len(), process::id() as usize);
            let mut ports = NOT_EPHEMERAL.cycle().skip(start % len).take(len);
            claim = ports.find_map(|port| Claim::of(scope, port).ok()).unwrap_or(claim);
        }
        let (first, port) = (addresses.first().copied(), claim.address.port());
        let host = first.unwrap_or(claim.address.ip()).to_string();
        let others = addresses.iter().skip(1).map(|&ip| SocketAddr::new(ip, port)).collect();
        let mut root = Root { host, port, others };
        while root.to_string().len() > LONGEST_ROOT {
            root.others.pop();
        }
        let socket = (System::OWN == System::Linux).then_some(claim.socket);
        Ok(Self { root, _socket: socket, _lock: claim.lock })
    }

    /// The value of `RANKWIRE_ROOT`.
    pub fn root(&self) -> &Root {
        &self.root
    }
}

/// The addresses at which other hosts may reach this one, those of IPv4 first. Its name will not do:
/// that may resolve to loopback, or not at all.
fn outer_addresses(variables: &Variables) -> Result<Vec<IpAddr>> {
    let allowed = variables.get("INTERFACES", parse::interfaces)?;
    let present = if_addrs::get_if_addrs()?;
    // Without any interface, binding fails and names the remedy.
    if present.is_empty() && allowed.is_none() {
        return Ok(Vec::new());
    }
    let mut addresses = advertised(&present, &allowed.unwrap_or_default())?;
    addresses.sort_by_key(IpAddr::is_ipv6);
    Ok(addresses)
}

/// A bound port that no other job takes.
pub(super) struct Claim {
    address: SocketAddr,
    socket: Socket,
    lock: Option<Box<dyn Send + Sync>>,
}

impl Claim {
    /// Two jobs could both bind a port that they name, so a socket name serves as a lock.
    /// Binding without `SO_REUSEADDR` would do too, but fails for a minute after the previous job.
    pub fn of(scope: Scope, port: u16) -> io::Result<Self> {
        let lock = (port != 0).then(|| lock_port(port)).transpose()?;
        let choices = if scope == Scope::Host { LOOPBACK } else { EVERY_ADDRESS };
        let (socket, address) = sockets::bind(choices, port, Type::STREAM, true)?;
        Ok(Self { address, socket, lock })
    }

    pub fn listen(&self) -> io::Result<TcpListener> {
        self.socket.listen(BACKLOG)?;
        Ok(self.socket.try_clone()?.into())
    }
}
