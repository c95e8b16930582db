//! Connecting a pair the other way round, when the callee's host drops inbound traffic.
//!
//! In a job on several hosts, each rank keeps one connection open, its relay [connection], to the nearest rank
//! before it round the ring that is still there. So the nearest such rank on another host than the
//! callee's has a way into that host. A caller that gets no answer sends its [request](reverse_connect) along there,
//! and the callee calls back. From then on the connection serves as if the caller had made it.
//!
//! Ledgers are handed on in the same direction, so that rank also knows if the callee has left.

mod connection;
mod reverse_connect;

use std::{io, sync::atomic::AtomicU64};

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::{mpsc, oneshot};

use super::{Sockets, interrupted};
use crate::{
    bootstrap::{
        conversation::{Conversation, Line},
        request::{Errand, Request, ReverseConnect},
    },
    engine::{ControlRequest, DialError, Engine},
};

pub(super) use self::reverse_connect::Urgency;
/// The conversation with a callee, or nothing if it is absent.
type Outcome = oneshot::Sender<Option<Conversation>>;

#[derive(Default)]
pub(in crate::bootstrap) struct Relay {
    /// The ranks that are connected to this one.
    relayed: Mutex<Vec<(usize, mpsc::UnboundedSender<ReverseConnect>)>>,
    /// This rank's own reverse connects, by token, each with its callee.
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
            Errand::RelayConnection => self.serve_relay_connection(conversation, peer).await?,
            Errand::PassOn(request) => {
                let passed = self.pass_on(request);
                conversation.say(&(passed, engine.answer(ControlRequest::Inquire))).await?;
            }
            Errand::CallBack(request) => {
                drop(conversation);
                self.call_back(engine, request.caller, request.token).await?;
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

    /// Returns whether a rank on the callee's host is connected to a relay here.
    fn pass_on(&self, request: ReverseConnect) -> bool {
        let relayed = self.relay.relayed.lock();
        let mut ways = relayed.iter().filter(|(rank, _)| self.share_a_host(*rank, request.callee));
        ways.any(|(_, connection)| connection.send(request).is_ok())
    }

    /// Acts on a reverse connect that came down this rank's relay connection.
    async fn deliver(&self, engine: &Engine, request: ReverseConnect) -> io::Result<()> {
        let ReverseConnect { caller, callee, token } = request;
        if callee == engine.rank() {
            return self.call_back(engine, caller, token).await;
        }
        // Other failures need no word, since the caller repeats a reverse connect that brings nothing.
        if let Err(DialError::Absent) = self.send_on(callee, Errand::CallBack(request)).await {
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
        conversation.say(&request).await.map_err(interrupted)?;
        Ok(conversation)
    }
}
