//! Leaving the job, and telling a rank that left from one that died.
//!
//! Links are made on first use, so a rank may be gone before another first looks for it. A leaving
//! rank therefore hands its [`Ledger`] to the nearest rank before it, round the ring, that is still
//! there. Whoever finds a rank absent walks the ring the same way, and meets that ledger no later
//! than at the first rank that is staying. A rank that is in no ledger died.

use std::{
    mem,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use futures_util::future::join_all;
use rankwire_base::{clock, log};

use super::{
    Engine,
    network::{ControlReply, ControlRequest},
};
use crate::{
    attempt::Step,
    protocol::{Control, ledger::Ledger},
};

impl Engine {
    /// Answers another rank.
    pub fn answer(&self, request: ControlRequest) -> ControlReply {
        let mut reply = ControlReply { rank: self.rank(), ..ControlReply::default() };
        match request {
            ControlRequest::Report => reply.report = Some(self.report()),
            ControlRequest::HasMade(call) => {
                reply.report = Some(self.report());
                reply.is_so = self.communicator(call.group).is_none_or(|it| it.has_made(call));
            }
            ControlRequest::Stalled => reply.explains = self.picks_to_explain(),
            ControlRequest::FellBack => reply.explains = self.picks_to_warn(),
            ControlRequest::WhoIsLate(call) => (reply.explains, reply.cause) = self.arbitrate(call),
            ControlRequest::HandOver(ledger) => {
                self.merge(ledger);
                self.membership.lock().inherited += 1;
            }
            ControlRequest::Dismiss(cause) => self.hear_of_loss(cause, false),
            ControlRequest::Inquire | ControlRequest::Reach(_) => {}
        }
        let membership = self.membership.lock();
        let (staying, keeps) = (!self.is_leaving(), !membership.has_handed_over);
        ControlReply { ledger: membership.ledger.clone(), staying, keeps, ..reply }
    }

    /// Takes in what another rank answered.
    pub fn hear(&self, mut reply: ControlReply) {
        // One that was given up may think the same of everyone else.
        match reply.ledger.lost.remove(&reply.rank) {
            Some(cause) => self.hear_of_loss(cause, true),
            None if self.has_given_up(reply.rank) => {}
            None => self.merge(reply.ledger),
        }
    }

    pub(crate) fn merge(&self, theirs: Ledger) {
        let mut membership = self.membership.lock();
        membership.ledger.left.extend(theirs.left.range(..self.peers.size()));
        membership.ledger.warned_of_fallback |= theirs.warned_of_fallback;
        drop(membership);
        for (rank, cause) in theirs.lost {
            self.hear_of_loss(cause, theirs.ended.contains(&rank));
        }
        theirs.panics.into_iter().for_each(|panic| self.hear_of_panic(panic));
        theirs.breaks.into_iter().for_each(|news| self.break_group(news));
    }

    async fn hand_over(&self) {
        for heir in self.ring_before(self.rank()) {
            while !self.is_gone(heir) {
                let inherited = self.membership.lock().inherited;
                let request = ControlRequest::HandOver(self.membership.lock().ledger.clone());
                let Some(reply) = self.ask(heir, request).await else { break };
                // What this rank inherited in the meantime has to be handed on too.
                if reply.keeps && self.membership.lock().inherited == inherited {
                    return self.membership.lock().has_handed_over = true;
                }
                let keeps = reply.keeps;
                self.hear(reply);
                if !keeps {
                    break;
                }
            }
        }
        self.membership.lock().has_handed_over = true;
    }

    /// A rank that has not heard that it was given up would take this one's end for a death, and go on.
    async fn dismiss_the_latest(&self) {
        let Ledger { mut lost, ended, .. } = self.membership.lock().ledger.clone();
        lost.retain(|rank, _| {
            !ended.contains(rank) && self.peers.lock(*rank).connection.lingers > 0
        });
        join_all(lost.into_values().map(|cause| self.dismiss(cause))).await;
    }

    /// It is the last that `peer` hears.
    pub(super) fn say_farewell(&self, peer: usize) {
        let breaks = self.membership.lock().ledger.breaks.clone();
        let out = &mut self.peers.lock(peer).matching.out;
        // Whoever still waits on this rank should name the origin of a failure, not this rank.
        breaks.into_iter().for_each(|news| out.tell(&Control::Broken(news)));
        out.tell(&Control::Farewell);
        out.is_open = false;
    }

    pub(super) async fn leave(&self) {
        self.peers.is_leaving.store(true, SeqCst);
        self.peers.connected().into_iter().for_each(|peer| self.say_farewell(peer));
        if self.exclusion().is_none() {
            self.membership.lock().ledger.left.insert(self.rank());
        }
        // A peer closes the link once it has read the farewell, and so all that came before.
        let is_open = |peer| peer != self.rank() && self.peers.lock(peer).connection.is_open();
        let links_closed = self.until(|| (!self.peers.known().any(is_open)).then_some(()));
        let handing_over = async {
            self.warned().await;
            self.hand_over().await;
        };
        let leaving = async {
            tokio::join!(links_closed, handing_over, self.dismiss_the_latest());
            // A link that was still being made may have fallen back.
            self.warned().await;
        };
        if self.within_peer_timeout(leaving).await.is_none() {
            for who in self.peers.connected().into_iter().map(|peer| self.roster().describe(peer)) {
                log!(
                    WARN,
                    "{who} did not confirm this rank's last messages within the peer timeout"
                );
            }
        }
    }

    /// Waits until all that was sent has reached its destination, or that has gone or timed out.
    pub(super) async fn deliver(&self) {
        let mut syncs: Vec<_> = self
            .peers
            .connected()
            .into_iter()
            .chain([self.rank()])
            .map(|peer| (peer, self.peers.lock(peer).sync()))
            .collect();
        let confirmed = self.wait(|attempt| {
            while syncs
                .pop_if(|&mut (peer, number)| self.peers.lock(peer).is_synced(number, attempt))
                .is_some()
            {}
            if syncs.is_empty() { Step::Done(()) } else { Step::Blocked }
        });
        self.within_peer_timeout(confirmed).await;
        self.warned().await;
    }

    /// Lets the started sends end before the process does, unless none ends for a peer timeout.
    pub(super) async fn finish_deliveries(&self) {
        let (mut deliveries, mut has_stopped) = (self.deliveries.subscribe(), false);
        while *deliveries.borrow_and_update() > 0 {
            // Two ranks that exit must not each wait for the other to receive.
            if !mem::replace(&mut has_stopped, true) {
                self.all_communicators().iter().for_each(|it| it.stop_receiving());
            }
            if self.within_peer_timeout(deliveries.changed()).await.is_none() {
                return log!(WARN, "rank {} exits with a started send unfinished", self.rank());
            }
        }
    }

    async fn warned(&self) {
        self.until(|| (!self.membership.lock().is_warning).then_some(())).await;
    }

    /// Waits for delivery after a group was closed, from any executor.
    pub(crate) async fn closed(self: &Arc<Self>) {
        if self.has_groups() {
            let engine = self.clone();
            if self.runtime.spawn(async move { engine.deliver().await }).await.is_ok() {
                return;
            }
        }
        // Nothing is ever sent here: this ends when the sender is dropped.
        let _ = self.running.clone().changed().await;
    }

    /// Whether this rank or `peer` is done with the job, so that the caller is there for the next.
    pub(crate) async fn is_moving_on(&self, peer: usize) -> bool {
        if !self.has_groups() {
            return true;
        }
        if peer == self.rank() || peer >= self.peers.size() {
            return false;
        }
        self.is_gone(peer) || !self.is_staying(peer).await
    }

    /// Waits until this rank has left the job, if it begins to within `patience`. Returns whether it has.
    pub async fn has_left_within(self: &Arc<Self>, patience: Duration) -> bool {
        let engine = self.clone();
        let closing = async move {
            clock::timeout(patience, engine.until(|| (!engine.has_groups()).then_some(())))
                .await
                .is_ok()
        };
        let is_leaving = self.runtime.spawn(closing).await.unwrap_or(true);
        if is_leaving {
            self.closed().await;
        }
        is_leaving
    }
}
