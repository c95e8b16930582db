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

impl Engine {
    /// Has the progress thread run a task that needs the network. It is dropped once the rank has left.
    pub(crate) fn start_task<F>(&self, task: impl FnOnce(Arc<Self>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let engine = self.this.upgrade().expect("an engine lives in its `Arc`");
        self.peers.chores.push(Chore::Run(Box::pin(engine.clone().guard(task(engine)))));
    }

    pub(super) async fn run(
        self: Arc<Self>,
        network: Arc<dyn Network>,
        mut registration: exit::Registration,
    ) {
        self.network.get_or_init(|| Arc::downgrade(&network));
        self.start_task(|engine| network.clone().serve(engine));
        self.start_task(Self::watch_health);
        let (mut tasks, mut has_left) = (JoinSet::new(), false);
        let (mut period, mut next_tick) = (SHORTEST_TICK, None);
        while !has_left {
            tokio::select! {
                biased;
                Some(_) = tasks.join_next() => {}
                () = time::sleep_until(next_tick.unwrap_or_else(Instant::now)), if next_tick.is_some() => {
                    self.catching_panics(|| self.tick());
                    let is_relaxed = self.parked.load(SeqCst) == 0 && !self.started.wants_ticks() && !self.peers.watched().is_empty();
                    period = if is_relaxed { LONGEST_TICK.min(period * 2) } else { SHORTEST_TICK };
                    next_tick = None;
                }
                chores = self.peers.chores.next() => {
                    for chore in chores {
                        match chore {
                            Chore::Run(task) => _ = tasks.spawn(network.supervise(task)),
                            Chore::End => has_left = true,
                            chore => self.take_up(chore, &mut registration),
                        }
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

    fn catching_panics(&self, work: impl FnOnce()) {
        if let Err(panic) = panic::catch_unwind(AssertUnwindSafe(work)) {
            self.on_own_panic(&*panic);
        }
    }

    fn take_up(&self, chore: Chore, registration: &mut exit::Registration) {
        match chore {
            Chore::Serve(peer) => self.catching_panics(|| self.serve(peer)),
            Chore::Dial(peer) => self.start_task(|engine| engine.dial(peer)),
            Chore::Redial(peer) => self.start_task(|engine| engine.redial(peer)),
            Chore::Tick | Chore::Run(_) | Chore::End => {}
            Chore::Adopt => self.started.review(false),
            Chore::Leave => self.start_task(async |engine| {
                // Guarded by itself, so that the thread ends after a panic too.
                engine.clone().guard(engine.leave()).await;
                engine.peers.chores.push(Chore::End);
            }),
            Chore::Exit(latch) | Chore::FinishExit(latch) if !self.has_groups() => {
                registration.hold(latch)
            }
            Chore::Exit(latch) => self.start_task(async |engine| {
                engine.finish_deliveries().await;
                engine.peers.chores.push(Chore::FinishExit(latch));
            }),
            Chore::FinishExit(latch) => self.start_task(async |engine| {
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
