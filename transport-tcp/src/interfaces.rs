//! Which of this host's interfaces an address belongs to, and which one leads to it.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
};

use rankwire_transport_api::settings::Settings;

/// An address of this host.
pub struct Local {
    pub ip: IpAddr,
    /// Without the label of an alias, so that `eth0:1` is no second path beside `eth0`.
    pub device: String,
}

fn locals(keep: impl Fn(&if_addrs::Interface) -> bool) -> Vec<Local> {
    let all = if_addrs::get_if_addrs().unwrap_or_default();
    let local = |interface: if_addrs::Interface| Local {
        ip: interface.ip(),
        device: interface.name.split(':').next().unwrap_or_default().to_owned(),
    };
    all.into_iter().filter(keep).map(local).collect()
}

/// The addresses that `RANKWIRE_INTERFACES` allows.
pub fn allowed(settings: &Settings) -> Vec<Local> {
    locals(|interface| settings.allows_interface(interface))
}

/// The device that has `ip`, or else the address itself.
pub fn device_of(ip: IpAddr) -> String {
    let ip = ip.to_canonical();
    let holds = |interface: &if_addrs::Interface| {
        interface.ip() == ip || ip.is_loopback() && interface.is_loopback()
    };
    locals(holds).pop().map_or_else(|| ip.to_string(), |local| local.device)
}

/// A socket for asking the routing table about `remote`. Making it sends nothing.
pub fn route_to(remote: SocketAddr) -> io::Result<UdpSocket> {
    let any: IpAddr =
        if remote.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(remote)?;
    Ok(socket)
}
