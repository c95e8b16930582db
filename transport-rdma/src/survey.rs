//! What there is on this host.

use std::{collections::HashSet, io, sync::Arc};

use rankwire_transport_api::finding::Finding;

use crate::{nic::Device, ports::Port};

pub const LEFT_OUT: &str = "left out by RANKWIRE_RDMA_DEVICES";

#[derive(Clone)]
pub struct Usable {
    pub device: Arc<dyn Device>,
    pub port: Port,
    /// For `rankwire doctor`.
    pub detail: String,
}

#[derive(Default)]
pub struct Survey {
    /// Nearest first, and then fastest.
    pub usable: Vec<Usable>,
    /// What was left out, and why.
    pub others: Vec<Finding>,
    /// Whether the host has nothing to do with this transport, and nobody asked for it.
    pub is_bare: bool,
    /// Whether what is registered counts as locked memory.
    pub pins: bool,
}

impl Survey {
    /// Fails unless some port is usable.
    pub fn require_port(&self) -> io::Result<()> {
        if !self.usable.is_empty() {
            return Ok(());
        }
        let reasons =
            self.others.iter().filter_map(|Finding { subject, detail, remedy }| match remedy {
                Some(remedy) => Some(format!("{subject}: {detail}. {remedy}")),
                None => self.is_bare.then(|| detail.clone()),
            });
        let kind = if self.is_bare { io::ErrorKind::Unsupported } else { io::ErrorKind::NotFound };
        Err(io::Error::new(kind, reasons.collect::<Vec<_>>().join("; ")))
    }
}

/// How many devices these ports are on.
pub fn count_devices(ports: &[Usable]) -> usize {
    ports.iter().map(|it| Arc::as_ptr(&it.device).addr()).collect::<HashSet<_>>().len()
}
