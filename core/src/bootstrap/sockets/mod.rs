//! Reaching the other ranks of a formed job through their listeners.

mod relay;

use std::{io, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use rankwire_base::{clock, log, settings::Settings};
use rankwire_transport_api::{
    BoxFuture,
    link::{Pair, Transport},
    roster::Roster,
};
use serde::{Deserialize, Serialize};
use tokio::{net::TcpListener, time};

use self::relay::{Relay, Urgency};
use super::{
    addresses,
    calling::{self, Race},
    conversation::{Conversation, Line},
    handshake::{Credentials, Refusal},
    lobby::{Admission, Lobby},
    negotiate::negotiate,
    newcomer,
    request::Request,
    tree::Verdict,
};
use crate::engine::{Claim, ControlReply, ControlRequest, DialError, Engine, Network};

pub(super) struct Sockets {
    pub settings: Arc<Settings>,
    pub credentials: Credentials,
    pub roster: Arc<Roster>,
    /// A job of one has none.
    pub listener: Option<TcpListener>,
    pub transports: Vec<Arc<dyn Transport>>,
    pub timeout: Duration,
    pub relay: Relay,
}

#[derive(Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "there is one at a time, on its way to the wire")]
enum Reply {
    Proceed,
    /// Another connection between the two has been chosen.
    Crossed,
    /// The answer to a control request, or to a dial once the rank is leaving.
    ControlReply(ControlReply),
    /// The port now belongs to another job.
    OtherJob,
}

/// Which end made a connection. A transport that needs more of them makes them the same way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Dialer,
    Listener,
}

fn interrupted(error: io::Error) -> DialError {
    DialError::Interrupted(error.to_string())
}

impl Network for Sockets {
    fn serve(self: Arc<Self>, engine: Arc<Engine>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            if let Some(listener) = &self.listener {
                tokio::join!(self.listen(&engine, listener), self.keep_relay_connection(&engine));
            }
        })
    }

    fn dial<'a>(&'a self, engine: &'a Engine, peer: usize) -> BoxFuture<'a, Result<(), DialError>> {
        Box::pin(async move {
            let crossed =
                || DialError::Interrupted("its own call to this rank never finished".into());
            // A rank that was linked and has died must be named without the benefit of the doubt.
            let is_renewal = engine.transport_to(peer).is_some();
            let urgency = if is_renewal { Urgency::ControlRequest } else { Urgency::Link };
            let (mut conversation, side) = self.reach(engine, peer, urgency).await?;
            let linking = async {
                let picks = engine.rank() < peer;
                let early_claim =
                    if picks { Some(engine.claim(peer).ok_or_else(crossed)?) } else { None };
                let request = Request::Link { instance: self.roster.instance, is_renewal };
                conversation.say(&request).await.map_err(interrupted)?;
                match conversation.hear().await.map_err(interrupted)? {
                    Reply::Proceed => {}
                    Reply::Crossed => return Err(crossed()),
                    Reply::OtherJob => return Err(DialError::Absent),
                    Reply::ControlReply(reply) => {
                        engine.hear_refusal(reply);
                        return Err(DialError::Absent);
                    }
                }
                let claim = early_claim.or_else(|| engine.claim(peer)).ok_or_else(crossed)?;
                self.link(engine, claim, peer, conversation, side).await.map_err(interrupted)
            };
            // A debugged peer goes on to finish its end, and would take a closed link for this rank's end.
            engine.within(self.timeout, Some(peer), linking).await.map_err(interrupted)?
        })
    }

    fn ask<'a>(
        &'a self,
        engine: &'a Engine,
        peer: usize,
        question: ControlRequest,
    ) -> BoxFuture<'a, Result<ControlReply, DialError>> {
        Box::pin(async move {
            let (mut conversation, _) = self.reach(engine, peer, Urgency::ControlRequest).await?;
            let request = Request::Control { instance: self.roster.instance, question };
            conversation.say(&request).await.map_err(interrupted)?;
            match conversation.hear().await.map_err(interrupted)? {
                Reply::ControlReply(reply) => Ok(reply),
                _ => Err(DialError::Absent),
            }
        })
    }
}

impl Sockets {
    /// False too if either is no rank of the job.
    pub(super) fn share_a_host(&self, one: usize, other: usize) -> bool {
        let host_of = |rank: usize| self.roster.members.get(rank).map(|member| member.host);
        host_of(one).is_some_and(|host| Some(host) == host_of(other))
    }

    pub(super) fn race(&self) -> Race<'_> {
        Race::new(&self.credentials, self.timeout)
    }

    /// Calls the listener of `peer`.
    pub(super) async fn call(
        &self,
        peer: usize,
        race: &Race<'_>,
    ) -> Result<Conversation, DialError> {
        let (rank, listener) = (self.settings.rank, self.roster.members[peer].listener);
        let is_near = self.share_a_host(rank, peer);
        let candidates = addresses::candidates(self.roster.host_of(peer), listener, is_near);
        let called = race.run(Some(peer), &candidates).await;
        called.map_err(|tried| calling::judge(&tried, &self.roster, rank, peer))
    }

    async fn listen(&self, engine: &Engine, listener: &TcpListener) {
        let mut lobby = Lobby::new(listener, &self.credentials);
        let mut callers = FuturesUnordered::new();
        let mut warned = false;
        loop {
            tokio::select! {
                accepted = lobby.next() => match accepted {
                    Ok(admission) => callers.push(self.attend(engine, admission)),
                    Err(error) => {
                        if !std::mem::replace(&mut warned, true) {
                            let reason = calling::explain(&error, self.roster.members.len());
                            log!(WARN, "rank {} cannot accept a connection: {reason}", engine.rank());
                        }
                        time::sleep(Duration::from_millis(10)).await;
                    }
                },
                Some(outcome) = callers.next() => if let Err(refusal) = outcome {
                    log!(DEBUG, "rank {} hung up on a caller: {refusal}", engine.rank());
                },
            }
        }
    }

    fn is_ours(&self, instance: u64, peer: usize) -> bool {
        instance == self.roster.instance && peer < self.roster.members.len()
    }

    async fn attend(&self, engine: &Engine, admission: Admission) -> Result<(), Refusal> {
        let (mut conversation, peer) = admission?;
        let request = clock::timeout(self.timeout, conversation.hear());
        Ok(match request.await?? {
            Request::Relay { instance, errand } if self.is_ours(instance, peer) => {
                self.run_errand(engine, errand, conversation, peer).await
            }
            Request::Grow(applicant, on_loopback) => {
                let job = &self.credentials.job;
                newcomer::sponsor(engine, job, conversation, applicant, on_loopback).await
            }
            request => self.answer(engine, request, conversation, peer, Side::Listener).await,
        }?)
    }

    pub(super) async fn attend_after_calling_back(
        &self,
        engine: &Engine,
        mut conversation: Conversation,
        peer: usize,
    ) -> io::Result<()> {
        let request = clock::timeout(self.timeout, conversation.hear()).await??;
        self.answer(engine, request, conversation, peer, Side::Dialer).await
    }

    async fn answer(
        &self,
        engine: &Engine,
        request: Request,
        mut conversation: Conversation,
        peer: usize,
        side: Side,
    ) -> io::Result<()> {
        let is_ours = |instance| self.is_ours(instance, peer);
        let answering = async {
            let reply = match request {
                Request::Join(_) if engine.is_moving_on(peer).await => {
                    return conversation.say(&Verdict::Later).await;
                }
                Request::Join(_) => {
                    let reason = format!(
                        "that job has already formed, with {} ranks. Check RANKWIRE_RANK and RANKWIRE_SIZE",
                        self.roster.members.len()
                    );
                    return conversation.say(&Verdict::Refused(reason)).await;
                }
                Request::Follow { instance } if is_ours(instance) => {
                    return conversation.say(&Verdict::Welcome((*self.roster).clone())).await;
                }
                Request::Survey => return conversation.say(&engine.survey().await).await,
                Request::Control { instance, .. } | Request::Link { instance, .. }
                    if is_ours(instance) && engine.has_given_up(peer) =>
                {
                    Reply::ControlReply(engine.answer(ControlRequest::Inquire))
                }
                Request::Control { instance, question } if is_ours(instance) => {
                    Reply::ControlReply(engine.answer_fully(question).await)
                }
                Request::Link { instance, is_renewal } if is_ours(instance) => {
                    if is_renewal {
                        engine.expect_renewal(peer);
                    }
                    if let Some(claim) = engine.claim(peer) {
                        conversation.say(&Reply::Proceed).await?;
                        return self.link(engine, claim, peer, conversation, side).await;
                    }
                    engine.refusal(peer).map_or(Reply::Crossed, Reply::ControlReply)
                }
                _ => Reply::OtherJob,
            };
            conversation.say(&reply).await
        };
        engine.within(self.timeout, Some(peer), answering).await?
    }

    async fn link(
        &self,
        engine: &Engine,
        claim: Claim<'_>,
        peer: usize,
        conversation: Conversation,
        side: Side,
    ) -> io::Result<()> {
        let (local, remote) = conversation.addresses()?;
        let mut pair = Pair {
            settings: self.settings.clone(),
            roster: self.roster.clone(),
            peer,
            is_dialer: side == Side::Dialer,
            local,
            remote,
            encrypts: true,
            key: conversation.key,
        };
        match negotiate(conversation, &mut pair, &self.transports).await? {
            Ok((link, choice)) => {
                log!(DEBUG, "rank {} reaches rank {peer} over {}", engine.rank(), choice.transport);
                engine.install(claim, link, choice);
            }
            Err(reason) => engine.give_up_on(peer, &reason),
        }
        Ok(())
    }
}
