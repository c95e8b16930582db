//! This host's network interfaces.

use std::io;
use std::net::IpAddr;

use if_addrs::IfAddr;
use ipnet::IpNet;
use rankwire_base::settings::Settings;
use rankwire_transport_api::finding::Finding;
use serde::{Deserialize, Serialize};

use crate::os::devices;

/// The field names are those of the JSON.
#[derive(Clone, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub state: State,
    pub addresses: Vec<Address>,
    pub mtu: Option<u32>,
    pub speed_mbits: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Up,
    NoCarrier,
    Down,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Address {
    pub ip: IpAddr,
    pub prefix: u8,
    /// Whether `RANKWIRE_INTERFACES` lets ranks use it.
    pub allowed: bool,
}

impl Address {
    pub fn subnet(&self) -> IpNet {
        IpNet::new(self.ip, self.prefix).map_or(self.ip.into(), |subnet| subnet.trunc())
    }
}

impl Interface {
    /// The addresses at which another host could call.
    pub fn outward(&self) -> impl Iterator<Item = &Address> {
        self.addresses.iter().filter(|address| match address.ip {
            _ if self.state != State::Up || address.ip.is_loopback() => false,
            IpAddr::V4(_) => true,
            IpAddr::V6(ip) => !ip.is_unicast_link_local(),
        })
    }

    fn describe(&self) -> String {
        let state = match self.state {
            State::Up => "up",
            State::NoCarrier => "no carrier",
            State::Down => "down",
        };
        let mut parts = vec![state.to_owned()];
        parts.extend(self.mtu.map(|mtu| format!("MTU {mtu}")));
        parts.extend(self.speed_mbits.map(|speed| match speed {
            ..1000 => format!("{speed} Mb/s"),
            _ => format!("{} Gb/s", f64::from(speed) / 1e3),
        }));
        parts.extend(self.addresses.iter().map(|own| format!("{}/{}", own.ip, own.prefix)));
        if self.outward().count() > 0 && !self.outward().any(|address| address.allowed) {
            parts.push("not in RANKWIRE_INTERFACES".into());
        }
        parts.join(", ")
    }
}

pub fn list(settings: &Settings) -> io::Result<Vec<Interface>> {
    let assigned = if_addrs::get_if_addrs()?;
    let address = |found: &if_addrs::Interface| Address {
        ip: found.ip(),
        prefix: match &found.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        },
        allowed: settings.allows_interface(found),
    };
    let interface = |device: crate::os::Device| Interface {
        state: match (device.is_enabled, device.has_carrier) {
            (false, _) => State::Down,
            (true, false) => State::NoCarrier,
            (true, true) => State::Up,
        },
        // An alias such as `eth0:1` belongs to its device.
        addresses: (assigned.iter())
            .filter(|found| found.name.split(':').next() == Some(&device.name))
            .map(address)
            .collect(),
        name: device.name,
        mtu: device.mtu,
        speed_mbits: device.megabits,
    };
    Ok(devices::all()?.into_iter().map(interface).collect())
}

pub fn findings(listed: &io::Result<Vec<Interface>>) -> Vec<Finding> {
    let interfaces = match listed {
        Ok(interfaces) => interfaces,
        Err(error) => {
            let detail = format!("they cannot be listed: {error}");
            return vec![Finding::problem("all", detail, "Mount /proc, and allow netlink sockets")];
        }
    };
    let finding = |interface: &Interface| match (interface.name.as_str(), interface.state) {
        ("lo", State::Down) => Finding::problem(
            "lo",
            "down, so ranks on this host cannot reach each other",
            "Run ip link set lo up",
        ),
        (name, _) => Finding::fact(name, interface.describe()),
    };
    let mut findings: Vec<_> = interfaces.iter().map(finding).collect();
    if !interfaces.iter().flat_map(Interface::outward).any(|address| address.allowed) {
        findings.push(Finding::problem(
            "other hosts",
            "no interface that ranks may use is up with an address, so a job must stay on this host",
            "For several hosts, bring one up, and check RANKWIRE_INTERFACES",
        ));
    }
    findings
}
