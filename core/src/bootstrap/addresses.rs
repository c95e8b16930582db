//! Where a rank listens, and which addresses it tells the others.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener},
};

use if_addrs::Interface;
use rankwire_base::{
    error::{ErrorKind, Result, error, invalid},
    os,
    settings::{self, Root, Settings},
    sockets::{self, EVERY_ADDRESS, LOOPBACK},
};
use rankwire_codec as codec;
use rankwire_transport_api::roster::Host;
use sha2::{Digest, Sha256};
use socket2::Type;

/// Fails with `AddrInUse` while a job on this host has reserved `port`, or is about to bind it.
pub(crate) fn lock_port(port: u16) -> io::Result<Box<dyn Send + Sync>> {
    os::lock_name(&format!("rankwire-port-{port}"))
}

pub(crate) const BACKLOG: i32 = 4096;

/// A listening socket that no runtime has taken yet.
pub struct Listener(TcpListener);

impl Listener {
    /// Listens on loopback, on a port that the kernel picks.
    pub fn on_loopback() -> io::Result<Self> {
        Self::bind(LOOPBACK, 0, false)
    }

    /// The address at which ranks on this host reach it.
    pub fn address(&self) -> io::Result<SocketAddr> {
        let mut address = self.0.local_addr()?;
        if address.ip().is_unspecified() {
            let has_ipv4 = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).is_ok();
            address.set_ip(LOOPBACK[usize::from(!has_ipv4)]);
        }
        Ok(address)
    }

    fn bind(choices: [IpAddr; 2], port: u16, reuse: bool) -> io::Result<Self> {
        let (socket, _) = sockets::bind(choices, port, Type::STREAM, reuse)?;
        socket.listen(BACKLOG)?;
        Ok(Self(socket.into()))
    }

    /// Listens on `port`: on loopback alone if the root is there, else on every address.
    fn bind_for(root: &Root, port: u16, reuse: bool) -> io::Result<Self> {
        let choices = match root.is_loopback() {
            true => root.host.parse().map_or(LOOPBACK, |literal| [literal; 2]),
            false => EVERY_ADDRESS,
        };
        Self::bind(choices, port, reuse)
    }

    pub(super) fn open(settings: &Settings, root: &Root) -> Result<Self> {
        let failure = |cause: io::Error, place: &str, remedy: &str| {
            let message =
                format!("rank {} cannot listen on {place}: {cause}. {remedy}", settings.rank);
            error(ErrorKind::Join, message)
        };
        if settings.rank == 0 {
            let place = format!("port {}", root.port);
            return Self::bind_for(root, root.port, true)
                .map_err(|cause| failure(cause, &place, "Choose another in RANKWIRE_ROOT"));
        }
        let Some(range) = &settings.ports else {
            return Self::bind_for(root, 0, false)
                .map_err(|cause| failure(cause, "any port", "Check this host's network"));
        };
        // A port that is only lingering is the last resort. The lock spares other jobs' roots.
        let ports = range.clone().filter(|&port| port != root.port);
        let pass = |reuse| {
            ports.clone().map(move |port| {
                let _lock = lock_port(port)?;
                Self::bind_for(root, port, reuse)
            })
        };
        let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
        let found = pass(false).chain(pass(true)).find(|it| !it.as_ref().is_err_and(is_taken));
        let place = format!("a port from {} to {}", range.start(), range.end());
        found
            .unwrap_or_else(|| Err(io::ErrorKind::AddrInUse.into()))
            .map_err(|cause| failure(cause, &place, "Widen RANKWIRE_PORTS"))
    }

    pub(super) fn into_tokio(self) -> io::Result<tokio::net::TcpListener> {
        tokio::net::TcpListener::from_std(self.0)
    }
}

/// This host as the roster describes it. A job that stays here needs no address of it.
pub(super) fn own_host(settings: &Settings, root: Option<&Root>) -> Result<Host> {
    let (mut identity, mut addresses) = (os::host_identity(), Vec::new());
    if root.is_some_and(|root| !root.is_loopback()) {
        let all = if_addrs::get_if_addrs()?;
        addresses = advertised(&all, &settings.interfaces)?;
        identity += &fingerprint(&all);
    }
    Ok(Host { name: os::host_name(), identity, addresses, system: os::System::OWN })
}

/// The addresses at which other hosts may reach this one.
pub(crate) fn advertised(
    all: &[Interface],
    allowed: &[settings::Interface],
) -> Result<Vec<IpAddr>> {
    let is_allowed = |it: &Interface| settings::Interface::allow(allowed, it);
    if !all.iter().any(is_allowed) {
        let names = all.iter().map(|interface| format!("{} ({})", interface.name, interface.ip()));
        let names = names.collect::<Vec<_>>().join(", ");
        return Err(invalid(format!("RANKWIRE_INTERFACES matches none of this host's: {names}")));
    }
    // An IPv6 link-local address means nothing without the caller's own interface.
    let usable = |ip: &IpAddr| {
        !ip.is_loopback() && !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
    };
    Ok(all.iter().filter(|it| is_allowed(it)).map(Interface::ip).filter(usable).collect())
}

/// Tells apart hosts that are otherwise alike: clones of one running machine, or those without `/proc`.
fn fingerprint(all: &[Interface]) -> String {
    // Link-local addresses come and go with containers.
    let lasting = all.iter().filter(|interface| !interface.is_link_local());
    let sorted: BTreeSet<_> = lasting.map(Interface::ip).collect();
    format!("/{:.16x}", Sha256::digest(codec::to_bytes(&sorted)))
}

/// Where to call a listener on `host`. From that host itself, its loopback address will do.
pub(super) fn candidates(host: &Host, listener: SocketAddr, is_near: bool) -> Vec<SocketAddr> {
    if is_near {
        return vec![listener];
    }
    host.addresses.iter().map(|&ip| (ip, listener.port()).into()).collect()
}
