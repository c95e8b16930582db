//! Making a link on first use. When both ends dial at once, the lower rank picks the connection.

use std::{mem, sync::Arc, time::Duration};

use rankwire_base::error::{Cause, ErrorKind};
use rankwire_transport_api::link::Link;
use tokio::time::{self, Instant};

use super::{
    Engine,
    network::{ControlRequest, DialError, Network},
};
use crate::{
    peer::connection::Status,
    protocol::{Control, ledger::Ledger},
    route::Choice,
    verified::Verified,
};

const RETRY_AFTER: Duration = Duration::from_millis(5);

/// The right to make the one link to a peer. Dropping it unused lets another connection try.
pub struct Claim<'a> {
    engine: &'a Engine,
    peer: usize,
    was_dialing: bool,
}

impl Engine {
    /// Reserves the pair for one connection, unless another has it or this rank is leaving.
    pub fn claim(&self, peer: usize) -> Option<Claim<'_>> {
        let status = &mut self.peers.lock(peer).connection.status;
        let was_dialing = match status {
            _ if self.is_leaving() => return None,
            Status::Idle => false,
            Status::Dialing => true,
            _ => return None,
        };
        *status = Status::Claimed;
        Some(Claim { engine: self, peer, was_dialing })
    }

    /// Puts a negotiated link to use.
    pub fn install(&self, claim: Claim<'_>, link: Box<dyn Link>, choice: Choice) {
        let peer = claim.peer;
        mem::forget(claim);
        let rails = link.rails();
        let link = if self.roster().verify { Box::new(Verified::new(link)) } else { link };
        let mut membership = self.membership.lock();
        let mut locked = self.peers.lock(peer);
        if locked.connection.gone().is_some() {
            return;
        }
        self.note_choice(&mut membership, peer, &choice);
        // It may have been cut off from those who would have told it.
        let Ledger { lost, panics, .. } = &membership.ledger;
        let news = lost
            .values()
            .cloned()
            .map(|cause| Control::Lost { cause })
            .chain(panics.iter().cloned().map(Control::Panic));
        news.for_each(|control| locked.matching.out.tell(&control));
        drop(membership);
        locked.install(link, (choice, rails));
        drop(locked);
        if self.is_leaving() {
            self.say_farewell(peer);
        }
        self.changed.notify_waiters();
    }

    pub(super) async fn dial(self: Arc<Self>, network: Arc<dyn Network>, peer: usize) {
        let mut deadline = Instant::now() + self.peer_timeout;
        let mut trouble = "it never finished connecting".to_owned();
        let (mut answered, long) = (Instant::now(), self.peer_timeout / 2);
        while Instant::now() < deadline {
            let is_claimed = match self.peers.lock(peer).connection.status {
                Status::Up | Status::Gone(_) => return,
                _ if self.is_leaving() => return,
                ref status => matches!(status, Status::Claimed),
            };
            if !is_claimed && self.membership.lock().ledger.left.contains(&peer) {
                return self.on_left(peer);
            }
            if !is_claimed {
                let begun = Instant::now();
                match network.dial(&self, peer).await {
                    Ok(()) => return,
                    Err(DialError::Absent) => self.inquire(&*network, peer).await,
                    Err(DialError::Interrupted(reason)) => trouble = reason,
                    Err(DialError::Silent(_)) if self.is_debugging(Some(peer)) => {}
                    // Only this rank gives it up, since a firewall between the two looks the same.
                    Err(DialError::Silent(tried)) => {
                        return self.fail_pair(peer, ErrorKind::PeerLost, &tried);
                    }
                    Err(DialError::Failed(reason)) => return self.give_up_on(peer, &reason),
                }
                if begun.elapsed() < long {
                    answered = Instant::now();
                }
            }
            time::sleep(RETRY_AFTER).await;
            if self.is_debugging(Some(peer)) {
                deadline = Instant::now() + self.peer_timeout;
            }
        }
        if answered.elapsed() < long {
            return self.give_up_on(peer, &trouble);
        }
        let silence = "it fell silent while connecting. It may be stopped, or its host down";
        self.fail_pair(peer, ErrorKind::PeerLost, silence);
    }

    /// Fails the waits on a peer that cannot be linked, unless a link came about after all.
    pub fn give_up_on(&self, peer: usize, trouble: &str) {
        self.fail_pair(peer, ErrorKind::Transport, trouble);
    }

    fn fail_pair(&self, peer: usize, kind: ErrorKind, trouble: &str) {
        let (here, there) = (self.roster().describe(self.rank()), self.roster().describe(peer));
        let message = format!("{here} cannot connect to {there}: {trouble}");
        self.end_pair(peer, Cause::new(kind, peer, message), |status| {
            !matches!(status, Status::Up)
        });
    }

    /// Finds out whether an absent peer left or died.
    async fn inquire(&self, network: &dyn Network, peer: usize) {
        for other in self.ring_before(peer).take_while(|&rank| rank != self.rank()) {
            if self.is_gone(peer) {
                break;
            }
            if !self.has_given_up(other)
                && let Some(reply) = self.ask(network, other, || ControlRequest::Inquire).await
            {
                let is_staying = reply.staying;
                self.hear(reply);
                if is_staying {
                    break;
                }
            }
        }
        if self.is_walled_off(network, peer).await {
            let trouble = "calls between the two are refused, though other ranks reach it. \
            If a firewall is in the way, open a range of ports and name it in RANKWIRE_PORTS";
            return self.give_up_on(peer, trouble);
        }
        // A connection that it made before it went may still hold its last messages.
        if !matches!(self.peers.lock(peer).connection.status, Status::Dialing) {
            return;
        }
        let has_left = self.membership.lock().ledger.left.contains(&peer);
        if has_left {
            self.on_left(peer)
        } else {
            self.on_ended(peer, "nothing listens at its address any more")
        }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut locked = self.engine.peers.lock(self.peer);
        if matches!(locked.connection.status, Status::Claimed) {
            locked.connection.status =
                if self.was_dialing { Status::Dialing } else { Status::Idle };
            // A task may have begun to wait on the claim, so somebody has to see this through.
            locked.connect();
            drop(locked);
            self.engine.changed.notify_waiters();
            // A receive from any rank may have waited to see whether a link comes about.
            self.engine.all_communicators().iter().for_each(|it| it.on_news());
        }
    }
}
