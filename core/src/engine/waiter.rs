//! The task that waits makes the progress: it polls in bursts, and parks when that brings nothing.

use std::{
    future::poll_fn,
    hint, mem,
    task::{Context, Poll},
    thread,
    time::{Duration, Instant},
};

use super::{Engine, State, background, parked::Key};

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
/// The library's thread takes its time from the program's computation.
const LIBRARY_PARK_AFTER: Duration = Duration::from_micros(25);
/// Where ranks share cores, a wait is long only after so many turns and so much time. Turns pass
/// quickly on a core whose ranks all wait for another's.
const CROWDED_SWEEP_AFTER: (u32, Duration) = (16, Duration::from_micros(400));
const CROWDED_PARK_AFTER: (u32, Duration) = (64, Duration::from_micros(800));
/// A task that never has to wait still yields after this many frames, or pages of payload.
const LONGEST_STREAK: usize = 1024;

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

/// Whether to copy aside bulk data that another future could take in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Patience {
    Patient,
    Impatient,
}

/// The outcome of one attempt.
pub(crate) enum Step<T> {
    Done(T),
    /// Something moved, so the next attempt may get further.
    Moved,
    Blocked(Key),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Polling,
    Sweeping,
    Parking,
}

pub(crate) struct Waiter<'a> {
    engine: &'a Engine,
    stage: Stage,
    patience: Patience,
    /// Bursts since anything moved.
    idle_bursts: u32,
    idle_since: Option<Instant>,
    parked: Option<(Key, u64)>,
    has_parked: bool,
    yields_seen: Option<u64>,
}

impl State {
    /// Counts moved payload towards the next yield.
    #[inline]
    pub fn count_work(&mut self, bytes: usize) {
        self.streak += bytes >> 12;
    }

    /// Whether a task must let others run before it does more.
    #[inline]
    pub fn is_due_to_yield(&self) -> bool {
        self.streak >= LONGEST_STREAK
    }
}

impl Engine {
    /// Repeats `attempt` until it is done.
    #[inline(always)]
    pub(crate) fn wait<T>(
        &self,
        mut attempt: impl FnMut(&mut State, Patience) -> Step<T>,
    ) -> impl Future<Output = T> {
        let mut waiter = Waiter {
            engine: self,
            stage: if self.spin == Spin::Never { Stage::Parking } else { Stage::Polling },
            patience: Patience::Patient,
            idle_bursts: 0,
            idle_since: None,
            parked: None,
            has_parked: false,
            yields_seen: None,
        };
        poll_fn(move |context| waiter.poll(context, &mut attempt))
    }
}

impl Waiter<'_> {
    #[inline]
    fn poll<T>(
        &mut self,
        context: &mut Context<'_>,
        attempt: &mut impl FnMut(&mut State, Patience) -> Step<T>,
    ) -> Poll<T> {
        let (mut spent_nanos, mut has_yielded) = (0u32, false);
        loop {
            let mut state = self.engine.lock();
            if let Some((key, id)) = self.parked.take() {
                state.parked.remove(key, id);
            }
            if state.is_due_to_yield() {
                state.streak = 0;
                break;
            }
            state.links.tries = if self.engine.spin == Spin::Busy && self.stage == Stage::Polling {
                TRIES
            } else {
                0
            };
            let key = match attempt(&mut state, self.patience) {
                Step::Done(output) => {
                    state.streak += 1;
                    // The link that woke this task was left to it, and others may wait on it too.
                    if self.has_parked && !state.parked.is_empty() {
                        state.links.arm_all();
                    }
                    return Poll::Ready(output);
                }
                Step::Moved => {
                    state.streak += 1;
                    self.restart();
                    continue;
                }
                Step::Blocked(key) => key,
            };
            state.links.flush_backlog();
            if self.stage == Stage::Parking {
                // Nothing that is left undone now would be done later, and a bulk frame left in a
                // link that is armed again would wake this task for ever.
                let was = mem::replace(&mut self.patience, Patience::Impatient);
                if was == Patience::Patient || state.sweep() {
                    state.streak += 1;
                    continue;
                }
                self.park(&mut state, key, context);
                return Poll::Pending;
            }
            if self.stage == Stage::Sweeping && state.sweep() {
                self.idle_since = None;
            }
            let cost = ATTEMPT_NANOS.saturating_add(mem::take(&mut state.links.spent_nanos));
            spent_nanos = spent_nanos.saturating_add(cost);
            let burst = if self.idle_bursts == 0 { FIRST_BURST_NANOS } else { BURST_NANOS };
            if has_yielded {
                break;
            }
            if spent_nanos >= burst || self.engine.spin == Spin::Yield {
                state.streak = 0;
                // However many futures wait, the core is given away once per round of them.
                let is_first = self.yields_seen == Some(state.yields);
                state.yields += u64::from(is_first);
                self.yields_seen = Some(state.yields);
                drop(state);
                self.end_burst(is_first);
                // Others have had the core, so what this waits for may be there now.
                if is_first && self.engine.spin == Spin::Yield {
                    has_yielded = true;
                    continue;
                }
                break;
            }
            drop(state);
            hint::spin_loop();
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }

    #[inline]
    fn restart(&mut self) {
        self.idle_bursts = 0;
        self.idle_since = None;
        if self.engine.spin != Spin::Never {
            self.stage = Stage::Polling;
        }
    }

    fn end_burst(&mut self, may_yield: bool) {
        self.idle_bursts += 1;
        let on_library_thread = background::is_library_thread();
        // A yield would hand the program's computation a whole time slice.
        let (sweep, park) = if self.engine.spin == Spin::Yield && !on_library_thread {
            if may_yield {
                thread::yield_now();
            }
            let mut is_past = |(turns, time)| {
                self.idle_bursts >= turns
                    && self.idle_since.get_or_insert_with(Instant::now).elapsed() >= time
            };
            (is_past(CROWDED_SWEEP_AFTER), is_past(CROWDED_PARK_AFTER))
        } else if self.idle_bursts > 1 {
            let idle = self.idle_since.get_or_insert_with(Instant::now).elapsed();
            let limit = if on_library_thread { LIBRARY_PARK_AFTER } else { PARK_AFTER };
            (idle >= SWEEP_AFTER, idle >= limit)
        } else {
            (false, false)
        };
        // By now the siblings of this future have had their turn.
        if self.idle_bursts > 1 {
            self.patience = Patience::Impatient;
        }
        if park {
            self.stage = Stage::Parking;
        } else if sweep {
            self.stage = Stage::Sweeping;
        }
    }

    #[cold]
    fn park(&mut self, state: &mut State, key: Key, context: &Context<'_>) {
        self.parked = Some((key, state.parked.insert(key, context.waker())));
        self.has_parked = true;
        state.streak = 0;
        if let Key::Room { peer } = key {
            state.links.want_room(peer);
        }
        state.links.arm_all();
        state.channels.accept_offers(&mut state.links, None, false);
    }
}

impl Drop for Waiter<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some((key, id)) = self.parked {
            self.engine.lock().parked.remove(key, id);
        }
    }
}
