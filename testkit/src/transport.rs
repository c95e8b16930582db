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
    pub const OFI: Self = Self { name: "ofi", ..Self::SHM };
    pub const SHM_WITHOUT_READS: Self = Self { refuses_reads: true, ..Self::SHM };
    pub const TCP_V4: Self = Self { name: "tcp", ..Self::SHM };
    pub const TCP_V6: Self = Self { loopback: IpAddr::V6(Ipv6Addr::LOCALHOST), ..Self::TCP_V4 };
    pub const QUIC: Self = Self { name: "quic", ..Self::SHM };

    /// The settings that give `rank` its NICs. `CONFORMANCE_PROVIDER` names libfabric's provider.
    pub fn nics(self, rank: usize) -> Vec<(&'static str, &'static str)> {
        let provider: &str = std::env::var("CONFORMANCE_PROVIDER").unwrap_or("tcp".into()).leak();
        // In the guest of `tests/softroce-vm`, neighbours talk across its first cable.
        let in_guest = ["rxe0", "rxe1"][rank % 2];
        let devices = match (self.name, provider) {
            ("rdma", _) => return vec![("RANKWIRE_RDMA_DEVICES", in_guest)],
            ("ofi", "verbs;ofi_rxm") => in_guest,
            ("ofi", "strict") => return vec![("RANKWIRE_OFI_PROVIDER", provider), strict_layer()],
            ("ofi", "shm") => "",
            ("ofi", _) => "lo",
            _ => return Vec::new(),
        };
        vec![("RANKWIRE_OFI_PROVIDER", provider), ("RANKWIRE_RDMA_DEVICES", devices)]
    }
}

/// The variable that loads `tests/standins/strict_ofi.c`.
pub fn strict_layer() -> (&'static str, &'static str) {
    ("LD_PRELOAD", std::env::var("STRICT_OFI").expect("tests/slow builds it").leak())
}
