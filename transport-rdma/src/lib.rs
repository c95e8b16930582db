//! Rankwire's two transports for RDMA fabrics: `rdma` through verbs, and `ofi` through libfabric.
//!
//! A link has a *rail* for each pair of ports. Small frames are written to a ring in the peer's memory, and large
//! payloads are read by the peer. Only what implements `nic` differs between the two. `docs/fabrics.md` has the rest.
//!
//! This crate is not a stable interface. Programs depend on `rankwire`.

#![cfg(target_os = "linux")]

mod adapter;
mod bell;
mod connection;
mod counters;
mod doctor;
mod host;
mod limits;
mod link;
mod locality;
mod nic;
mod ofi;
mod os;
mod pages;
mod pairing;
mod pool;
mod port_pair;
mod ports;
mod rail;
mod remote;
mod ring;
mod setup;
mod side;
mod survey;
mod verbs;

use std::sync::Arc;

pub use counters::Count;
use rankwire_transport_api::{
    fabrics::Fabric,
    finding::Finding,
    link::{Pair, Setup, Transport},
    settings::Settings,
};

use crate::host::{Backend, Host};

/// One of the two, for one rank.
pub struct Rdma {
    host: Arc<Host>,
}

impl Rdma {
    /// For InfiniBand and RoCE.
    pub fn verbs() -> Self {
        Self { host: Host::new(Backend::Verbs) }
    }

    /// For libfabric's providers. Only `with_devices` are they asked to reach a GPU's memory.
    pub fn ofi(with_devices: bool) -> Self {
        Self { host: Host::new(Backend::Ofi { with_devices }) }
    }

    /// A total over all of this rank's links.
    pub fn count(&self, count: Count) -> u64 {
        self.host.counters.get(count)
    }
}

impl Transport for Rdma {
    fn name(&self) -> &'static str {
        if self.host.backend == Backend::Verbs { "rdma" } else { "ofi" }
    }

    fn cost_nanos(&self) -> u32 {
        if self.host.backend == Backend::Verbs { 1500 } else { Fabric::COST_NANOS }
    }

    /// Loading libfabric and opening an endpoint can take seconds.
    fn preparation(&self, settings: &Settings) -> Option<Box<dyn FnOnce() + Send>> {
        let is_wanted = || settings.ofi_provider.is_some() || Fabric::of_this_host().is_some();
        if self.host.backend == Backend::Verbs || !is_wanted() {
            return None;
        }
        let (host, settings) = (self.host.clone(), settings.clone());
        Some(Box::new(move || {
            for port in host.choose_ports(&settings, settings.size).unwrap_or_default() {
                let _ = host.adapter(&port);
            }
        }))
    }

    fn setup(&self, pair: &Pair) -> Box<dyn Setup> {
        Box::new(setup::RdmaSetup::new(self.host.clone(), pair.clone()))
    }

    fn inspect(&self, settings: &Settings) -> Vec<Finding> {
        doctor::inspect(self.host.backend.survey(settings), settings.size)
    }
}
