//! Telling a rank that has died from one behind a firewall that refuses calls, which looks the same.

use std::time::Duration;

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time;

use super::{Consultation, Engine, Network, Testimony, links::Status};

/// A rank that really has died must still be named within a second.
const PATIENCE: Duration = Duration::from_millis(600);
const WITNESSES_OF_EACH_KIND: usize = 2;

impl Engine {
    /// Whether a rank on the host of `peer`, or on a third one, can still speak to it.
    pub(super) async fn is_walled_off(&self, network: &dyn Network, peer: usize) -> bool {
        let host_of = |rank: usize| self.roster.members[rank].host;
        let witnesses: Vec<_> = {
            let state = self.lock();
            let is_open =
                matches!(state.links.status(peer), Status::Dialing) && !state.ledger.is_gone(peer);
            if !is_open || host_of(peer) == host_of(self.rank) {
                return false;
            }
            let of_kind = |is_near: bool| {
                let others = self.ring_before(peer).filter(|&rank| {
                    host_of(rank) != host_of(self.rank) && !state.ledger.is_gone(rank)
                });
                others
                    .filter(move |&rank| (host_of(rank) == host_of(peer)) == is_near)
                    .take(WITNESSES_OF_EACH_KIND)
            };
            of_kind(true).chain(of_kind(false)).collect()
        };
        let ask = |witness| self.consult(network, witness, move || Consultation::Reach(peer));
        let answers: FuturesUnordered<_> = witnesses.into_iter().map(ask).collect();
        let any = answers.any(|answer| async { answer.is_some_and(|it| it.has_reached) });
        time::timeout(PATIENCE, any).await.unwrap_or(false)
    }

    /// Answers [`Consultation::Reach`].
    pub(crate) async fn bear_witness(&self, network: &dyn Network, peer: usize) -> Testimony {
        let is_other = peer != self.rank && peer < self.roster.members.len();
        let has_reached = is_other
            && self
                .consult(network, peer, || Consultation::Inquire)
                .await
                .is_some_and(|it| it.staying);
        Testimony { has_reached, ..self.answer(Consultation::Inquire) }
    }
}
