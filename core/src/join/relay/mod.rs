//! Connecting a pair the other way round, when the callee's host drops inbound traffic.
//!
//! In a job on several hosts, each rank keeps one connection open, its [tether], to the nearest rank
//! before it round the ring that is still there. So the nearest such rank on another host than the
//! callee's has a way into that host. A caller that gets no answer sends its [summons] along there,
//! and the callee calls back. From then on the connection serves as if the caller had made it.
//!
//! Ledgers are handed on in the same direction, so that rank also knows if the callee has left.

mod summons;
mod tether;

use std::{io, sync::atomic::AtomicU64};

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

pub(super) use self::summons::Urgency;
use super::{conversation::Conversation, request::Request, sockets::Sockets};
use crate::engine::{Consultation, DialError, Engine};

/// Asks `callee` to call `caller`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Summons {
    caller: usize,
    callee: usize,
    token: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Errand {
    /// The caller stays on the line, for summonses to its host.
    Tether,
    /// Send this down a tether, and say whether there was one.
    PassOn(Summons),
    /// From a rank on the callee's own host.
    CallBack(Summons),
    /// The callee, calling back.
    Answer { token: u64 },
    /// A rank on the callee's host found it gone.
    Absent { token: u64 },
}

/// The conversation with a callee, or nothing if it is absent.
type Outcome = oneshot::Sender<Option<Conversation>>;

#[derive(Default)]
pub(super) struct Relay {
    /// The ranks that are tethered to this one.
    tethered: Mutex<Vec<(usize, mpsc::UnboundedSender<Summons>)>>,
    /// This rank's own summonses, by token, each with its callee.
    awaited: Mutex<FxHashMap<u64, (usize, Outcome)>>,
    last_token: AtomicU64,
    /// The hosts that have had to call back before.
    hidden: Mutex<FxHashSet<u32>>,
}

impl Sockets {
    pub(super) async fn run_errand(
        &self,
        engine: &Engine,
        errand: Errand,
        mut conversation: Conversation,
        peer: usize,
    ) -> io::Result<()> {
        match errand {
            Errand::Tether => self.hold_tether(conversation, peer).await?,
            Errand::PassOn(summons) => {
                let passed = self.pass_on(summons);
                conversation.say(&(passed, engine.answer(Consultation::Inquire))).await?;
            }
            Errand::CallBack(summons) => {
                drop(conversation);
                self.call_back(engine, summons.caller, summons.token).await?;
            }
            Errand::Answer { token } => self.settle(token, peer, Some(conversation)),
            Errand::Absent { token } => self.settle(token, peer, None),
        }
        Ok(())
    }

    fn settle(&self, token: u64, from: usize, conversation: Option<Conversation>) {
        let mut awaited = self.relay.awaited.lock();
        let is_credible = |&(callee, _): &(usize, _)| match conversation {
            Some(_) => callee == from,
            None => self.share_a_host(callee, from),
        };
        if awaited.get(&token).is_some_and(is_credible)
            && let Some((_, outcome)) = awaited.remove(&token)
        {
            let _ = outcome.send(conversation);
        }
    }

    /// Returns whether a rank on the callee's host is tethered here.
    fn pass_on(&self, summons: Summons) -> bool {
        let tethered = self.relay.tethered.lock();
        let mut ways = tethered.iter().filter(|(rank, _)| self.share_a_host(*rank, summons.callee));
        ways.any(|(_, tether)| tether.send(summons).is_ok())
    }

    /// Acts on a summons that came down this rank's tether.
    async fn deliver(&self, engine: &Engine, summons: Summons) -> io::Result<()> {
        let Summons { caller, callee, token } = summons;
        if callee == engine.rank() {
            return self.call_back(engine, caller, token).await;
        }
        // Other failures need no word, since the caller repeats a summons that brings nothing.
        if let Err(DialError::Absent) = self.send_on(callee, Errand::CallBack(summons)).await {
            let _ = self.send_on(caller, Errand::Absent { token }).await;
        }
        Ok(())
    }

    async fn call_back(&self, engine: &Engine, caller: usize, token: u64) -> io::Result<()> {
        match self.send_on(caller, Errand::Answer { token }).await {
            Ok(conversation) => self.attend_after_calling_back(engine, conversation, caller).await,
            Err(_) => Ok(()),
        }
    }

    /// Calls `rank` itself, and never the other way round.
    async fn send_on(&self, rank: usize, errand: Errand) -> Result<Conversation, DialError> {
        if rank >= self.roster.members.len() {
            return Err(DialError::Failed(format!("the job has no rank {rank}")));
        }
        let mut conversation = self.call(rank, &self.race()).await?;
        let request = Request::Relay { instance: self.roster.instance, errand };
        let said = conversation.say(&request).await;
        said.map(|()| conversation).map_err(|error| DialError::Interrupted(error.to_string()))
    }
}
