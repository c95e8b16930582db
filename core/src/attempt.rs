//! One try of a call to get further. The engine's waiter repeats it until it is done.

use std::{cell::Cell, ptr, task::Waker};

/// A task that never has to wait still yields after this many frames, or pages of payload.
const LONGEST_STREAK: usize = 1024;

thread_local! {
    /// Work done since this thread last yielded to its runtime.
    static STREAK: Cell<usize> = const { Cell::new(0) };
    static HURRY: Cell<Hurry> = const { Cell::new(Hurry::None) };
}

/// Whether a wait returns at its first attempt that is blocked. It then registers no waker.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Hurry {
    None,
    /// Somebody will poll it again.
    Nudging,
    /// Nobody will, so it is impatient, and does not yield.
    Trying,
}

/// Whether a wait has lasted. An impatient attempt does what a brief wait can spare: it copies aside
/// bulk data that another future could take in place, answers requests to send, asks whether the
/// senders are gone, and takes its group's lock to look for failures.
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
    Blocked,
}

impl<T> Step<T> {
    #[inline]
    pub fn moved_if(has_moved: bool) -> Self {
        if has_moved { Self::Moved } else { Self::Blocked }
    }

    /// Fails a step that is blocked, if there is a `cause`.
    #[inline]
    pub fn or_fail<E>(self, cause: impl FnOnce() -> Option<E>) -> Step<Result<T, E>> {
        match self {
            Self::Done(value) => Step::Done(Ok(value)),
            Self::Moved => Step::Moved,
            Self::Blocked => cause().map_or(Step::Blocked, |it| Step::Done(Err(it))),
        }
    }
}

/// What an attempt and its waiter tell each other.
pub(crate) struct Attempt<'a> {
    pub patience: Patience,
    /// Set if the task parks when the attempt is blocked. The attempt then leaves it where the
    /// awaited event will find it, and does so *before* it looks for that event.
    pub waker: Option<&'a Waker>,
    /// How often it may look at an empty link.
    pub tries: u32,
    /// What its looks have cost.
    pub spent_nanos: u32,
    /// The peer on whose link it has queued for room, and its ticket there.
    pub room: Option<(usize, u64)>,
}

impl Attempt<'_> {
    /// Leaves the waker in `slot`, if the task may park.
    #[inline]
    pub fn register(&self, slot: &mut Option<Waker>) {
        if let Some(waker) = self.waker {
            *slot = Some(waker.clone());
        }
    }

    #[inline]
    pub fn is_impatient(&self) -> bool {
        self.patience == Patience::Impatient
    }
}

/// Counts a step that has moved so many `bytes` towards the next yield.
#[inline]
pub(crate) fn count_work(bytes: usize) {
    STREAK.set(STREAK.get() + (bytes >> 12).max(1));
}

/// Whether a task must let others run before it does more.
#[inline]
pub(crate) fn is_due_to_yield() -> bool {
    STREAK.get() >= LONGEST_STREAK
}

#[inline]
pub(crate) fn note_yield() {
    STREAK.set(0);
}

/// A number of this thread's own, which is never 0.
#[inline]
pub(crate) fn this_thread() -> usize {
    STREAK.with(|streak| ptr::from_ref(streak).addr())
}

/// Has each wait within `poll` be in that `hurry`.
#[inline]
pub(crate) fn without_waiting<T>(hurry: Hurry, poll: impl FnOnce() -> T) -> T {
    let (former, streak) = (HURRY.replace(hurry), STREAK.replace(0));
    scopeguard::defer! {
        HURRY.set(former);
        // A yield meanwhile has reached no runtime, so the caller's streak goes on.
        STREAK.set(STREAK.get().saturating_add(streak));
    }
    poll()
}

#[inline]
pub(crate) fn hurry() -> Hurry {
    HURRY.get()
}
