//! Rankwire's TCP and QUIC transports.
//!
//! This crate is not a stable interface. Programs depend on `rankwire`.

mod burst;
mod derive;
mod interfaces;
mod lanes;
mod link;
mod os;
mod ports;
#[cfg(feature = "quic")]
mod quic;
mod rails;
mod reader;
mod task;
#[cfg(test)]
mod tests;
mod wire;

use std::sync::Arc;

use rankwire_transport_api::link::{Pair, Setup, Transport};

#[cfg(feature = "quic")]
pub use self::quic::Quic;

/// Frames over the connection on which two ranks met, and over one more for each further path.
#[derive(Default)]
pub struct Tcp {
    door: Arc<rails::Door>,
}

impl Transport for Tcp {
    fn name(&self) -> &'static str {
        "tcp"
    }

    fn cost_nanos(&self) -> u32 {
        6000
    }

    fn is_confidential(&self, pair: &Pair) -> bool {
        pair.encrypts
    }

    fn is_resumable(&self) -> bool {
        true
    }

    fn setup(&self, pair: &Pair) -> Box<dyn Setup> {
        Box::new(rails::TcpSetup::new(pair.clone(), self.door.clone()))
    }
}
