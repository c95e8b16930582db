//! The tasks that have stopped polling, by what they wait for.

use std::task::Waker;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// What a blocked attempt waits for. Closures and failures wake every task, whatever its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    /// Frames of one collective.
    Call { group: u64, sequence: u64 },
    /// A message, or a receive's turn.
    Inbox { route: u64 },
    /// The answer to an offer, or a send's turn.
    Outbox { route: u64, peer: usize },
    /// The end of an `agree` or a `shrink`.
    Verdict { group: u64 },
    /// A link to this peer that has room.
    Room { peer: usize },
    /// Peers confirming that all has arrived, or links closing.
    Delivery,
}

#[derive(Default)]
pub(crate) struct Parked {
    tasks: FxHashMap<Key, SmallVec<[(u64, Waker); 1]>>,
    last_id: u64,
    /// To be woken once the lock is released.
    pub woken: Vec<Waker>,
}

impl Parked {
    pub fn insert(&mut self, key: Key, waker: &Waker) -> u64 {
        self.last_id += 1;
        self.tasks.entry(key).or_default().push((self.last_id, waker.clone()));
        self.last_id
    }

    pub fn remove(&mut self, key: Key, id: u64) {
        if let Some(tasks) = self.tasks.get_mut(&key) {
            tasks.retain(|(known, _)| *known != id);
            if tasks.is_empty() {
                self.tasks.remove(&key);
            }
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    #[inline(always)]
    pub fn wake(&mut self, key: Key) {
        if !self.is_empty() {
            self.wake_if_parked(key);
        }
    }

    fn wake_if_parked(&mut self, key: Key) {
        if let Some(tasks) = self.tasks.remove(&key) {
            self.woken.extend(tasks.into_iter().map(|(_, waker)| waker));
        }
    }

    pub fn wake_all(&mut self) {
        self.woken.extend(self.tasks.drain().flat_map(|(_, tasks)| tasks).map(|(_, waker)| waker));
    }
}
