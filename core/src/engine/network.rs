//! What an engine needs of the world beyond its links. The simulator stands in for it.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use rankwire_base::{clock, error::Cause};
use rankwire_transport_api::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::time;

use super::Engine;
use crate::{
    protocol::{CallId, ledger::Ledger},
    survey::RankReport,
};

/// A host that has vanished must not hold a walk round the ring up for long.
pub(super) const CONTROL_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) const ASKED_AT_ONCE: usize = 64;

/// How an engine reaches the other ranks.
pub trait Network: Send + Sync {
    /// Answers the other ranks' dials and control requests, until it is dropped.
    fn serve(self: Arc<Self>, engine: Arc<Engine>) -> BoxFuture<'static, ()>;

    /// Tries once to [`claim`](Engine::claim) the pair and [`install`](Engine::install) a link.
    fn dial<'a>(&'a self, engine: &'a Engine, peer: usize) -> BoxFuture<'a, Result<(), DialError>>;

    /// Sees each task of the progress thread, so that a simulator can stop it with its process.
    fn supervise(&self, task: BoxFuture<'static, ()>) -> BoxFuture<'static, ()> {
        task
    }

    /// Has `peer` [`answer`](Engine::answer) a question, without making a link.
    fn ask<'a>(
        &'a self,
        engine: &'a Engine,
        peer: usize,
        question: ControlRequest,
    ) -> BoxFuture<'a, Result<ControlReply, DialError>>;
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

/// A question that needs no link.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ControlRequest {
    /// The asker is leaving: keep this.
    HandOver(Ledger),
    /// Who has gone?
    Inquire,
    /// What are you doing?
    Report,
    /// The asker has waited too long: should it be the one to explain that?
    Stalled,
    /// A pair of the asker's has fallen back: should it be the one to say so?
    FellBack,
    /// This rank refuses the asker's calls: does it take yours?
    Reach(usize),
    /// This call has passed its deadline: will you find out who is late for it?
    WhoIsLate(CallId),
    /// Have you made it, and what are you doing?
    HasMade(CallId),
    /// The asker has given you up, for this reason.
    Dismiss(Cause),
}

/// The answer to a [`ControlRequest`].
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ControlReply {
    pub(super) rank: usize,
    pub(super) ledger: Ledger,
    /// Whether the rank has yet to begin leaving.
    pub(super) staying: bool,
    /// Whether it will keep, or hand on, what it was given.
    pub(super) keeps: bool,
    pub(super) report: Option<RankReport>,
    pub(super) explains: bool,
    /// The answer to a question of yes or no.
    pub(super) is_so: bool,
    /// Who is late, or why the rank will not link with the asker.
    pub(super) cause: Option<Cause>,
}

impl Engine {
    pub(super) fn network(&self) -> Arc<dyn Network> {
        self.network.get().and_then(Weak::upgrade).expect("the tasks end before their network does")
    }

    /// The ranks before `rank`, nearest first.
    pub(crate) fn ring_before(&self, rank: usize) -> impl Iterator<Item = usize> + use<> {
        let size = self.peers.size();
        (1..size).map(move |distance| (rank + size - distance) % size)
    }

    /// Whether `peer` answers in time, and has yet to begin leaving.
    pub(super) async fn is_staying(&self, peer: usize) -> bool {
        self.ask(peer, ControlRequest::Inquire).await.is_some_and(|it| it.staying)
    }

    /// `None` if `peer` does not answer in time.
    pub(super) async fn ask(&self, peer: usize, request: ControlRequest) -> Option<ControlReply> {
        let asking = async {
            loop {
                match self.network().ask(self, peer, request.clone()).await {
                    Err(DialError::Interrupted(_)) => time::sleep(Duration::from_millis(1)).await,
                    answer => return answer.ok(),
                }
            }
        };
        clock::timeout(CONTROL_TIMEOUT.min(self.peer_timeout), asking).await.ok()?
    }
}
