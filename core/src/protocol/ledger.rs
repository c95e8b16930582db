//! What must stay known after the ranks concerned have gone.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rankwire_base::error::Cause;
use serde::{Deserialize, Serialize};

const MOST_BREAKS: usize = 64;
const MOST_PANICS: usize = 1024;

/// Who has gone, and which groups broke. Ranks hand it on as they leave.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ledger {
    pub(crate) left: BTreeSet<usize>,
    pub(crate) lost: BTreeMap<usize, Cause>,
    /// The lost ranks that are known to do no more in the job. The others may be beyond a partition.
    pub(crate) ended: BTreeSet<usize>,
    /// The latest breaks, so that a rank that hears of one late still learns its origin.
    pub(crate) breaks: VecDeque<Break>,
    pub(crate) panics: VecDeque<Panic>,
    pub(crate) warned_of_fallback: bool,
}

/// A panic on the origin of `cause` dropped a sender of the channel `context`, or the group `context`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Panic {
    pub context: u64,
    pub cause: Cause,
}

/// The collectives of `group` fail, from number `from` on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Break {
    pub group: u64,
    pub from: u64,
    pub cause: Cause,
}

impl Ledger {
    pub(crate) fn is_gone(&self, rank: usize) -> bool {
        self.left.contains(&rank) || self.lost.contains_key(&rank)
    }

    pub(crate) fn break_of(&self, group: u64) -> Option<&Break> {
        self.breaks.iter().find(|known| known.group == group)
    }

    /// Returns whether it is news.
    pub(crate) fn record_panic(&mut self, panic: Panic) -> bool {
        let key = |panic: &Panic| (panic.context, panic.cause.origin);
        if self.panics.iter().any(|known| key(known) == key(&panic)) {
            return false;
        }
        if self.panics.len() == MOST_PANICS {
            self.panics.pop_front();
        }
        self.panics.push_back(panic);
        true
    }

    pub(crate) fn record(&mut self, news: Break) {
        if self.break_of(news.group).is_some_and(|known| known.from <= news.from) {
            return;
        }
        self.breaks.retain(|known| known.group != news.group);
        if self.breaks.len() == MOST_BREAKS {
            self.breaks.pop_front();
        }
        self.breaks.push_back(news);
    }
}
