//! The processes that have applied to this rank, and wait for the job to grow.

use std::net::SocketAddr;

use rankwire_transport_api::roster::{Host, Roster};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::Engine;
use crate::protocol::ledger::Ledger;

/// A newcomer is told of this many other members, in case the one that it has asked dies.
const MOST_ALTERNATIVES: usize = 8;

/// What a newcomer says of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Newcomer {
    /// Where it runs.
    pub host: Host,
    /// The loopback address of its listener.
    pub listener: SocketAddr,
    /// Whether its settings allow shared memory.
    pub shares_memory: bool,
}

/// What it is told once it is in.
#[derive(Serialize, Deserialize)]
pub struct Welcome {
    /// The job's ranks, itself included.
    pub roster: Roster,
    /// Its world rank.
    pub rank: usize,
    pub(crate) ledger: Ledger,
    /// The id and the members of the group that it begins in.
    pub(crate) group: u64,
    pub(crate) members: Vec<usize>,
    /// How many of those are no newcomers.
    pub(crate) old: usize,
}

impl Engine {
    /// Has `newcomer` wait here, until the receiver is dropped.
    pub fn sponsor(&self, newcomer: Newcomer) -> oneshot::Receiver<Welcome> {
        let (sender, welcome) = oneshot::channel();
        let waiting = &mut self.membership.lock().newcomers;
        waiting.retain(|(_, sender)| !sender.is_closed());
        waiting.push((newcomer, sender));
        welcome
    }

    /// Those that wait here, the oldest first.
    pub fn waiting_newcomers(&self) -> Vec<Newcomer> {
        let waiting = &self.membership.lock().newcomers;
        waiting.iter().filter(|(_, sender)| !sender.is_closed()).map(|(it, _)| it.clone()).collect()
    }

    /// The addresses of some other members.
    pub(crate) fn alternatives(&self) -> Vec<String> {
        let others = self.ring_before(self.rank()).filter(|&rank| !self.is_gone(rank));
        others.take(MOST_ALTERNATIVES).map(|rank| self.roster().address_of(rank)).collect()
    }

    /// Lets a newcomer in, if it waits here. To it, the ranks outside its first group are gone.
    pub(crate) fn welcome(
        &self,
        newcomer: &Newcomer,
        rank: usize,
        group: u64,
        members: &[usize],
        old: usize,
    ) {
        let mut membership = self.membership.lock();
        let mut ledger = membership.ledger.clone();
        let outside = (0..self.peers.size())
            .filter(|it| members.binary_search(it).is_err() && !ledger.lost.contains_key(it));
        ledger.left.extend(Vec::from_iter(outside));
        let mut found =
            membership.newcomers.extract_if(.., |(it, to)| it == newcomer && !to.is_closed());
        if let Some((_, sender)) = found.next() {
            let (roster, members) = (self.roster().clone(), members.to_vec());
            let _ = sender.send(Welcome { roster, rank, ledger, group, members, old });
        }
    }
}
