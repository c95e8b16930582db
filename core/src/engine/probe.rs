//! Indirect probes: a firewall that refuses calls looks like a death, so other ranks are asked to try.

use std::time::Duration;

use futures_util::{StreamExt, stream::FuturesUnordered};
use rankwire_base::clock;

use super::{
    Engine,
    network::{ControlReply, ControlRequest},
};
use crate::peer::connection::Status;

/// A rank that really has died must still be named within a second.
const PATIENCE: Duration = Duration::from_millis(600);
const PROBES_OF_EACH_KIND: usize = 2;

impl Engine {
    /// Whether a rank on the host of `peer`, or on a third one, can still speak to it.
    pub(super) async fn is_walled_off(&self, peer: usize) -> bool {
        let host_of = |rank: usize| self.roster().members[rank].host;
        let is_open =
            matches!(self.peers.lock(peer).connection.status, Status::Dialing | Status::Up);
        if !is_open || self.is_gone(peer) || host_of(peer) == host_of(self.rank()) {
            return false;
        }
        let of_kind = |is_near: bool| {
            let others = self
                .ring_before(peer)
                .filter(|&rank| host_of(rank) != host_of(self.rank()) && !self.is_gone(rank));
            others
                .filter(move |&rank| (host_of(rank) == host_of(peer)) == is_near)
                .take(PROBES_OF_EACH_KIND)
        };
        let ask = |other| self.ask(other, ControlRequest::Reach(peer));
        let answers: FuturesUnordered<_> = of_kind(true).chain(of_kind(false)).map(ask).collect();
        let any = answers.any(|answer| async { answer.is_some_and(|it| it.is_so) });
        clock::timeout(PATIENCE, any).await.unwrap_or(false)
    }

    /// Like [`answer`](Self::answer), which cannot wait for the probe that [`ControlRequest::Reach`] asks for.
    pub(crate) async fn answer_fully(&self, request: ControlRequest) -> ControlReply {
        let ControlRequest::Reach(peer) = request else { return self.answer(request) };
        let is_other = peer != self.rank() && peer < self.roster().members.len();
        let has_reached = is_other && self.is_staying(peer).await;
        ControlReply { is_so: has_reached, ..self.answer(ControlRequest::Inquire) }
    }
}
