//! A pair of ports that a link uses. It outlasts the rails that are opened on it.

use std::{
    io,
    sync::{Arc, OnceLock},
    thread,
    time::{Duration, Instant},
};

use rankwire_transport_api::{link::Pair, settings::Settings};

use crate::{
    adapter::Adapter,
    bell::Bell,
    counters::Counters,
    host::Way,
    nic::{Access, Memory, Path, RECEIVE_DEPTH, Registration, Verb, Work, patience},
    pages::Pages,
    pool::SINK,
    ports::{Gid, Port},
    rail::Rail,
};

/// Two full packets, so that a path with a smaller MTU than its ends fails now.
const PROBE: usize = 8192;

pub struct PortPair {
    // Declared in the order in which they must end.
    pub registration: Registration,
    pub rings: Arc<Pages>,
    pub adapter: Arc<Adapter>,
    /// This end's, and the other's.
    pub ports: [Port; 2],
    gids: [Gid; 2],
    /// The address of the peer's rings, and the key to them.
    pub their_rings: OnceLock<(u64, u64)>,
    pub way: Way,
    /// A stray packet of an earlier connection with the same numbers must not fit.
    nonce: u32,
    settings: Arc<Settings>,
}

impl PortPair {
    pub fn new(
        adapter: Arc<Adapter>,
        rings: Arc<Pages>,
        ports: [Port; 2],
        gids: [Gid; 2],
        pair: &Pair,
    ) -> io::Result<Self> {
        // SAFETY: pages are reached only through raw pointers.
        let registration = unsafe { adapter.nic.register(Memory::of(&rings), Access::Ring) }?;
        let their_host = pair.roster.members[pair.peer].host;
        let way = (ports[0].name.clone(), their_host, ports[1].name.clone());
        let (nonce, settings) =
            (bytemuck::pod_read_unaligned(&pair.key[..4]), pair.settings.clone());
        let their_rings = OnceLock::new();
        Ok(Self { registration, rings, adapter, ports, gids, their_rings, way, nonce, settings })
    }

    pub fn own_rings(&self) -> (u64, u64) {
        (self.rings.address(0, 0) - self.registration.origin, self.registration.remote_key)
    }

    #[inline]
    pub fn their_rings(&self) -> (u64, u64) {
        self.their_rings.get().copied().unwrap_or_default()
    }

    pub fn megabits(&self) -> u32 {
        self.ports[0].megabits.min(self.ports[1].megabits).max(1)
    }

    /// This end of a new rail.
    pub fn open(&self, bell: &Arc<Bell>) -> io::Result<Rail> {
        let mut queue = self.adapter.nic.queue(&self.ports[0], bell, &self.rings)?;
        queue.expect(RECEIVE_DEPTH as usize)?;
        Ok(Rail::new(queue))
    }

    /// Connects it to the end at `address`. This blocks.
    pub fn connect(&self, rail: &mut Rail, address: &[u8], attempt: u64) -> Result<(), String> {
        let (nonce, settings) = (self.nonce.wrapping_add((attempt as u32) << 12), &*self.settings);
        let path = Path { ports: self.ports.each_ref(), gids: self.gids, address, nonce, settings };
        // The kernel waits one second for a neighbour's address, so one lost ARP packet fails it.
        let deadline = Instant::now() + settings.peer_timeout / 8;
        loop {
            match rail.queue.connect(&path) {
                Err(error)
                    if error.kind() == io::ErrorKind::TimedOut && Instant::now() < deadline => {}
                outcome => return outcome.map_err(|error| self.unreachable(&error.to_string())),
            }
        }
    }

    /// Reads from the peer, which changes nothing there. This blocks.
    pub fn probe(&self, rail: &mut Rail, counters: &Counters) -> Result<(), String> {
        let ((remote_address, remote_key), start) = (self.their_rings(), Instant::now());
        let work = Work {
            verb: Verb::Read,
            address: self.adapter.chunks.pages.address(SINK, PROBE),
            len: PROBE,
            local_key: self.adapter.pool.local_key,
            remote_address,
            remote_key,
            signal: None,
            hold: Some(self.adapter.chunks.clone()),
        };
        // SAFETY: nothing reads that part of the pool.
        unsafe { rail.post(&mut [work], counters) }
            .map_err(|error| self.unreachable(&error.to_string()))?;
        loop {
            rail.poll(counters, |_, _| {})
                .map_err(|breakdown| self.unreachable(&breakdown.reason))?;
            if !rail.is_busy() {
                return Ok(());
            }
            if start.elapsed() > (self.settings.peer_timeout / 3).min(2 * patience(&self.settings))
            {
                return Err(self.unreachable("no answer"));
            }
            thread::sleep(
                (start.elapsed() / 4).clamp(Duration::from_micros(50), Duration::from_millis(10)),
            );
        }
    }

    pub fn unreachable(&self, reason: &str) -> String {
        format!("{} does not reach {} ({reason})", self.ports[0].name, self.ports[1].name)
    }
}
