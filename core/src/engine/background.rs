//! The library's thread: it serves the links that no waiter polls.
//!
//! An armed link wakes this thread. If a waiter turns out to be polling that link, it is left
//! unarmed, so that traffic costs neither side a wake-up, and a tick checks that the waiter is
//! still there. With every link armed and no offer to look after, the thread sleeps.

use std::{cell::Cell, io, mem, sync::Arc, time::Duration};

use tokio::{
    runtime,
    task::JoinSet,
    time::{self, Instant},
};

use super::{Engine, Network, State, exit, parked::Key, signal::Chore, waiter::Patience};
use crate::{
    error::{Cause, ErrorKind},
    os,
    recorder::Recorder,
};

const SHORTEST_TICK: Duration = Duration::from_millis(1);
/// Each tick interrupts a rank that has one core, so they thin out while it keeps polling.
const LONGEST_TICK: Duration = Duration::from_millis(4);

thread_local! {
    static IS_LIBRARY_THREAD: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn is_library_thread() -> bool {
    IS_LIBRARY_THREAD.get()
}

/// Runs one rank's `work` on a new thread with a runtime of its own.
pub fn spawn_library_thread(work: impl Future<Output = ()> + Send + 'static) -> io::Result<()> {
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    os::spawn_thread("rankwire", move || {
        IS_LIBRARY_THREAD.set(true);
        runtime.block_on(work);
        runtime.shutdown_background();
    })
}

impl Engine {
    pub(super) async fn run(
        self: Arc<Self>,
        network: Arc<dyn Network>,
        mut registration: exit::Registration,
    ) {
        let mut tasks = JoinSet::new();
        tasks.spawn(then(network.clone().serve(self.clone()), Outcome::Done));
        tasks.spawn(then(self.clone().watch_health(network.clone()), Outcome::Done));
        let (mut period, mut next_tick) = (SHORTEST_TICK, None);
        loop {
            tokio::select! {
                biased;
                Some(finished) = tasks.join_next() => {
                    if finished.is_ok_and(|outcome| outcome == Outcome::Left) {
                        break;
                    }
                }
                () = time::sleep_until(next_tick.unwrap_or_else(Instant::now)), if next_tick.is_some() => {
                    let mut state = self.lock();
                    state.tick();
                    let relaxed = state.parked.is_empty() && !state.links.unarmed.is_empty();
                    period = if relaxed { LONGEST_TICK.min(period * 2) } else { SHORTEST_TICK };
                    next_tick = None;
                }
                chores = self.signal.next() => {
                    for chore in chores {
                        self.take_up(chore, &network, &mut tasks, &mut registration);
                    }
                    // A link that is always ready must not starve the other tasks here.
                    tokio::task::coop::consume_budget().await;
                }
            }
            if next_tick.is_none() && self.lock().links.needs_tick() {
                next_tick = Some(Instant::now() + period);
            }
        }
        tasks.shutdown().await;
        self.lock().drop_links();
        self.recorder.iter().for_each(Recorder::flush);
    }

    fn take_up(
        self: &Arc<Self>,
        chore: Chore,
        network: &Arc<dyn Network>,
        tasks: &mut JoinSet<Outcome>,
        registration: &mut exit::Registration,
    ) {
        match chore {
            Chore::Serve(peer) => self.lock().serve(peer),
            Chore::Dial(peer) => {
                tasks.spawn(then(self.clone().dial(network.clone(), peer), Outcome::Done));
            }
            Chore::Tick => {}
            Chore::Warn(warning) => {
                let (engine, network) = (self.clone(), network.clone());
                let warning = async move { engine.warn_once(&*network, &warning).await };
                tasks.spawn(then(warning, Outcome::Done));
            }
            Chore::Leave => {
                tasks.spawn(then(self.clone().leave(network.clone()), Outcome::Left));
            }
            Chore::Exit(latch) if self.lock().groups.is_empty() => registration.hold(latch),
            Chore::Exit(latch) => {
                let engine = self.clone();
                tasks.spawn(async move {
                    engine.finish_deliveries().await;
                    engine.signal.push(Chore::FinishExit(latch));
                    Outcome::Done
                });
            }
            Chore::FinishExit(latch) if self.lock().groups.is_empty() => registration.hold(latch),
            Chore::FinishExit(latch) => {
                let engine = self.clone();
                tasks.spawn(async move {
                    engine.deliver().await;
                    engine.recorder.iter().for_each(Recorder::flush);
                    drop(latch);
                    Outcome::Done
                });
            }
        }
    }
}

#[derive(PartialEq)]
enum Outcome {
    Done,
    Left,
}

async fn then(task: impl Future<Output = ()>, outcome: Outcome) -> Outcome {
    task.await;
    outcome
}

impl State {
    fn serve(&mut self, peer: usize) {
        if self.links.disarm(peer) {
            self.parked.wake(Key::Room { peer });
        }
        self.links.flush_backlog();
        self.drain(peer, Patience::Patient);
        if !self.links.is_wanted(peer) && self.parked.woken.is_empty() {
            self.take_over(peer);
        } else if self.links.link(peer).is_some() && !self.links.unarmed.contains(&peer) {
            self.links.unarmed.push(peer);
        }
    }

    fn tick(&mut self) {
        self.links.tick_wanted = false;
        self.links.flush_backlog();
        for peer in mem::take(&mut self.links.unarmed) {
            if self.links.is_attended(peer) {
                self.links.unarmed.push(peer);
            } else {
                self.take_over(peer);
            }
        }
        self.channels.review_offers(&mut self.links);
        self.links.next_epoch();
    }

    fn take_over(&mut self, peer: usize) {
        self.drain(peer, Patience::Impatient);
        self.channels.accept_offers(&mut self.links, Some(peer), true);
        self.links.arm(peer);
    }

    fn drop_links(&mut self) {
        let rank = self.links.rank;
        for peer in self.links.connected().to_vec() {
            let cause = Cause::new(ErrorKind::Closed, rank, "this rank has left the job".into());
            self.on_gone(peer, cause);
        }
    }
}
