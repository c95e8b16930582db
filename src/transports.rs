//! The transports of this build.

use std::sync::Arc;

use rankwire_core::{finding::Finding, link::Transport, settings::Settings};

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

/// What each part of this build finds on this host, for `rankwire doctor`. Not a stable interface.
#[doc(hidden)]
pub fn inspect_transports(settings: &Settings) -> Vec<(&'static str, Vec<Finding>)> {
    let mut transports = built_in_transports();
    transports.sort_by_key(|transport| transport.cost_nanos());
    let found = transports.iter().map(|transport| (transport.name(), transport.inspect(settings)));
    #[cfg(feature = "cuda")]
    let found = found.chain([("gpu", rankwire_transport_gpu::inspect())]);
    found.collect()
}
