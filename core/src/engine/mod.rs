//! One rank's state, and the two parties that advance it.
//!
//! The task that waits makes the progress (`waiter`). The library's thread does what nobody is
//! waiting for (`background`). Both work on one `State` behind one lock.
//!
//! Invariants:
//! - The state holds no pointer to borrowed memory. A future passes its buffer in at each attempt.
//! - Every link is armed, or else listed as unarmed while the library's thread ticks.
//! - No task of the program is woken under the lock.

mod background;
mod connect;
mod departure;
pub(crate) mod dispatch;
mod exit;
pub(crate) mod health;
pub(crate) mod ledger;
pub(crate) mod links;
mod lock;
pub(crate) mod parked;
mod routes;
mod signal;
pub(crate) mod stash;
pub mod survey;
pub(crate) mod waiter;
mod witness;

use std::{
    mem,
    ops::{Deref, DerefMut},
    sync::{Arc, OnceLock},
    task::Waker,
    time::{Duration, Instant},
};

pub use background::spawn_library_thread;
pub use connect::{Claim, DialError, Network};
pub use departure::{Consultation, Testimony};
pub use exit::is_child_of_rank;
pub use routes::{Choice, Protection, Rejection, Route};
use tokio::{runtime::Handle, sync::watch};
pub use waiter::Spin;

use self::{
    ledger::Ledger,
    links::Links,
    lock::{Guard, Lock},
    parked::Parked,
    signal::Signal,
};
use crate::{
    channel::table::Channels,
    device::DevicePaths,
    error::{Cause, ErrorKind},
    fork::{self, Owner},
    group::{Site, table::Groups},
    launcher::Launcher,
    recorder::Recorder,
    roster::Roster,
    settings::Settings,
};

/// One rank's end of a job.
pub struct Engine {
    state: Lock<State>,
    owner: Owner,
    /// What a forked child locks in place of the state.
    in_child: OnceLock<Box<Lock<State>>>,
    rank: usize,
    roster: Arc<Roster>,
    spin: Spin,
    peer_timeout: Duration,
    pub(crate) stall_warning: Duration,
    /// How many [`Work::Delivery`](crate::group::Work::Delivery) tasks are under way.
    pub(crate) deliveries: watch::Sender<usize>,
    beats: health::Beats,
    recorder: Option<Recorder>,
    signal: Arc<Signal>,
    runtime: Handle,
    /// Its sender is dropped once this rank has left the job.
    running: watch::Receiver<()>,
    launcher: Option<Launcher>,
    devices: DevicePaths,
}

pub(crate) struct State {
    pub links: Links,
    pub groups: Groups,
    pub channels: Channels,
    pub parked: Parked,
    pub ledger: Ledger,
    pub health: health::Health,
    pub last_call: Option<survey::Activity>,
    /// When this rank last had a stall explained.
    last_stall: Option<tokio::time::Instant>,
    handover: departure::Handover,
    warning: routes::Warning,
    /// Work done since a waiter last yielded to its runtime.
    pub streak: usize,
    /// How often a waiter has given its core away.
    yields: u64,
}

impl State {
    fn new(links: Links, groups: Groups, buffer: usize) -> Self {
        Self {
            channels: Channels::new(buffer, links.roster.members.len()),
            links,
            groups,
            parked: Parked::default(),
            ledger: Ledger::default(),
            health: health::Health::default(),
            last_call: None,
            last_stall: None,
            handover: departure::Handover::default(),
            warning: routes::Warning::default(),
            streak: 0,
            yields: 0,
        }
    }
}

impl Engine {
    /// Starts a rank on the current runtime, which becomes the library's.
    ///
    /// The future is the library's work. It must run there, and ends when the rank has left.
    pub fn start(
        settings: &Settings,
        roster: Arc<Roster>,
        spin: Spin,
        network: Arc<dyn Network>,
        launcher: Option<Launcher>,
        recorder: Option<Recorder>,
    ) -> (Arc<Self>, impl Future<Output = ()> + Send + use<>) {
        let (rank, signal) = (settings.rank, Arc::new(Signal::default()));
        let links = Links::new(rank, roster.clone(), signal.clone());
        let state = State::new(links, Groups::with_world(), settings.buffer);
        let (alive, running) = watch::channel(());
        let engine = Arc::new(Self {
            state: Lock::new(state),
            owner: Owner::current(),
            in_child: OnceLock::new(),
            stall_warning: settings.stall_warning,
            deliveries: watch::Sender::new(0),
            devices: DevicePaths::new(settings, roster.clone()),
            rank,
            roster,
            spin,
            peer_timeout: settings.peer_timeout,
            beats: health::Beats::new(settings.peer_timeout, settings.stall_warning),
            recorder,
            signal,
            runtime: Handle::current(),
            running,
            launcher,
        });
        let work = engine.clone().run(network, exit::Registration::new(engine.signal.clone()));
        (engine, async move {
            work.await;
            drop(alive);
        })
    }

    /// This rank's number in the job.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The job's ranks.
    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    /// The library's runtime, where `start_*` operations run.
    pub fn runtime(&self) -> &Handle {
        &self.runtime
    }

    /// The transport that carries data to a world rank, once the pair has connected.
    pub fn transport_to(&self, peer: usize) -> Option<&'static str> {
        self.lock().links.transport_to(peer)
    }

    /// How this rank reaches the others' device memory.
    pub fn devices(&self) -> &DevicePaths {
        &self.devices
    }

    /// The latencies and the timeline, if either was asked for.
    pub fn recorder(&self) -> Option<&Recorder> {
        self.recorder.as_ref().filter(|_| !self.owner.is_parent())
    }

    /// The start of a call, if it is to be recorded.
    #[inline]
    pub(crate) fn stopwatch(&self) -> Option<Instant> {
        self.recorder.as_ref().map(|_| Instant::now())
    }

    #[inline]
    pub(crate) fn record(
        &self,
        start: Option<Instant>,
        group: u64,
        operation: &'static str,
        site: Site,
    ) {
        if let (Some(start), Some(recorder)) = (start, self.recorder()) {
            recorder.record(group, operation, site, start);
        }
    }

    /// Whether silence between this rank and `peer`, or any peer, may be a debugger's doing.
    fn is_debugging(&self, peer: Option<usize>) -> bool {
        self.launcher.as_ref().is_some_and(|launcher| launcher.is_debugging(peer))
    }

    /// Tells the launcher that a call failed because of another rank.
    pub(crate) fn blame(&self, culprit: usize) {
        if let Some(launcher) = self.launcher.as_ref().filter(|_| culprit != self.rank) {
            launcher.blame(culprit);
        }
    }

    #[inline]
    pub(crate) fn lock(&self) -> Locked<'_> {
        let state = if self.owner.is_parent() { self.state_in_child() } else { &self.state };
        Locked { state: state.lock() }
    }

    /// A rank with no group and no link, so that every call fails and every drop does nothing.
    #[cold]
    fn state_in_child(&self) -> &Lock<State> {
        self.in_child.get_or_init(|| {
            let mut links = Links::new(self.rank, self.roster.clone(), Arc::default());
            let cause = Cause::new(ErrorKind::InvalidArgument, self.rank, fork::REFUSAL.into());
            (0..self.roster.members.len()).for_each(|peer| links.remove(peer, cause.clone()));
            Box::new(Lock::new(State::new(links, Groups::default(), 0)))
        })
    }

    /// The process that joined the job.
    pub fn owner(&self) -> Owner {
        self.owner
    }
}

/// The locked state. Unlocking wakes the tasks that became ready meanwhile.
pub(crate) struct Locked<'a> {
    state: Guard<'a, State>,
}

impl Deref for Locked<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.state.parked.woken.is_empty() {
            self.wake();
        }
    }
}

impl Locked<'_> {
    #[cold]
    fn wake(&mut self) {
        let woken = mem::take(&mut self.state.parked.woken);
        Guard::unlocked(&mut self.state, || woken.into_iter().for_each(Waker::wake));
    }
}
