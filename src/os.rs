//! The transports that only Linux has.

use std::sync::Arc;

use rankwire_transport_api::link::Transport;

/// The transport `rdma` or `ofi`.
#[cfg(target_os = "linux")]
pub(crate) fn fabric(name: &'static str) -> Arc<dyn Transport> {
    use rankwire_transport_rdma::Rdma;
    Arc::new(if name == "ofi" { Rdma::ofi(cfg!(feature = "cuda")) } else { Rdma::verbs() })
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn fabric(name: &'static str) -> Arc<dyn Transport> {
    Arc::new(crate::unavailable::Unavailable {
        name,
        reason: format!("the {name} transport needs Linux"),
        remedy: None,
    })
}
