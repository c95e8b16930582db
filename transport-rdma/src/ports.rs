//! A port, as both ends of a link know it.

use std::{
    net::{IpAddr, Ipv6Addr},
    path::PathBuf,
};

use if_addrs::IfAddr;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    InfiniBand,
    RoceV1,
    /// Also stands for a libfabric provider that has IP addresses.
    RoceV2,
    /// A libfabric provider with addresses of its own.
    Opaque,
}

/// One of a port's addresses.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Gid {
    pub index: u8,
    pub address: Ipv6Addr,
    /// How many leading bits its subnet shares.
    pub prefix: u8,
    pub protocol: Protocol,
}

impl Gid {
    pub fn new(
        index: u8,
        address: Ipv6Addr,
        protocol: Protocol,
        interfaces: &[if_addrs::Interface],
    ) -> Self {
        let ip = IpAddr::V6(address).to_canonical();
        let prefix =
            match interfaces.iter().find(|interface| interface.ip() == ip).map(|it| &it.addr) {
                Some(IfAddr::V4(found)) => 96 + found.prefixlen,
                Some(IfAddr::V6(found)) => found.prefixlen,
                None if ip.is_ipv4() => 96 + 24,
                None => 64,
            };
        Self { index, address, prefix, protocol }
    }
}

/// An active port. What only verbs have is zero for libfabric.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Port {
    /// Such as `mlx5_0:1`, or `rdmap16s27-rdm (efa)`.
    pub name: String,
    /// libfabric's. Only ports of the same one reach each other.
    pub provider: String,
    pub number: u8,
    pub lid: u16,
    pub needs_routing_header: bool,
    pub gids: Vec<Gid>,
    /// The place of its partition key in its table.
    pub partition: u16,
    pub mtu: u32,
    pub megabits: u32,
    pub read_depth: u8,
    /// Whether it is attached to the memory node of the cores on which the rank runs.
    pub is_near: bool,
    /// Its PCI device's folder in sysfs.
    #[serde(skip)]
    pub pci: Option<PathBuf>,
}
