//! How an actor is run.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// How [`spawn_actor_with`](crate::Comm::spawn_actor_with) runs an actor. By default a panic stops it,
/// and its mailbox may fill the rank's `RANKWIRE_BUFFER`.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ActorOptions {
    most_restarts: usize,
    within: Duration,
    pub(super) capacity: Option<usize>,
    /// The restarts that still count.
    recent: VecDeque<Instant>,
}

impl ActorOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// After a panic, makes the actor anew, unless that has happened `times` times `within` that span.
    ///
    /// The message that it panicked on is not repeated: an `ask` gets `ActorFailed`, and the panic is
    /// logged. The mailbox keeps the later ones, and references to the actor go on working.
    pub fn restart(self, times: usize, within: Duration) -> Self {
        Self { most_restarts: times, within, ..self }
    }

    /// Has callers wait while the mailbox holds so many `bytes`, each message counted as its encoded
    /// length plus 256. Beyond that, it takes one message of each rank that has none there.
    ///
    /// Each message then costs a round trip. What is sent before the caller has heard of the bound, as
    /// before the actor is spawned, is only bounded by `RANKWIRE_BUFFER`.
    pub fn mailbox(self, bytes: usize) -> Self {
        Self { capacity: Some(bytes.min(usize::MAX - 1)), ..self }
    }

    /// Counts a restart, if one is allowed now.
    pub(super) fn allow_restart(&mut self) -> bool {
        while self.recent.pop_front_if(|at| at.elapsed() > self.within).is_some() {}
        let is_allowed = self.recent.len() < self.most_restarts;
        self.recent.extend(is_allowed.then(Instant::now));
        is_allowed
    }
}
