//! The ways in which a case's ranks can be linked.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Copy)]
pub struct Transport {
    /// As in `RANKWIRE_TRANSPORTS`.
    pub name: &'static str,
    pub loopback: IpAddr,
    /// Whether the kernel refuses `process_vm_readv`.
    pub refuses_reads: bool,
}

impl Transport {
    pub const SHM: Self =
        Self { name: "shm", loopback: IpAddr::V4(Ipv4Addr::LOCALHOST), refuses_reads: false };
    pub const RDMA: Self = Self { name: "rdma", ..Self::SHM };
    pub const SHM_WITHOUT_READS: Self = Self { refuses_reads: true, ..Self::SHM };
    pub const TCP_V4: Self = Self { name: "tcp", ..Self::SHM };
    pub const TCP_V6: Self = Self { loopback: IpAddr::V6(Ipv6Addr::LOCALHOST), ..Self::TCP_V4 };
    pub const QUIC: Self = Self { name: "quic", ..Self::SHM };
}
