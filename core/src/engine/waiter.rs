//! The task that waits makes the progress: it polls in bursts, and parks when that brings nothing.

use std::{
    cell::Cell,
    future::poll_fn,
    hint, mem,
    sync::atomic::Ordering::SeqCst,
    task::{Context, Poll},
    thread,
    time::{Duration, Instant},
};

use rankwire_transport_api::link::Link;

use super::Engine;
use crate::{
    attempt::{self, Attempt, Hurry, Patience, Step},
    threads::is_progress_thread,
};

/// The first burst is short, since a sibling in a `join!` may hold what the peer waits for.
const FIRST_BURST_NANOS: u32 = 800;
/// Later ones are long enough to make up for the runtime's cost of a yield.
const BURST_NANOS: u32 = 4000;
/// A waiter that expects one link spins on it this long, which is quicker than a new attempt.
const TRIES: u32 = 16;
const ATTEMPT_NANOS: u32 = 15;
/// When a waiter starts to drain links that it does not wait on, in case a peer is stuck on them.
const SWEEP_AFTER: Duration = Duration::from_micros(25);
/// Longer than a wake-up takes, or two ranks would keep finding each other parked.
const PARK_AFTER: Duration = Duration::from_micros(150);
/// The progress thread takes its time from the program's computation.
const PROGRESS_THREAD_PARK_AFTER: Duration = Duration::from_micros(25);
/// Where ranks share cores, a wait is long only after so many turns and so much time. Turns pass
/// quickly on a core whose ranks all wait for another's.
const CROWDED_SWEEP_AFTER: (u32, Duration) = (16, Duration::from_micros(400));
const CROWDED_PARK_AFTER: (u32, Duration) = (64, Duration::from_micros(800));

thread_local! {
    /// How often a waiter has given this thread's core away.
    static YIELDS: Cell<u64> = const { Cell::new(0) };
}

/// What a waiter does between attempts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spin {
    /// It has a core to itself, and keeps it.
    Busy,
    /// Ranks outnumber cores, so it gives the core away.
    Yield,
    /// It parks at once.
    Never,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Polling,
    Sweeping,
    Parking,
}

struct Waiter<'a> {
    engine: &'a Engine,
    phase: Phase,
    patience: Patience,
    /// Bursts since anything moved.
    idle_bursts: u32,
    idle_since: Option<Instant>,
    is_parked: bool,
    has_parked: bool,
    /// As in [`Attempt::room`].
    room: Option<(usize, u64)>,
    yields_seen: Option<u64>,
}

impl Engine {
    /// Repeats `attempt` until it is done.
    #[inline(always)]
    pub(crate) fn wait<T>(
        &self,
        mut attempt: impl FnMut(&mut Attempt<'_>) -> Step<T>,
    ) -> impl Future<Output = T> {
        let mut waiter = Waiter {
            engine: self,
            phase: if self.spin == Spin::Never { Phase::Parking } else { Phase::Polling },
            patience: Patience::Patient,
            idle_bursts: 0,
            idle_since: None,
            is_parked: false,
            has_parked: false,
            room: None,
            yields_seen: None,
        };
        poll_fn(move |context| waiter.poll(context, &mut attempt))
    }

    /// Waits, without polling, until `look` finds something. It looks again after each rare event.
    pub(crate) async fn until<T>(&self, mut look: impl FnMut() -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = look() {
                return found;
            }
            self.peers.arm_watched();
            changed.await;
        }
    }

    /// Runs `work` on the link to `peer`, once there is one that is not checked out. `None` if there
    /// never will be.
    pub(crate) fn with_link<T>(
        &self,
        peer: usize,
        mut work: impl FnMut(&mut dyn Link) -> T,
    ) -> impl Future<Output = Option<T>> {
        self.wait(move |attempt| {
            let mut peer = self.peers.lock(peer);
            let outcome = peer.unlocked(&mut work);
            if outcome.is_some() || peer.connection.gone().is_some() {
                return Step::Done(outcome);
            }
            peer.wait_for_room(attempt);
            Step::Blocked
        })
    }

    /// Whether time is the runtime's own, so that no further thread may take part.
    pub fn is_simulated(&self) -> bool {
        self.spin == Spin::Never
    }

    /// Counts so many `bytes` of work, and lets other tasks run if that is due.
    pub(crate) fn pause(&self, bytes: usize) -> impl Future<Output = ()> {
        attempt::count_work(bytes);
        self.wait(|_| Step::Done(()))
    }
}

impl Waiter<'_> {
    #[inline]
    fn poll<T>(
        &mut self,
        context: &mut Context<'_>,
        try_once: &mut impl FnMut(&mut Attempt<'_>) -> Step<T>,
    ) -> Poll<T> {
        let (engine, mut spent_nanos, mut has_yielded) = (self.engine, 0u32, false);
        let hurry = attempt::hurry();
        let (is_hurried, mut may_sweep) = (hurry != Hurry::None, hurry == Hurry::Trying);
        if may_sweep {
            self.patience = Patience::Impatient;
        }
        self.unpark();
        while !attempt::is_due_to_yield() || hurry == Hurry::Trying {
            // A patient attempt leaves a bulk frame in its link, which would wake this task for ever.
            let may_park =
                self.phase == Phase::Parking && self.patience == Patience::Impatient && !is_hurried;
            let mut attempt = Attempt {
                patience: self.patience,
                waker: may_park.then(|| context.waker()),
                tries: if engine.spin == Spin::Busy && self.phase == Phase::Polling && !is_hurried {
                    TRIES
                } else {
                    0
                },
                spent_nanos: ATTEMPT_NANOS,
                room: None,
            };
            let step = try_once(&mut attempt);
            self.room = attempt.room;
            match step {
                Step::Done(output) => {
                    attempt::count_work(0);
                    // The link that woke this task was left to it, and others may wait on it too.
                    if self.has_parked && engine.parked.load(SeqCst) > 0 {
                        engine.peers.arm_watched();
                    }
                    return Poll::Ready(output);
                }
                Step::Moved => self.restart(),
                Step::Blocked if mem::take(&mut may_sweep) && engine.sweep() => {}
                // It still wakes itself, or a `join_all` round it would never poll it again.
                Step::Blocked if is_hurried => {
                    context.waker().wake_by_ref();
                    return Poll::Pending;
                }
                Step::Blocked if self.phase == Phase::Parking => {
                    self.patience = Patience::Impatient;
                    if may_park && !engine.sweep() {
                        self.park();
                        return Poll::Pending;
                    }
                }
                Step::Blocked => {
                    if self.phase == Phase::Sweeping {
                        engine.started.help();
                        if engine.sweep() {
                            self.idle_since = None;
                        }
                    }
                    spent_nanos = spent_nanos.saturating_add(attempt.spent_nanos);
                    let burst = if self.idle_bursts == 0 { FIRST_BURST_NANOS } else { BURST_NANOS };
                    if spent_nanos < burst && engine.spin == Spin::Busy {
                        hint::spin_loop();
                    } else if has_yielded || !self.end_burst() {
                        break;
                    } else {
                        // Others have had the core, so what this waits for may be there now.
                        has_yielded = true;
                    }
                    continue;
                }
            }
            attempt::count_work(0);
            self.unpark();
        }
        attempt::note_yield();
        context.waker().wake_by_ref();
        Poll::Pending
    }

    #[inline]
    fn restart(&mut self) {
        (self.idle_bursts, self.idle_since) = (0, None);
        if self.engine.spin != Spin::Never {
            self.phase = Phase::Polling;
        }
    }

    /// Returns whether it was this waiter's turn to give the core away.
    fn end_burst(&mut self) -> bool {
        // However many futures wait, the core is given away once per round of them.
        let is_first = self.yields_seen == Some(YIELDS.get());
        YIELDS.set(YIELDS.get() + u64::from(is_first));
        self.yields_seen = Some(YIELDS.get());
        self.idle_bursts += 1;
        // A yield of the progress thread would hand the program's computation a whole time slice.
        let (sweep, park) = if self.engine.spin == Spin::Yield && !is_progress_thread() {
            if is_first {
                thread::yield_now();
            }
            let mut is_past = |(turns, time)| {
                self.idle_bursts >= turns
                    && self.idle_since.get_or_insert_with(Instant::now).elapsed() >= time
            };
            (is_past(CROWDED_SWEEP_AFTER), is_past(CROWDED_PARK_AFTER))
        } else if self.idle_bursts > 1 {
            let idle = self.idle_since.get_or_insert_with(Instant::now).elapsed();
            let limit = if is_progress_thread() { PROGRESS_THREAD_PARK_AFTER } else { PARK_AFTER };
            (idle >= SWEEP_AFTER, idle >= limit)
        } else {
            (false, false)
        };
        // By now the siblings of this future have had their turn.
        if self.idle_bursts > 1 {
            self.patience = Patience::Impatient;
        }
        if park {
            self.phase = Phase::Parking;
        } else if sweep {
            self.phase = Phase::Sweeping;
        }
        is_first && self.engine.spin == Spin::Yield
    }

    #[cold]
    fn park(&mut self) {
        (self.is_parked, self.has_parked) = (true, true);
        self.engine.parked.fetch_add(1, SeqCst);
        attempt::note_yield();
        self.engine.peers.arm_watched();
        self.engine.started.hand_over();
    }

    #[inline(always)]
    fn unpark(&mut self) {
        if self.is_parked || self.room.is_some() {
            self.leave_lists();
        }
    }

    #[cold]
    fn leave_lists(&mut self) {
        if mem::take(&mut self.is_parked) {
            self.engine.parked.fetch_sub(1, SeqCst);
        }
        if let Some((peer, ticket)) = self.room.take() {
            self.engine.peers.lock(peer).connection.room_waiters.remove(ticket);
        }
    }
}

impl Drop for Waiter<'_> {
    #[inline]
    fn drop(&mut self) {
        self.unpark();
    }
}
