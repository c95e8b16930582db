//! The progress thread: it serves the links that no waiter polls.
//!
//! An armed link wakes this thread. If a waiter turns out to be polling that link, it is left unarmed,
//! so that traffic costs neither side a wake-up. A future may cease to be polled without a word, so a
//! tick checks that the waiter is still there. With every link armed, the thread sleeps.

use std::{
    mem,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use futures_util::FutureExt;
use rankwire_base::error::{Cause, ErrorKind};
use tokio::{
    task::JoinSet,
    time::{self, Instant},
};

use super::{Engine, exit, network::Network};
use crate::{
    attempt::Patience,
    chores::Chore,
    peer::{connection::Status, locked::Locked},
    recorder::Recorder,
};

const SHORTEST_TICK: Duration = Duration::from_millis(1);
/// Each tick interrupts a rank that has one core, so they thin out while it keeps polling.
const LONGEST_TICK: Duration = Duration::from_millis(4);

struct Tasks {
    engine: Arc<Engine>,
    network: Arc<dyn Network>,
    /// Each gives whether the rank has left with it.
    running: JoinSet<bool>,
}

impl Tasks {
    fn add<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        task: impl FnOnce(Arc<Engine>, Arc<dyn Network>) -> F,
    ) {
        self.start(false, task);
    }

    fn start<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        is_last: bool,
        task: impl FnOnce(Arc<Engine>, Arc<dyn Network>) -> F,
    ) {
        let task = self.engine.clone().guard(task(self.engine.clone(), self.network.clone()));
        self.running.spawn(self.network.supervise(Box::pin(task)).map(move |()| is_last));
    }
}

impl Engine {
    pub(super) async fn run(
        self: Arc<Self>,
        network: Arc<dyn Network>,
        mut registration: exit::Registration,
    ) {
        let mut tasks = Tasks { engine: self.clone(), network, running: JoinSet::new() };
        tasks.add(async |engine, network| network.serve(engine).await);
        tasks.add(Self::watch_health);
        let (mut period, mut next_tick) = (SHORTEST_TICK, None);
        loop {
            tokio::select! {
                biased;
                Some(has_left) = tasks.running.join_next() => {
                    if has_left.unwrap_or(false) {
                        break;
                    }
                }
                () = time::sleep_until(next_tick.unwrap_or_else(Instant::now)), if next_tick.is_some() => {
                    self.catching_panics(|| self.tick());
                    let is_relaxed = self.parked.load(SeqCst) == 0 && !self.started.wants_ticks() && !self.peers.watched().is_empty();
                    period = if is_relaxed { LONGEST_TICK.min(period * 2) } else { SHORTEST_TICK };
                    next_tick = None;
                }
                chores = self.peers.chores.next() => {
                    for chore in chores {
                        self.take_up(chore, &mut tasks, &mut registration);
                    }
                    // A link that is always ready must not starve the other tasks here.
                    tokio::task::coop::consume_budget().await;
                }
            }
            if next_tick.is_none()
                && (self.started.wants_ticks() || !self.peers.watched().is_empty())
            {
                next_tick = Some(Instant::now() + period);
            }
        }
        tasks.running.shutdown().await;
        let cause = Cause::new(ErrorKind::Closed, self.rank(), "this rank has left the job".into());
        for peer in self.peers.known() {
            self.end_pair(peer, cause.clone(), |status| matches!(status, Status::Up));
            let mut locked = self.peers.lock(peer);
            (locked.connection.lingers, locked.matching.out.is_due) = (0, true);
        }
        self.recorder.iter().for_each(Recorder::flush);
        rankwire_base::log::flush();
    }

    fn catching_panics(&self, work: impl FnOnce()) {
        if let Err(panic) = panic::catch_unwind(AssertUnwindSafe(work)) {
            self.on_own_panic(&*panic);
        }
    }

    fn take_up(&self, chore: Chore, tasks: &mut Tasks, registration: &mut exit::Registration) {
        match chore {
            Chore::Serve(peer) => self.catching_panics(|| self.serve(peer)),
            Chore::Dial(peer) => tasks.add(|engine, network| engine.dial(network, peer)),
            Chore::Redial(peer) => tasks.add(|engine, network| engine.redial(network, peer)),
            Chore::Expire(call) => {
                tasks.add(async move |engine, network| engine.expire(&*network, call).await)
            }
            Chore::FindLate(call) => {
                tasks.add(async move |engine, network| engine.find_late(&*network, call).await)
            }
            Chore::Dismiss(cause, done) => tasks.add(async move |engine, network| {
                engine.dismiss(&*network, cause).await;
                drop(done)
            }),
            Chore::Tick => {}
            Chore::Adopt => self.started.review(false),
            Chore::Warn(warning) => {
                tasks.add(async move |engine, network| engine.warn_once(&*network, &warning).await)
            }
            Chore::Leave => tasks.start(true, Self::leave),
            Chore::Exit(latch) | Chore::FinishExit(latch) if !self.has_groups() => {
                registration.hold(latch)
            }
            Chore::Exit(latch) => tasks.add(async |engine, _| {
                engine.finish_deliveries().await;
                engine.peers.chores.push(Chore::FinishExit(latch));
            }),
            Chore::FinishExit(latch) => tasks.add(async |engine, _| {
                engine.deliver().await;
                engine.recorder.iter().for_each(Recorder::flush);
                drop(latch);
            }),
        }
    }

    /// The link to `peer` has woken this thread.
    pub(crate) fn serve(&self, peer: usize) {
        let mut peer = self.peers.lock(peer);
        peer.on_alarm();
        // Frames that wait for room keep the link armed, and one that is left in it would fire that at once.
        let is_blocked = !peer.matching.out.frames.is_empty() && !peer.flush();
        self.drain(&mut peer, if is_blocked { Patience::Impatient } else { Patience::Patient });
        if peer.is_wanted() { peer.watch() } else { self.take_over(&mut peer) }
    }

    pub(crate) fn tick(&self) {
        self.started.review(true);
        for rank in self.peers.watched() {
            let mut peer = self.peers.lock(rank);
            let is_polled = mem::take(&mut peer.connection.is_polled);
            if peer.begin_tick() {
                // A task that works through queued messages does not read the link.
                if !is_polled {
                    self.drain(&mut peer, Patience::Impatient);
                }
                peer.matching.review_requests(false);
            } else {
                self.take_over(&mut peer);
            }
            peer.end_tick();
        }
    }

    fn take_over(&self, peer: &mut Locked<'_>) {
        self.drain(peer, Patience::Impatient);
        peer.matching.review_requests(true);
        peer.leave_to_progress_thread();
    }
}
