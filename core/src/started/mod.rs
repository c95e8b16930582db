//! Calls that advance whether or not the program polls them, as `start_allreduce` does.
//!
//! One begins on its caller's thread, and whoever awaits it drives it. Waiters that are idle help the
//! others along. Only a call that nobody attends to is *adopted* by the progress thread, which keeps it.
//!
//! Long collectives are adopted one at a time, since side by side they would have to copy each other's
//! frames aside. Further ones follow when a whole tick passes in which the adopted ones stand still.

mod call;

use std::{
    collections::VecDeque,
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::chores::{Chore, Chores};

pub use self::call::{Ending, Started};

/// A call of up to this many bytes is short.
const SHORT: usize = 64 << 10;
/// One of this length takes so long that waking the progress thread costs little beside it.
const WORTH_A_WAKE_UP: usize = 2 << 20;
/// While the program awaits started calls, another is left to it for so many ticks.
const TICKS_AMONG_AWAITED: u64 = 8;

/// A rank's started calls.
pub struct StartedCalls {
    listed: Mutex<Listed>,
    /// Whether the progress thread ticks for them. It goes on while new ones come.
    is_ticking: AtomicBool,
    /// Whether the program has polled one since the last tick, or hand-over.
    is_awaited: AtomicBool,
    /// How many long collectives the progress thread has, and whether it has polled one since the last tick.
    adopted: AtomicUsize,
    is_working: AtomicBool,
    runtime: Handle,
    chores: Arc<Chores>,
}

/// Those that may be unsettled, the oldest first, each with the tick at which it began.
#[derive(Default)]
struct Listed {
    long_collectives: VecDeque<(Arc<Started>, u64)>,
    others: VecDeque<(Arc<Started>, u64)>,
    ticks: u64,
    /// The last at which a long collective was seen to have settled.
    long_settled_at: u64,
    has_grown: bool,
}

impl Listed {
    /// Returns whether any is left.
    fn trim(&mut self) -> bool {
        while self.others.pop_front_if(|(call, _)| call.is_settled()).is_some() {}
        while self.long_collectives.pop_front_if(|(call, _)| call.is_settled()).is_some() {
            self.long_settled_at = self.ticks;
        }
        !self.others.is_empty() || !self.long_collectives.is_empty()
    }
}

impl StartedCalls {
    pub(crate) fn new(chores: Arc<Chores>) -> Arc<Self> {
        let [is_ticking, is_awaited, is_working] = Default::default();
        Arc::new(Self {
            listed: Mutex::default(),
            is_ticking,
            is_awaited,
            adopted: 0.into(),
            is_working,
            runtime: Handle::current(),
            chores,
        })
    }

    /// Begins a call that moves so many `bytes`, and sees that it advances.
    pub fn begin(&self, call: &Arc<Started>, bytes: usize, is_collective: bool) {
        let is_long_collective = is_collective && bytes > SHORT;
        call.is_long_collective.store(is_long_collective, Relaxed);
        if bytes < WORTH_A_WAKE_UP
            && !(is_long_collective && (self.is_at_work() || self.has_listed()))
        {
            call.nudge();
        }
        if call.is_settled() {
            return;
        }
        let mut listed = self.listed.lock();
        listed.trim();
        let entry = (call.clone(), listed.ticks);
        if is_long_collective {
            listed.long_collectives.push_back(entry)
        } else {
            listed.others.push_back(entry)
        }
        listed.has_grown = true;
        let needs_tick = !self.is_ticking.load(Relaxed);
        self.is_ticking.store(true, Relaxed);
        drop(listed);
        if bytes >= WORTH_A_WAKE_UP && !(is_long_collective && self.is_at_work()) {
            self.hand_over();
        }
        if needs_tick {
            self.chores.push(Chore::Tick);
        }
    }

    /// Drives a call. While the progress thread is at work on a long collective it gets this one too, since two
    /// threads would only keep each other from the links.
    pub fn poll(self: &Arc<Self>, call: &Arc<Started>, context: &mut Context<'_>) -> Poll<Ending> {
        self.is_awaited.store(true, Relaxed);
        if self.is_at_work() {
            self.adopt(call);
        }
        call.poll(context)
    }

    /// Has the progress thread see a call through.
    pub fn adopt(self: &Arc<Self>, call: &Arc<Started>) {
        let counts = call.is_long_collective.load(Relaxed);
        call.run_counted(&self.runtime, counts.then(|| self.clone()));
    }

    fn is_at_work(&self) -> bool {
        self.adopted.load(Relaxed) > 0 && self.is_working.load(Relaxed)
    }

    fn has_listed(&self) -> bool {
        self.wants_ticks() && self.listed.lock().trim()
    }

    #[inline]
    pub(crate) fn wants_ticks(&self) -> bool {
        self.is_ticking.load(Relaxed)
    }

    /// For a waiter that is idle: nudges one call, and another the next time.
    pub(crate) fn help(&self) {
        let Some(mut listed) = self.wants_ticks().then(|| self.listed.lock()) else { return };
        listed.trim();
        let next =
            listed.others.pop_front().inspect(|entry| listed.others.push_back(entry.clone()));
        let oldest = listed.long_collectives.front().cloned().filter(|_| !self.is_at_work());
        drop(listed);
        next.into_iter().chain(oldest).for_each(|(call, _)| call.nudge());
    }

    /// For a thread that goes to sleep, or to work for long: has the progress thread adopt them now,
    /// unless the program begins to await them first.
    pub(crate) fn hand_over(&self) {
        if self.has_listed() {
            self.is_awaited.store(false, Relaxed);
            self.chores.push(Chore::Adopt);
        }
    }

    /// Adopts what is due, at a tick or after a hand-over.
    pub(crate) fn review(self: &Arc<Self>, is_tick: bool) {
        let (is_awaited, adopted) = (self.is_awaited.load(Relaxed), self.adopted.load(Relaxed));
        let mut listed = self.listed.lock();
        let (has_listed, mut stands_still) = (listed.trim(), false);
        if is_tick {
            listed.ticks += 1;
            self.is_awaited.store(false, Relaxed);
            stands_still = !self.is_working.swap(false, Relaxed);
            self.is_ticking
                .store(mem::take(&mut listed.has_grown) || has_listed || !stands_still, Relaxed);
        }
        let is_due = |since: u64| !is_awaited || listed.ticks - since > TICKS_AMONG_AWAITED;
        let count = if adopted == 0 { 1 } else { adopted * usize::from(stands_still) };
        let long = listed.long_collectives.iter().take(count);
        let long = long.filter(|(_, since)| is_due(listed.long_settled_at.max(*since)));
        let others = listed.others.iter().filter(|(_, since)| is_due(*since));
        let due: Vec<_> = long.chain(others).map(|(call, _)| call.clone()).collect();
        drop(listed);
        due.iter().for_each(|call| self.adopt(call));
        self.listed.lock().others.retain(|(call, _)| !call.is_settled());
    }
}
