//! Making a link on first use. When both ends dial at once, the lower rank picks the connection.

use std::{mem, sync::Arc, time::Duration};

use rankwire_base::error::{Cause, ErrorKind};
use rankwire_transport_api::link::Link;
use tokio::time::{self, Instant};

use super::{
    Engine,
    network::{ControlReply, ControlRequest, DialError},
};
use crate::{
    peer::connection::{Connection, Renewal, Status},
    protocol::{Control, ledger::Ledger},
    resumable::Resumable,
    route::Choice,
    verified::Verified,
};

const SILENT: &str = "it fell silent while connecting. It may be stopped, or its host down";
const RETRY_AFTER: Duration = Duration::from_millis(5);

/// The right to make the one link to a peer. Dropping it unused lets another connection try.
pub struct Claim<'a> {
    engine: &'a Engine,
    peer: usize,
    /// `None` if it is for a new connection under a link that is up.
    was_dialing: Option<bool>,
}

impl Engine {
    /// Reserves the pair for one connection, unless another has it or this rank is leaving.
    pub fn claim(&self, peer: usize) -> Option<Claim<'_>> {
        let Connection { status, renewal, .. } = &mut self.peers.lock(peer).connection;
        if let Some(renewal) = renewal.as_mut().filter(|it| !it.is_claimed && it.is_due()) {
            renewal.is_claimed = true;
            return Some(Claim { engine: self, peer, was_dialing: None });
        }
        let was_dialing = match status {
            _ if self.is_leaving() => return None,
            Status::Idle => false,
            Status::Dialing => true,
            _ => return None,
        };
        *status = Status::Claimed;
        Some(Claim { engine: self, peer, was_dialing: Some(was_dialing) })
    }

    /// Puts a negotiated link to use.
    pub fn install(&self, claim: Claim<'_>, link: Box<dyn Link>, choice: Choice) {
        let (peer, is_renewal) = (claim.peer, claim.was_dialing.is_none());
        mem::forget(claim);
        let rails = link.rails();
        let mut link = if self.roster().verify { Box::new(Verified::new(link)) } else { link };
        if is_renewal {
            return self.renew(peer, link, (choice, rails));
        }
        let mut renewal = None;
        if choice.is_resumable {
            let (resumable, handle) =
                Resumable::new(link, peer, self.peers.size(), self.peers.chores.clone());
            link = Box::new(resumable);
            renewal =
                Some(Box::new(Renewal { handle, most_rails: rails.len(), ..Renewal::default() }));
        }
        let mut membership = self.membership.lock();
        let mut locked = self.peers.lock(peer);
        if locked.connection.gone().is_some() {
            return;
        }
        self.note_choice(&mut membership, peer, &choice);
        // It may have been cut off from those who would have told it.
        let Ledger { lost, ended, panics, .. } = &membership.ledger;
        let losses = lost.iter().map(|(rank, cause)| Control::Lost {
            cause: cause.clone(),
            has_ended: ended.contains(rank),
        });
        // Ahead of what has waited for the link, since a vote may rest on it.
        let waiting = mem::take(&mut locked.matching.out.frames);
        losses
            .chain(panics.iter().cloned().map(Control::Panic))
            .for_each(|news| locked.matching.out.tell(&news));
        locked.matching.out.frames.extend(waiting);
        drop(membership);
        locked.connection.renewal = renewal;
        locked.install(link, (choice, rails));
        drop(locked);
        if self.is_leaving() {
            self.say_farewell(peer);
        }
        self.changed.notify_waiters();
    }

    pub(super) async fn dial(self: Arc<Self>, peer: usize) {
        // The last try's failure, and when the peer was there to answer it.
        let mut trouble = (None, SILENT.to_owned());
        let limit = self.peer_timeout + self.peer_timeout / 8;
        let dialing = self.keep_dialing(peer, &mut trouble);
        if self.within(limit, Some(peer), dialing).await.is_ok() {
            return;
        }
        let (kind, reason) = match trouble {
            (Some(at), ref reason) if at.elapsed() < self.peer_timeout / 2 => {
                (ErrorKind::Transport, &**reason)
            }
            (Some(_), _) => (ErrorKind::PeerLost, SILENT),
            (None, ref reason) => (ErrorKind::PeerLost, &**reason),
        };
        self.membership.lock().beats_after_silence = 2 * self.beats.timeout;
        // Only this rank gives it up, since a firewall between the two looks the same.
        self.fail_pair(peer, kind, reason);
    }

    async fn keep_dialing(&self, peer: usize, trouble: &mut (Option<Instant>, String)) {
        loop {
            let is_claimed = match self.peers.lock(peer).connection.status {
                Status::Up | Status::Gone(_) => return,
                _ if self.is_leaving() => return,
                ref status => matches!(status, Status::Claimed),
            };
            if !is_claimed {
                if self.has_left(peer) {
                    return self.on_left(peer);
                }
                let begun = Instant::now();
                match self.network().dial(self, peer).await {
                    Ok(()) => return,
                    Err(DialError::Absent) => self.inquire(peer).await,
                    Err(DialError::Interrupted(reason))
                        if begun.elapsed() < self.peer_timeout / 2 =>
                    {
                        *trouble = (Some(Instant::now()), reason)
                    }
                    Err(DialError::Interrupted(_)) => {}
                    // The network may be down for a while.
                    Err(DialError::Silent(tried)) => {
                        *trouble = (None, tried);
                        time::sleep(self.beats.length).await;
                    }
                    Err(DialError::Failed(reason)) => return self.give_up_on(peer, &reason),
                }
            }
            time::sleep(RETRY_AFTER).await;
        }
    }

    /// Why this rank makes no link with `peer`, unless it is only making another just now.
    pub fn refusal(&self, peer: usize) -> Option<ControlReply> {
        let cause = self.peers.gone(peer).filter(|cause| cause.kind != ErrorKind::Closed);
        let is_refused = cause.is_some()
            || self.is_leaving() && self.transport_to(peer).is_none()
            || self.is_gone(peer);
        is_refused.then(|| ControlReply { cause, ..self.answer(ControlRequest::Inquire) })
    }

    /// Takes in the [refusal](Self::refusal) of another rank.
    pub fn hear_refusal(&self, mut reply: ControlReply) {
        let (peer, cause) = (reply.rank, reply.cause.take());
        self.hear(reply);
        match cause {
            _ if self.is_gone(peer) => {}
            Some(cause) if cause.origin == Some(peer) => {
                self.on_ended(peer, "it has given all its links up")
            }
            Some(cause) => self.on_gone(peer, Cause { origin: Some(peer), ..cause }),
            None => {}
        }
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
    async fn inquire(&self, peer: usize) {
        for other in self.ring_before(peer).take_while(|&rank| rank != self.rank()) {
            if self.is_gone(peer) {
                break;
            }
            if !self.has_given_up(other)
                && let Some(reply) = self.ask(other, ControlRequest::Inquire).await
            {
                let is_staying = reply.staying;
                self.hear(reply);
                if is_staying {
                    break;
                }
            }
        }
        if self.is_walled_off(peer).await {
            let trouble = "calls between the two are refused, though other ranks reach it. \
            If a firewall is in the way, open a range of ports and name it in RANKWIRE_PORTS";
            return self.give_up_on(peer, trouble);
        }
        // A connection that it made before it went may still hold its last messages.
        if !matches!(self.peers.lock(peer).connection.status, Status::Dialing) {
            return;
        }
        if self.has_left(peer) {
            self.on_left(peer)
        } else {
            self.on_ended(peer, "nothing listens at its address any more")
        }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut locked = self.engine.peers.lock(self.peer);
        if self.was_dialing.is_none() {
            locked.connection.renewal.iter_mut().for_each(|it| it.is_claimed = false);
        } else if matches!(locked.connection.status, Status::Claimed) {
            locked.connection.status =
                if self.was_dialing == Some(true) { Status::Dialing } else { Status::Idle };
            // A task may have begun to wait on the claim, so somebody has to see this through.
            locked.connect();
            drop(locked);
            self.engine.changed.notify_waiters();
            // A receive from any rank may have waited to see whether a link comes about.
            self.engine.all_communicators().iter().for_each(|it| it.on_news());
        }
    }
}
