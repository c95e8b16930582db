//! Making a link on first use. When both ends dial at once, the lower rank picks the connection.

use std::{sync::Arc, time::Duration};

use tokio::time::{self, Instant};

use super::{Choice, Consultation, Engine, Testimony, links::Status, parked::Key};
use crate::{
    error::{Cause, ErrorKind},
    frame::Control,
    link::{BoxFuture, Link},
    verified::Verified,
};

const RETRY_AFTER: Duration = Duration::from_millis(5);

/// How an engine reaches the other ranks.
pub trait Network: Send + Sync {
    /// Answers the other ranks' dials and consultations, until it is dropped.
    fn serve(self: Arc<Self>, engine: Arc<Engine>) -> BoxFuture<'static, ()>;

    /// Tries once to [`claim`](Engine::claim) the pair and [`install`](Engine::install) a link.
    fn dial<'a>(&'a self, engine: &'a Engine, peer: usize) -> BoxFuture<'a, Result<(), DialError>>;

    /// Has `peer` [`answer`](Engine::answer) a question, without making a link.
    fn consult<'a>(
        &'a self,
        engine: &'a Engine,
        peer: usize,
        question: Consultation,
    ) -> BoxFuture<'a, Result<Testimony, DialError>>;
}

/// Why a peer was not reached.
#[derive(Debug)]
pub enum DialError {
    /// Its host answered, and the rank is not there any more.
    Absent,
    /// Another try may work. The text says what went wrong.
    Interrupted(String),
    /// Nothing answered within the peer timeout. The text says what was tried.
    Silent(String),
    /// The pair cannot be linked. The text says what was tried, and what to do.
    Failed(String),
}

/// The right to make the one link to a peer. Dropping it unused lets another connection try.
pub struct Claim<'a> {
    engine: &'a Engine,
    peer: usize,
    was_dialing: bool,
}

impl Engine {
    /// Reserves the pair for one connection, unless another has it or this rank is leaving.
    pub fn claim(&self, peer: usize) -> Option<Claim<'_>> {
        let links = &mut self.lock().links;
        let was_dialing = match links.status(peer) {
            _ if links.leaving => return None,
            Status::Idle => false,
            Status::Dialing => true,
            _ => return None,
        };
        links.set_status(peer, Status::Claimed);
        Some(Claim { engine: self, peer, was_dialing })
    }

    /// Whether the job has given `peer` up. It may hear of that, and nothing that it says counts.
    pub fn has_given_up(&self, peer: usize) -> bool {
        self.lock().ledger.lost.contains_key(&peer)
    }

    /// Whether `peer` is known to have left the job, or to be lost.
    pub(crate) fn is_gone(&self, peer: usize) -> bool {
        self.lock().ledger.is_gone(peer)
    }

    /// Whether this rank has said its farewell.
    pub fn is_leaving(&self) -> bool {
        self.lock().links.leaving
    }

    /// Puts a negotiated link to use.
    pub fn install(&self, claim: Claim<'_>, link: Box<dyn Link>, choice: Choice) {
        let (state, peer) = (&mut *self.lock(), claim.peer);
        std::mem::forget(claim);
        if state.links.gone(peer).is_some() {
            return;
        }
        let link = if self.roster.verify { Box::new(Verified::new(link)) } else { link };
        self.note_choice(state, peer, &choice);
        state.links.install(peer, link, choice);
        // It may have been cut off from those who would have told it.
        for cause in state.ledger.lost.values().cloned() {
            state.links.tell(peer, &Control::Lost { cause });
        }
        for panic in state.ledger.panics.iter().filter(|it| it.cause.origin == Some(self.rank)) {
            state.links.tell(peer, &Control::Panic(panic.clone()));
        }
        state.channels.on_connected(&mut state.links, peer);
        if std::mem::take(&mut state.links.leaving) {
            state.say_farewell(peer);
            state.links.leaving = true;
        }
        state.parked.wake(Key::Room { peer });
    }

    pub(super) async fn dial(self: Arc<Self>, network: Arc<dyn Network>, peer: usize) {
        let mut deadline = Instant::now() + self.peer_timeout;
        let mut trouble = "it never finished connecting".to_owned();
        let (mut answered, long) = (Instant::now(), self.peer_timeout / 2);
        while Instant::now() < deadline {
            let attempt = {
                let mut state = self.lock();
                match state.links.status(peer) {
                    Status::Up(_) | Status::Gone(_) => return,
                    _ if state.links.leaving => return,
                    Status::Claimed => false,
                    _ if state.ledger.left.contains(&peer) => return state.on_left(peer),
                    _ => true,
                }
            };
            if attempt {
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
        let mut state = self.lock();
        if !matches!(state.links.status(peer), Status::Up(_)) {
            let (here, there) = (self.roster.describe(self.rank), self.roster.describe(peer));
            let message = format!("{here} cannot connect to {there}: {trouble}");
            state.on_gone(peer, Cause::new(kind, peer, message));
        }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut state = self.engine.lock();
        if matches!(state.links.status(self.peer), Status::Claimed) {
            let status = if self.was_dialing { Status::Dialing } else { Status::Idle };
            state.links.set_status(self.peer, status);
            // A task may have begun to wait on the claim, so somebody has to see this through.
            state.links.connect(self.peer);
            state.parked.wake(Key::Delivery);
        }
    }
}
