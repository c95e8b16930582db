//! Dials and control requests, turn for turn as `core/src/bootstrap/sockets` makes them.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use rankwire_base::clock::timeout;
use rankwire_core::{
    engine::{ControlReply, ControlRequest, DialError, Engine, Network},
    route::Choice,
};
use rankwire_transport_api::BoxFuture;
use tokio::{
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    time,
};

use crate::{cluster::Cluster, link::SimulatedLink, scenario::PEER_TIMEOUT};

const TRANSPORT: &str = "simulated";

enum Word {
    Greeting,
    Link {
        is_renewal: bool,
    },
    ControlRequest(ControlRequest),
    Proceed(SimulatedLink),
    /// The dialer has claimed the pair too.
    Claimed,
    Crossed,
    ControlReply(ControlReply),
}

/// One end of a connection that is no link yet.
pub struct Conversation {
    cluster: Arc<Cluster>,
    rank: usize,
    peer: usize,
    said: UnboundedSender<Word>,
    heard: UnboundedReceiver<Word>,
}

impl Conversation {
    fn pair(cluster: &Arc<Cluster>, rank: usize, peer: usize) -> (Self, Self) {
        let (there, back) = (unbounded_channel(), unbounded_channel());
        (
            Self { cluster: cluster.clone(), rank, peer, said: there.0, heard: back.1 },
            Self { cluster: cluster.clone(), rank: peer, peer: rank, said: back.0, heard: there.1 },
        )
    }

    fn say(&self, word: Word) {
        if !self.cluster.has_crashed(self.rank) {
            // As on a socket, it is the next read that finds the other end gone.
            let _ = self.said.send(word);
        }
    }

    async fn hear(&mut self) -> Option<Word> {
        let word = self.heard.recv().await;
        self.cluster.travel(self.peer, self.rank, self.cluster.arrival_time()).await;
        word
    }
}

fn interrupted(reason: &str) -> DialError {
    DialError::Interrupted(reason.into())
}

pub struct SimulatedNetwork {
    cluster: Arc<Cluster>,
    rank: usize,
    callers: Mutex<Option<UnboundedReceiver<Conversation>>>,
}

impl SimulatedNetwork {
    pub fn new(cluster: &Arc<Cluster>, rank: usize) -> Arc<Self> {
        let (listener, callers) = unbounded_channel();
        cluster.listen(rank, listener);
        Arc::new(Self { cluster: cluster.clone(), rank, callers: Mutex::new(Some(callers)) })
    }

    fn choice(&self) -> Choice {
        Choice { is_resumable: self.cluster.scenario.is_resumable, ..Choice::of(TRANSPORT) }
    }

    async fn reach(&self, engine: &Engine, peer: usize) -> Result<Conversation, DialError> {
        let cluster = &self.cluster;
        let calling = async {
            cluster.travel(self.rank, peer, cluster.arrival_time()).await;
            while cluster.is_applicant(engine.roster().members[peer].listener.port()) {
                time::sleep(Duration::from_millis(1)).await;
            }
            let (mut ours, theirs) = Conversation::pair(cluster, self.rank, peer);
            let listens = cluster.listener(peer).is_some_and(|door| door.send(theirs).is_ok());
            match ours.hear().await {
                Some(_) => Ok(ours),
                None if listens => Err(interrupted("the connection was reset")),
                None => Err(DialError::Absent),
            }
        };
        let silent = |_| Err(DialError::Silent("it timed out".into()));
        timeout(PEER_TIMEOUT, calling).await.unwrap_or_else(silent)
    }

    async fn attend(&self, engine: &Engine, mut caller: Conversation) {
        let peer = caller.peer;
        let inquired = || Word::ControlReply(engine.answer(ControlRequest::Inquire));
        caller.say(Word::Greeting);
        let word = caller.hear().await;
        if let Some(Word::Link { is_renewal: true }) = word {
            engine.expect_renewal(peer);
        }
        let reply = match word {
            Some(_) if engine.has_given_up(peer) => inquired(),
            Some(Word::ControlRequest(question)) => Word::ControlReply(engine.answer(question)),
            Some(Word::Link { .. }) => match engine.claim(peer) {
                Some(claim) => {
                    let [ours, theirs] = SimulatedLink::pair(&self.cluster, [self.rank, peer]);
                    caller.say(Word::Proceed(theirs));
                    if let Some(Word::Claimed) = caller.hear().await {
                        engine.install(claim, Box::new(ours), self.choice());
                    }
                    return;
                }
                None => engine.refusal(peer).map_or(Word::Crossed, Word::ControlReply),
            },
            _ => return,
        };
        caller.say(reply);
    }
}

impl Network for SimulatedNetwork {
    fn serve(self: Arc<Self>, engine: Arc<Engine>) -> BoxFuture<'static, ()> {
        let mut callers = self.callers.lock().take().expect("an engine serves once");
        Box::pin(async move {
            let mut attended = FuturesUnordered::new();
            loop {
                tokio::select! {
                    biased;
                    Some(_) = attended.next() => {}
                    Some(caller) = callers.recv() => {
                        attended.push(timeout(PEER_TIMEOUT, self.attend(&engine, caller)));
                    }
                    else => return,
                }
            }
        })
    }

    fn supervise(&self, task: BoxFuture<'static, ()>) -> BoxFuture<'static, ()> {
        Box::pin(self.cluster.clone().unless_stopped(self.rank, task))
    }

    fn dial<'a>(&'a self, engine: &'a Engine, peer: usize) -> BoxFuture<'a, Result<(), DialError>> {
        Box::pin(async move {
            let crossed = || interrupted("its own call to this rank never finished");
            let is_renewal = engine.transport_to(peer).is_some();
            let mut callee = self.reach(engine, peer).await?;
            let linking = async {
                let picks = self.rank < peer;
                let early_claim =
                    picks.then(|| engine.claim(peer).ok_or_else(crossed)).transpose()?;
                callee.say(Word::Link { is_renewal });
                match callee.hear().await {
                    Some(Word::Proceed(link)) => {
                        let claim =
                            early_claim.or_else(|| engine.claim(peer)).ok_or_else(crossed)?;
                        callee.say(Word::Claimed);
                        engine.install(claim, Box::new(link), self.choice());
                        Ok(())
                    }
                    Some(Word::ControlReply(reply)) => {
                        engine.hear_refusal(reply);
                        Err(DialError::Absent)
                    }
                    Some(_) => Err(crossed()),
                    None => Err(interrupted("the connection was reset")),
                }
            };
            timeout(PEER_TIMEOUT, linking).await.map_err(|_| interrupted("it timed out"))?
        })
    }

    fn ask<'a>(
        &'a self,
        engine: &'a Engine,
        peer: usize,
        question: ControlRequest,
    ) -> BoxFuture<'a, Result<ControlReply, DialError>> {
        Box::pin(async move {
            let mut other = self.reach(engine, peer).await?;
            other.say(Word::ControlRequest(question));
            match other.hear().await {
                Some(Word::ControlReply(reply)) => Ok(reply),
                _ => Err(interrupted("the connection was reset")),
            }
        })
    }
}
