//! What a rank's links share.

use std::{
    collections::{HashMap, HashSet},
    io,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rankwire_transport_api::{device::devices_in_use, log, settings::Settings};

use crate::{
    adapter::Adapter,
    bell::Bell,
    counters::{Count, Counters},
    limits::{self, MOST_LINKS},
    locality,
    nic::{Device, Registration},
    ofi, os,
    pool::Pool,
    survey::{Survey, Usable, count_devices},
    verbs,
};

/// For so long, new links do not wait for a path that has failed. They try it once they are up.
const FAILURE_HOLDS: Duration = Duration::from_secs(60);

/// This rank's port, and a host with its port.
pub type Way = (String, u32, String);

/// The library through which a rank reaches its NICs.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Backend {
    #[default]
    Verbs,
    Ofi {
        with_devices: bool,
    },
}

impl Backend {
    pub fn survey(self, settings: &Settings) -> Survey {
        let mut survey = match self {
            Self::Verbs => verbs::survey(settings),
            Self::Ofi { with_devices } => ofi::survey(settings, with_devices),
        };
        survey.usable.sort_by_key(|it| (!it.port.is_near, u32::MAX - it.port.megabits));
        survey
    }
}

/// Nothing is opened or allocated before a link needs it.
#[derive(Default)]
pub struct Host {
    pub backend: Backend,
    pub counters: Counters,
    survey: OnceLock<Survey>,
    pool: Mutex<Option<Arc<Pool>>>,
    /// By the address of each device.
    adapters: Mutex<HashMap<usize, Arc<Adapter>>>,
    /// Each seat holds a clone, and so is counted.
    seats: Arc<()>,
    /// When each last failed, why, and whether the path is known to be at fault and not the peer.
    failures: Mutex<HashMap<Way, (Instant, String, bool)>>,
    /// The ports on which some link is trying a closed rail.
    pub trying: Mutex<HashSet<String>>,
    warned_of: Mutex<HashSet<String>>,
}

/// A link's place among the rank's links.
pub struct Seat {
    pub host: Arc<Host>,
    pub bell: Arc<Bell>,
    _counted: Arc<()>,
}

impl Host {
    pub fn new(backend: Backend) -> Arc<Self> {
        Arc::new(Self { backend, ..Self::default() })
    }

    fn survey(&self, settings: &Settings) -> &Survey {
        self.survey.get_or_init(|| {
            let survey = self.backend.survey(settings);
            if !survey.usable.is_empty() {
                os::raise_limit();
            }
            survey
        })
    }

    /// The ports for a new link in a job of so many `ranks`.
    pub fn choose_ports(&self, settings: &Settings, ranks: usize) -> io::Result<Vec<Usable>> {
        let survey @ Survey { usable, pins, .. } = self.survey(settings);
        survey.require_port()?;
        let nearest_to = |gpu: &String| {
            Some(locality::nearest(
                Some(&locality::pci_folder(gpu)?),
                usable.iter().map(|it| it.port.pci.as_deref()),
            ))
        };
        let nearest: Vec<_> = devices_in_use().iter().filter_map(nearest_to).collect();
        // With libfabric, a rank leaves the far ports to the ranks that are near them.
        let keeps_near = self.backend != Backend::Verbs && usable[0].port.is_near;
        let is_chosen = |&(index, it): &(usize, &Usable)| match nearest.is_empty() {
            _ if !settings.rdma_devices.is_empty() => true,
            false => nearest.iter().any(|of_gpu| of_gpu[index]),
            true => it.port.is_near || !keeps_near,
        };
        let mut chosen =
            Vec::from_iter(usable.iter().enumerate().filter(is_chosen).map(|(_, it)| it.clone()));
        let need = |chosen: &[Usable]| limits::need(ranks, count_devices(chosen));
        let (all, wanted) = (chosen.len(), need(&chosen));
        let limit = os::limit()
            .filter(|_| *pins && !os::is_exempt())
            .map_or(usize::MAX, |limit| limit as usize);
        while need(&chosen) > limit.max(limits::need(ranks, 1)) {
            chosen.pop();
        }
        if chosen.len() < all {
            let (used, limit, wanted, remedy) =
                (chosen.len(), limit >> 10, wanted.div_ceil(1024), limits::REMEDY);
            self.warn_once("limit", format!("RDMA uses {used} of its {all} ports: the locked-memory limit is {limit} KiB, and all need {wanted} KiB. {remedy}"));
        }
        Ok(chosen)
    }

    pub fn pool(&self) -> io::Result<Arc<Pool>> {
        match &mut *self.pool.lock() {
            Some(pool) => Ok(pool.clone()),
            none => Ok(none.insert(Arc::new(Pool::new()?)).clone()),
        }
    }

    /// Call this inside the progress thread's runtime. It may block.
    pub fn adapter(&self, Usable { device, .. }: &Usable) -> io::Result<Arc<Adapter>> {
        let (mut adapters, key) = (self.adapters.lock(), Arc::as_ptr(device).addr());
        if let Some(known) = adapters.get(&key) {
            return Ok(known.clone());
        }
        let adapter = Arc::new(Adapter::new(Device::open(device.clone())?, self.pool()?)?);
        adapters.insert(key, adapter.clone());
        Ok(adapter)
    }

    pub fn seat(self: &Arc<Self>) -> io::Result<Seat> {
        let seat = Seat { host: self.clone(), bell: Arc::default(), _counted: self.seats.clone() };
        if Arc::strong_count(&self.seats) - 1 > MOST_LINKS {
            return Err(io::Error::other(format!(
                "a rank keeps at most {MOST_LINKS} RDMA links, to bound its memory"
            )));
        }
        Ok(seat)
    }

    /// A second failure shows that the path is at fault too.
    pub fn note_failure(&self, way: Way, reason: String, is_at_fault: bool) {
        let failures = &mut *self.failures.lock();
        failures.retain(|_, (at, ..)| at.elapsed() < FAILURE_HOLDS);
        let first = (Instant::now(), reason, is_at_fault);
        failures.entry(way).and_modify(|known| known.2 = true).or_insert(first);
    }

    pub fn note_success(&self, way: &Way) {
        self.failures.lock().remove(way);
    }

    pub fn known_failure(&self, way: &Way) -> Option<String> {
        let (at, reason, is_at_fault) = self.failures.lock().get(way)?.clone();
        (is_at_fault && at.elapsed() < FAILURE_HOLDS).then_some(reason)
    }

    /// Counts the registration of a program's memory, or warns that its bytes will be copied.
    pub fn note_registration(
        &self,
        outcome: io::Result<Registration>,
        what: &str,
        len: usize,
    ) -> Option<Registration> {
        let explained = outcome.map_err(|error| limits::explain(error, len));
        let warn = |error: &io::Error| {
            self.warn_once(
                what,
                format!("RDMA cannot reach a {what} in place, so its bytes are copied: {error}"),
            )
        };
        explained.inspect_err(warn).inspect(|_| self.counters.add(Count::Registrations, 1)).ok()
    }

    pub fn warn_once(&self, topic: &str, text: String) {
        if self.warned_of.lock().insert(topic.to_owned()) {
            log!(WARN, "{text}");
        }
    }
}
