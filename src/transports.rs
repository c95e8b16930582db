//! The transports of this build.

use std::sync::Arc;

use rankwire_transport_api::{fabrics::Fabric, link::Transport};

use crate::unavailable::Unavailable;

/// A fresh set, for one rank.
pub fn built_in_transports() -> Vec<Arc<dyn Transport>> {
    let built_in: Vec<Arc<dyn Transport>> = vec![
        Arc::new(rankwire_transport_shm::Shm::default()),
        #[cfg(feature = "ofi")]
        crate::os::fabric("ofi"),
        #[cfg(feature = "rdma")]
        crate::os::fabric("rdma"),
        Arc::new(rankwire_transport_tcp::Tcp::default()),
        #[cfg(feature = "quic")]
        Arc::new(rankwire_transport_tcp::Quic::default()),
    ];
    let unserved = if cfg!(feature = "ofi") { None } else { Fabric::of_this_host() };
    let excuse = |fabric: &Fabric| Unavailable {
        name: "ofi",
        reason: format!("the program cannot use this host's {} device", fabric.name),
        remedy: Some("Build it with Rankwire's `ofi` feature"),
    };
    built_in.into_iter().chain(unserved.map(|fabric| Arc::new(excuse(fabric)) as _)).collect()
}
