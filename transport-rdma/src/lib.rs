//! Rankwire's transport for InfiniBand and RoCE. With neither of its features, it is empty.
//!
//! A link has a reliable connection, or *rail*, for each pair of ports. Small frames are written to
//! a ring in the peer's memory, and large payloads are read by the peer. `docs/rdma.md` has the rest.
//!
//! This crate is not a stable interface. Programs depend on `rankwire`.

#![cfg(any(feature = "rdma", feature = "rdma-linked"))]

mod bell;
mod connection;
mod counters;
mod doctor;
mod host;
mod limits;
mod link;
mod os;
mod pairing;
mod pool;
mod ports;
mod rail;
mod ring;
mod setup;
mod side;
mod verbs;

use std::sync::Arc;

use rankwire_transport_api::{
    finding::Finding,
    link::{Pair, Setup, Transport},
    settings::Settings,
};

pub use counters::Count;
/// RDMA, for one rank.
#[derive(Default)]
pub struct Rdma(Arc<host::Host>);

impl Rdma {
    /// A total over all of this rank's links.
    pub fn count(&self, count: Count) -> u64 {
        self.0.counters.get(count)
    }
}

impl Transport for Rdma {
    fn name(&self) -> &'static str {
        "rdma"
    }

    fn cost_nanos(&self) -> u32 {
        1500
    }

    fn setup(&self, pair: &Pair) -> Box<dyn Setup> {
        Box::new(setup::RdmaSetup::new(self.0.clone(), pair.clone()))
    }

    fn inspect(&self, settings: &Settings) -> Vec<Finding> {
        doctor::inspect(settings)
    }
}
