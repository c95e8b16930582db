//! How this rank reaches each peer's device memory, as last found by use.

use std::{
    collections::BTreeMap,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::Mutex;
use rankwire_base::{
    error::{Cause, ErrorKind},
    log,
    settings::Settings,
};
use rankwire_transport_api::{
    device::{DeviceRange, Workspace},
    remote::RemoteKey,
    roster::Roster,
};

const STAGED: &str = "staged";

/// The way that device data takes from one peer to this rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DevicePath {
    /// `direct`, `ipc`, `peer`, `gpudirect` or `staged`.
    pub name: &'static str,
    /// Why it is staged.
    pub reason: Option<String>,
    /// Whether a faster path should have worked.
    pub is_fallback: bool,
}

/// One rank's paths. Peers are world ranks.
pub struct DevicePaths {
    rank: usize,
    roster: Arc<Roster>,
    is_allowed: bool,
    found: Mutex<BTreeMap<usize, DevicePath>>,
    /// Whether NICs have read the random number of each peer right.
    pub(crate) proofs: Mutex<BTreeMap<usize, bool>>,
}

impl DevicePaths {
    pub(crate) fn new(settings: &Settings, roster: Arc<Roster>) -> Self {
        let is_allowed = settings.transports.as_ref().is_none_or(|names| names.contains(&"gpu"));
        Self {
            rank: settings.rank,
            roster,
            is_allowed,
            found: Mutex::default(),
            proofs: Mutex::default(),
        }
    }

    /// Whether the settings let this rank and its peers read each other's device memory.
    pub fn is_allowed(&self) -> bool {
        self.is_allowed
    }

    /// Why this rank and `peer` do not try to map each other's device memory.
    pub fn obstacle(&self, peer: usize) -> Option<&'static str> {
        if self.roster.members[peer].host != self.roster.members[self.rank].host {
            Some("the two ranks are on different hosts")
        } else if !self.is_allowed {
            Some("RANKWIRE_TRANSPORTS leaves out gpu")
        } else {
            None
        }
    }

    /// The path from `peer`, unless that depends on devices that have not met yet.
    pub fn from(&self, peer: usize) -> Option<DevicePath> {
        let found = self.found.lock().get(&peer).cloned();
        found.or_else(|| self.obstacle(peer).map(|reason| staged(reason.into(), false)))
    }

    /// Opens memory of `peer`, which holds at least `len` bytes, and notes the outcome.
    pub async fn open(
        &self,
        workspace: &mut dyn Workspace,
        peer: usize,
        key: RemoteKey,
        len: usize,
    ) -> Option<DeviceRange> {
        if self.obstacle(peer).is_some() {
            return None;
        }
        let (range, path) = match workspace.open(key).await {
            Ok((range, name)) if range.len() >= len => {
                (Some(range), DevicePath { name, reason: None, is_fallback: false })
            }
            Ok(_) => (None, staged("its memory is too short".into(), true)),
            Err(error) => (None, staged(error.to_string(), true)),
        };
        self.note(peer, path);
        range
    }

    fn note(&self, peer: usize, path: DevicePath) {
        path.reason.iter().for_each(|reason| self.warn_of_staging(peer, self.rank, reason));
        self.found.lock().insert(peer, path);
    }

    /// Notes how a step of the path through NICs has ended.
    pub fn note_nics<T>(&self, peer: usize, outcome: io::Result<T>) -> Option<T> {
        outcome.inspect_err(|error| self.note(peer, staged(error.to_string(), true))).ok()
    }

    pub(crate) fn note_read_by_nics(&self, peer: usize) {
        self.note(peer, DevicePath { name: "gpudirect", reason: None, is_fallback: false });
    }

    /// Warns of the first fall-back in this process.
    pub fn warn_of_staging(&self, from: usize, to: usize, reason: &str) {
        static WARNED: AtomicBool = AtomicBool::new(false);
        if !WARNED.swap(true, Ordering::Relaxed) {
            let (from, to) = (self.roster.describe(from), self.roster.describe(to));
            log!(
                WARN,
                "device data from {from} to {to} falls back to staging through the host: {reason}"
            );
        }
    }

    /// Says that this rank's device has failed a call.
    pub fn failure(&self, error: &io::Error) -> Cause {
        let is_refusal = error.kind() == io::ErrorKind::InvalidInput;
        let kind = if is_refusal { ErrorKind::InvalidArgument } else { ErrorKind::Transport };
        let who = self.roster.describe(self.rank);
        Cause::new(kind, self.rank, format!("{who} cannot use its device: {error}"))
    }

    /// Says that a chunk from `peer`, `mapped` or staged, did not arrive as it was sent.
    pub fn corruption(&self, peer: usize, mapped: bool, offset: usize) -> Cause {
        let path = self.from(peer).filter(|_| mapped).map_or(STAGED, |path| path.name);
        let message = format!(
            "{} got from {} over gpu ({path}) a chunk at offset {offset} that failed its checksum. \
             Check the devices' memory",
            self.roster.describe(self.rank),
            self.roster.describe(peer),
        );
        Cause::new(ErrorKind::Transport, peer, message)
    }
}

fn staged(reason: String, is_fallback: bool) -> DevicePath {
    DevicePath { name: STAGED, reason: Some(reason), is_fallback }
}
