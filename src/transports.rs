//! The transports of this build.

use std::sync::Arc;

use rankwire_transport_api::link::Transport;

/// A fresh set, for one rank.
pub fn built_in_transports() -> Vec<Arc<dyn Transport>> {
    vec![
        Arc::new(rankwire_transport_shm::Shm::default()),
        #[cfg(any(feature = "rdma", feature = "rdma-linked"))]
        Arc::new(rankwire_transport_rdma::Rdma::default()),
        Arc::new(rankwire_transport_tcp::Tcp::default()),
        #[cfg(feature = "quic")]
        Arc::new(rankwire_transport_tcp::Quic::default()),
    ]
}
