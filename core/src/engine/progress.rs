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

/// Each gives whether the rank has left with it.
type Tasks = JoinSet<bool>;

impl Engine {
    pub(super) async fn run(
        self: Arc<Self>,
        network: Arc<dyn Network>,
        mut registration: exit::Registration,
    ) {
        let mut tasks = Tasks::new();
        self.add_task(&mut tasks, network.clone().serve(self.clone()));
        self.add_task(&mut tasks, self.clone().watch_health(network.clone()));
        let (mut period, mut next_tick) = (SHORTEST_TICK, None);
        loop {
            tokio::select! {
                biased;
                Some(has_left) = tasks.join_next() => {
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
                        self.take_up(chore, &network, &mut tasks, &mut registration);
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
        tasks.shutdown().await;
        let cause = Cause::new(ErrorKind::Closed, self.rank(), "this rank has left the job".into());
        for peer in self.peers.known() {
            self.end_pair(peer, cause.clone(), |status| matches!(status, Status::Up));
            let mut locked = self.peers.lock(peer);
            (locked.connection.lingers, locked.matching.out.is_due) = (0, true);
        }
        self.recorder.iter().for_each(Recorder::flush);
        rankwire_base::log::flush();
    }

    fn add_task(
        self: &Arc<Self>,
        tasks: &mut Tasks,
        task: impl Future<Output = ()> + Send + 'static,
    ) {
        tasks.spawn(self.clone().guard(task).map(|()| false));
    }

    fn catching_panics(&self, work: impl FnOnce()) {
        if let Err(panic) = panic::catch_unwind(AssertUnwindSafe(work)) {
            self.on_own_panic(&*panic);
        }
    }

    fn take_up(
        self: &Arc<Self>,
        chore: Chore,
        network: &Arc<dyn Network>,
        tasks: &mut Tasks,
        registration: &mut exit::Registration,
    ) {
        let (engine, network) = (|| self.clone(), || network.clone());
        match chore {
            Chore::Serve(peer) => self.catching_panics(|| self.serve(peer)),
            Chore::Dial(peer) => self.add_task(tasks, engine().dial(network(), peer)),
            Chore::Tick => {}
            Chore::Adopt => self.started.review(false),
            Chore::Warn(warning) => {
                let (engine, network) = (engine(), network());
                self.add_task(tasks, async move { engine.warn_once(&*network, &warning).await });
            }
            Chore::Leave => {
                drop(tasks.spawn(engine().guard(engine().leave(network())).map(|()| true)))
            }
            Chore::Exit(latch) | Chore::FinishExit(latch) if !self.has_groups() => {
                registration.hold(latch)
            }
            Chore::Exit(latch) => {
                let engine = engine();
                self.add_task(tasks, async move {
                    engine.finish_deliveries().await;
                    engine.peers.chores.push(Chore::FinishExit(latch));
                });
            }
            Chore::FinishExit(latch) => {
                let engine = engine();
                self.add_task(tasks, async move {
                    engine.deliver().await;
                    engine.recorder.iter().for_each(Recorder::flush);
                    drop(latch);
                });
            }
        }
    }

    /// The link to `peer` has woken this thread.
    pub(crate) fn serve(&self, peer: usize) {
        let mut peer = self.peers.lock(peer);
        peer.on_alarm();
        self.drain(&mut peer, Patience::Patient);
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
