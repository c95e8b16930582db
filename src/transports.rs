//! The transports of this build.

use std::sync::Arc;

use rankwire_transport_api::link::Transport;

/// A fresh set, for one rank.
pub fn built_in_transports() -> Vec<Arc<dyn Transport>> {
    let built_in: Vec<Arc<dyn Transport>> = vec![
        Arc::new(rankwire_transport_shm::Shm::default()),
        #[cfg(feature = "ofi")]
        Arc::new(rankwire_transport_rdma::Rdma::ofi(cfg!(feature = "cuda"))),
        #[cfg(feature = "rdma")]
        Arc::new(rankwire_transport_rdma::Rdma::verbs()),
        Arc::new(rankwire_transport_tcp::Tcp::default()),
        #[cfg(feature = "quic")]
        Arc::new(rankwire_transport_tcp::Quic::default()),
    ];
    built_in.into_iter().chain(crate::missing_ofi::if_needed()).collect()
}
