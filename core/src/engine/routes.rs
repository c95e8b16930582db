//! Which transport a pair chose and why, and the job's one warning of a fall-back.
//!
//! The first rank that would warn asks an arbiter whether another has. That is rank 0, or whoever
//! has inherited its ledger.

use std::{fmt, iter, mem};

use tokio::time;

use super::{
    Consultation, Engine, Network, State, departure::CONSULTATION_TIMEOUT, parked::Key,
    signal::Chore, waiter::Step,
};
use crate::{
    error::{Cause, Result},
    group::{Group, table::closed_here},
    log,
};

/// The outcome of a pair's negotiation, the same at both ends.
#[derive(Clone, Debug)]
pub struct Choice {
    /// The transport that carries the pair's data.
    pub transport: &'static str,
    /// Who can read that data.
    pub protection: Protection,
    /// Every cheaper one, the cheapest first.
    pub rejected: Vec<Rejection>,
}

/// What keeps a pair's data from others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protection {
    /// It stays on the host.
    Local,
    /// It is encrypted.
    Encrypted,
    /// Nothing does.
    Clear,
}

/// A transport that a pair does not use.
#[derive(Clone, Debug)]
pub struct Rejection {
    /// Its name.
    pub transport: String,
    /// Why not.
    pub reason: String,
    /// Whether that is news: neither the settings nor the placement of the ranks explain it.
    pub is_unexpected: bool,
}

/// A choice, with the interfaces or ports that carry the link.
pub type Route = (Choice, Vec<String>);

impl Choice {
    /// A transport that had no cheaper rival.
    pub fn of(transport: &'static str) -> Self {
        Self { transport, protection: Protection::Local, rejected: Vec::new() }
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "not {}, because {}", self.transport, self.reason)
    }
}

/// How far this rank is with warning of a fall-back.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Warning {
    #[default]
    Unneeded,
    /// The rank must not leave yet.
    Pending,
    Done,
}

impl Group {
    /// The route to a member. This connects if need be.
    pub async fn route_to(&self, rank: usize) -> Result<Route> {
        let peer = self.check_rank(rank)?;
        let found = self.engine.wait(|state, _| match state.route_to(self.route, peer) {
            Some(outcome) => Step::Done(outcome),
            None => Step::Blocked(Key::Room { peer }),
        });
        found.await.map_err(|cause| self.error(cause))
    }
}

impl State {
    fn route_to(&mut self, group: u64, peer: usize) -> Option<Result<Route, Cause>> {
        if self.groups.get(group).is_none() {
            return Some(Err(closed_here(&self.links)));
        }
        self.links.connect(peer);
        self.links.route_to(peer).map(Ok).or_else(|| self.links.gone(peer).cloned().map(Err))
    }
}

impl Engine {
    /// Has the job warned of an unexpected fall-back. The pair's lower rank sees to that.
    pub(super) fn note_choice(&self, state: &mut State, peer: usize, choice: &Choice) {
        let news = choice.rejected.iter().filter(|rejection| rejection.is_unexpected);
        let reasons: Vec<_> = news.map(Rejection::to_string).collect();
        let is_first = state.warning == Warning::Unneeded && !state.ledger.warned_of_fallback;
        if is_first && self.rank < peer && !reasons.is_empty() {
            state.warning = Warning::Pending;
            self.signal.push(Chore::Warn(format!(
                "{} and {} fall back to {}: {}. Other pairs may too: `Comm::route` tells",
                self.roster.describe(self.rank),
                self.roster.describe(peer),
                choice.transport,
                reasons.join("; ")
            )));
        }
    }

    pub(super) async fn warn_once(&self, network: &dyn Network, warning: &str) {
        let asking = async {
            let arbiters = iter::once(0).chain(self.ring_before(0));
            for arbiter in arbiters.take_while(|&arbiter| arbiter != self.rank) {
                if !self.lock().ledger.is_gone(arbiter)
                    && let Some(answer) =
                        self.consult(network, arbiter, || Consultation::FellBack).await
                    && (answer.keeps || !answer.explains)
                {
                    return answer.explains;
                }
            }
            self.picks_to_warn()
        };
        // A second warning is better than none.
        if time::timeout(CONSULTATION_TIMEOUT, asking).await.unwrap_or(true) {
            log!(warn, "{warning}");
        }
        let mut state = self.lock();
        (state.warning, state.ledger.warned_of_fallback) = (Warning::Done, true);
        state.parked.wake(Key::Delivery);
    }

    /// Whether a fall-back that is reported now is the job's first.
    pub(super) fn picks_to_warn(&self) -> bool {
        let mut state = self.lock();
        let is_first = !mem::replace(&mut state.ledger.warned_of_fallback, true);
        state.handover.inherited += u64::from(is_first);
        is_first
    }
}
