//! QUIC, on quinn's protocol crate. That has no I/O, so the task that waits can make the progress.

mod config;
mod connection;
mod driver;
mod endpoint;
mod reassembly;
mod setup;
mod socket;
mod streams;
#[cfg(test)]
mod tests;
mod tls;

use std::{io, sync::Arc};

use parking_lot::Mutex;
use rankwire_transport_api::{
    finding::Finding,
    link::{Pair, Setup, Transport},
    settings::Settings,
};
use socket2::{Domain, Type};

use self::{endpoint::Endpoint, setup::QuicSetup, socket::Socket};

/// Encrypted frames over UDP. One serves one rank.
#[derive(Clone, Default)]
pub struct Quic {
    /// Opened for the first pair that tries it.
    endpoint: Arc<Mutex<Option<Arc<Mutex<Endpoint>>>>>,
}

impl Quic {
    fn endpoint(&self, pair: &Pair) -> io::Result<Arc<Mutex<Endpoint>>> {
        let slot = &mut *self.endpoint.lock();
        if let Some(endpoint) = slot {
            return Ok(endpoint.clone());
        }
        let socket = Socket::open(pair).map_err(|cause| {
            io::Error::other(format!("rank {} cannot open a UDP port: {cause}", pair.settings.rank))
        })?;
        let endpoint = slot.insert(Arc::new(Mutex::new(Endpoint::new(socket)?)));
        // It ends with the progress thread.
        tokio::spawn(driver::drive(endpoint.clone()));
        Ok(endpoint.clone())
    }
}

impl Transport for Quic {
    fn name(&self) -> &'static str {
        "quic"
    }

    fn cost_nanos(&self) -> u32 {
        12_000
    }

    fn setup(&self, pair: &Pair) -> Box<dyn Setup> {
        Box::new(QuicSetup::new(self.clone(), pair.clone()))
    }

    fn is_confidential(&self, _: &Pair) -> bool {
        true
    }

    fn is_resumable(&self) -> bool {
        true
    }

    fn inspect(&self, _: &Settings) -> Vec<Finding> {
        let granted = || {
            let open = |domain| socket2::Socket::new(domain, Type::DGRAM, None);
            let socket = open(Domain::IPV4).or_else(|_| open(Domain::IPV6))?;
            socket.set_recv_buffer_size(socket::BUFFER)?;
            socket.recv_buffer_size()
        };
        vec![match granted() {
            Ok(len) if len >= socket::BUFFER => {
                Finding::fact("UDP receive buffer", format!("{} KiB", len >> 10))
            }
            Ok(len) => Finding::problem(
                "UDP receive buffer",
                format!("only {} KiB, so QUIC loses packets in bursts", len >> 10),
                format!("If ranks use QUIC, run sysctl -w net.core.rmem_max={}", socket::BUFFER),
            ),
            Err(error) => Finding::problem(
                "UDP",
                format!("no socket can be opened: {error}"),
                "Allow UDP, or leave quic out of RANKWIRE_TRANSPORTS",
            ),
        }]
    }
}
