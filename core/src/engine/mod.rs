//! One rank's end of a job, and the two parties that advance it.
//!
//! The task that waits makes the progress (`waiter`). The progress thread does what nobody is waiting
//! for (`progress`). Both hand the frames that they find to `dispatch`. The state itself belongs to
//! the peers and the communicators, so the engine takes no lock of its own for a message.

mod connect;
mod deadlines;
mod departure;
mod dispatch;
mod exit;
mod fallback;
mod family;
mod health;
mod membership;
mod network;
mod newcomers;
mod nics;
mod probe;
mod progress;
mod reconnect;
mod stalls;
mod waiter;

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, OnceLock, Weak, atomic::AtomicU32},
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use parking_lot::RwLock;
use rankwire_base::{fork::Owner, settings::Settings};
use rankwire_transport_api::roster::Roster;
use rustc_hash::FxHashMap;
use tokio::{
    runtime::Handle,
    sync::{Notify, watch},
};

use self::{family::Family, health::Beats, membership::Membership};
use crate::{
    activity::{Activity, LastCall},
    chores::Chore,
    communicator::{Communicator, WORLD},
    device_paths::DevicePaths,
    lifeline::Lifeline,
    loopback::Loopback,
    peer::Peers,
    recorder::Recorder,
    route::Choice,
    started::StartedCalls,
    sync::{AtomicBool, AtomicUsize, Lock},
    threads::Worker,
};

pub use self::nics::NicRead;
pub use self::{
    connect::Claim,
    exit::is_child_of_rank,
    network::{ControlReply, ControlRequest, DialError, Network},
    newcomers::{Newcomer, Welcome},
    waiter::Spin,
};

/// One rank's end of a job.
pub struct Engine {
    this: Weak<Self>,
    /// It ends with the progress thread's work, and so frees its ports.
    network: OnceLock<Weak<dyn Network>>,
    pub(crate) peers: Arc<Peers>,
    /// The open groups, by context.
    communicators: RwLock<FxHashMap<u64, Arc<Communicator>>>,
    family: Lock<Family>,
    membership: Lock<Membership>,
    /// Whether any rank is known to have died or panicked.
    has_bad_news: AtomicBool,
    /// Tells of rare events: a link came or went, or a group was closed.
    changed: Notify,
    /// How many tasks have stopped polling.
    parked: AtomicUsize,
    pub(crate) last_call: LastCall,
    /// The calls that advance unpolled.
    pub started: Arc<StartedCalls>,
    spin: Spin,
    peer_timeout: Duration,
    pub(crate) stall_warning: Duration,
    /// How many [`Work::Delivery`](crate::group::Work::Delivery) tasks are under way.
    pub(crate) deliveries: watch::Sender<usize>,
    beats: Beats,
    /// How many beats there have been.
    now: AtomicU32,
    recorder: Option<Recorder>,
    runtime: Handle,
    /// Its sender is dropped once this rank has left the job.
    running: watch::Receiver<()>,
    pub(crate) lifeline: Lifeline,
    devices: DevicePaths,
    /// Freed when memory runs out, so that there is some left to say so.
    spare_memory: Lock<Vec<u8>>,
    /// Runs the started calls that have an operator of the program's.
    pub operators: Worker,
    /// Runs the actors that would otherwise share the program's only thread.
    pub actors: Worker,
}

impl Engine {
    /// Starts a rank on the current runtime.
    ///
    /// The future is the progress thread's work. It must run there, and ends when the rank has left.
    pub fn start(
        settings: &Settings,
        roster: Arc<Roster>,
        spin: Spin,
        network: Arc<dyn Network>,
        lifeline: Lifeline,
        recorder: Option<Recorder>,
    ) -> (Arc<Self>, impl Future<Output = ()> + Send + use<>) {
        let (engine, alive) = Self::new(settings, roster, spin, lifeline, recorder);
        // The rank may be stopped before its progress thread has first run.
        engine.note_beat();
        let work =
            engine.clone().run(network, exit::Registration::new(engine.peers.chores.clone()));
        (engine, async move {
            work.await;
            drop(alive);
        })
    }

    /// A rank that nothing advances yet. It runs until the sender is dropped.
    pub(crate) fn new(
        settings: &Settings,
        roster: Arc<Roster>,
        spin: Spin,
        lifeline: Lifeline,
        recorder: Option<Recorder>,
    ) -> (Arc<Self>, watch::Sender<()>) {
        let peers = Arc::new(Peers::new(settings.rank, roster.clone(), settings.buffer));
        peers
            .lock(peers.rank)
            .install(Box::new(Loopback::default()), (Choice::of("self"), Vec::new()));
        let (alive, running) = watch::channel(());
        let engine = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            network: OnceLock::new(),
            communicators: RwLock::new(
                [(WORLD, Communicator::new(WORLD, peers.clone()))].into_iter().collect(),
            ),
            membership: Lock::new(Membership::default(), peers.owner),
            has_bad_news: AtomicBool::new(false),
            changed: Notify::new(),
            parked: AtomicUsize::new(0),
            last_call: LastCall::default(),
            started: StartedCalls::new(peers.chores.clone()),
            spin,
            peer_timeout: settings.peer_timeout,
            stall_warning: settings.stall_warning,
            deliveries: watch::Sender::new(0),
            now: AtomicU32::new(0),
            family: Lock::new(Family::default(), peers.owner),
            beats: Beats::new(settings.peer_timeout, settings.stall_warning),
            recorder,
            runtime: Handle::current(),
            running,
            lifeline,
            devices: DevicePaths::new(settings, roster),
            spare_memory: Lock::new(Vec::with_capacity(1 << 20), peers.owner),
            operators: Worker::new("rankwire ops"),
            actors: Worker::new("rankwire actors"),
            peers,
        });
        (engine, alive)
    }

    /// This rank's number in the job.
    #[inline]
    pub fn rank(&self) -> usize {
        self.peers.rank
    }

    /// The job's ranks.
    #[inline]
    pub fn roster(&self) -> &Roster {
        &self.peers.roster
    }

    /// The process that joined the job.
    #[inline]
    pub fn owner(&self) -> Owner {
        self.peers.owner
    }

    /// The progress thread's runtime.
    pub fn runtime(&self) -> &Handle {
        &self.runtime
    }

    /// Runs a task of the library on the progress thread. If it panics, every call fails.
    pub fn spawn(self: &Arc<Self>, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(self.clone().guard(task));
    }

    async fn guard(self: Arc<Self>, task: impl Future<Output = ()>) {
        if let Err(panic) = AssertUnwindSafe(task).catch_unwind().await {
            self.on_own_panic(&*panic);
        }
    }

    /// The transport that carries data to a world rank, once the pair has connected.
    pub fn transport_to(&self, peer: usize) -> Option<&'static str> {
        (peer < self.peers.size()).then(|| self.peers.lock(peer).connection.transport())?
    }

    /// How this rank reaches the others' device memory.
    pub fn devices(&self) -> &DevicePaths {
        &self.devices
    }

    /// The latencies and the timeline, if either was asked for.
    pub fn recorder(&self) -> Option<&Recorder> {
        self.recorder.as_ref().filter(|_| !self.owner().in_forked_child())
    }

    /// The start of a call, if it is to be recorded.
    #[inline]
    pub(crate) fn stopwatch(&self) -> Option<Instant> {
        self.recorder.as_ref().map(|_| Instant::now())
    }

    #[inline]
    pub(crate) fn record(&self, start: Option<Instant>, group: u64, activity: Activity) {
        if let Some(start) = start
            && let Some(recorder) = self.recorder()
        {
            recorder.record(group, activity.operation, activity.site, start);
        }
    }

    /// `None` if the group is closed.
    pub(crate) fn communicator(&self, context: u64) -> Option<Arc<Communicator>> {
        (!self.owner().in_forked_child())
            .then(|| self.communicators.read().get(&context).cloned())?
    }

    fn all_communicators(&self) -> Vec<Arc<Communicator>> {
        self.communicators.read().values().cloned().collect()
    }

    fn has_groups(&self) -> bool {
        !self.communicators.read().is_empty()
    }

    /// Enters a group that is made from `parent`, or `replaces` it. If that was closed just now, so is this one.
    pub(crate) fn add_communicator(
        &self,
        context: u64,
        parent: u64,
        replaces: bool,
    ) -> Arc<Communicator> {
        let new = Communicator::new(context, self.peers.clone());
        let mut open = (!self.owner().in_forked_child()).then(|| self.communicators.write());
        match open.as_mut().filter(|open| open.contains_key(&parent)) {
            Some(open) => {
                open.insert(context, new.clone());
                self.family.lock().add(context, parent, replaces);
            }
            None => drop(new.close()),
        }
        new
    }

    /// Closes a group. With the last one, the progress thread leaves the job.
    pub(crate) fn close_group(&self, communicator: &Communicator) {
        if communicator.close() {
            self.recorder().into_iter().for_each(|recorder| recorder.forget(communicator.context));
            let mut open = self.communicators.write();
            open.remove(&communicator.context);
            self.family.lock().remove(communicator.context);
            if open.is_empty() {
                self.peers.chores.push(Chore::Leave);
            }
            drop(open);
            self.changed.notify_waiters();
        }
    }
}
