//! Rankwire's shared-memory transport, for ranks on one host.
//!
//! Each pair shares a segment with a ring in each direction. Bulk payload goes through the
//! sender's pool, which all its peers map. A socket carries files and wake-ups, and
//! its end tells of a peer's death. No memory has a name, so none outlives the job.
//!
//! This crate is not a stable interface. Programs depend on `rankwire`.

mod arena;
mod bounce;
mod buffer;
mod inspect;
mod link;
mod mapping;
mod note;
mod os;
mod pool;
mod remote;
mod ring;
mod segment;
mod setup;
mod window;

use std::sync::Arc;

use parking_lot::Mutex;
use rankwire_transport_api::{
    finding::Finding,
    link::{Pair, Setup, Transport},
    settings::Settings,
};

pub use buffer::SharedBytes;
pub use window::SharedWindow;

/// Shared memory, for one rank.
#[derive(Default)]
pub struct Shm {
    /// Made with the first link.
    pool: Arc<Mutex<Option<Arc<pool::Pool>>>>,
}

impl Transport for Shm {
    fn name(&self) -> &'static str {
        "shm"
    }

    fn cost_nanos(&self) -> u32 {
        150
    }

    fn is_confidential(&self, _: &Pair) -> bool {
        true
    }

    fn is_host_local(&self) -> bool {
        true
    }

    fn setup(&self, pair: &Pair) -> Box<dyn Setup> {
        Box::new(setup::ShmSetup::new(self.pool.clone(), pair))
    }

    fn inspect(&self, _: &Settings) -> Vec<Finding> {
        inspect::findings()
    }
}
