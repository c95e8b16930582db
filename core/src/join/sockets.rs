//! Reaching the other ranks of a formed job through their listeners.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use serde::{Deserialize, Serialize};
use tokio::{
    net::{TcpListener, TcpStream},
    time,
};

use super::{
    conversation::Conversation,
    handshake::{self, Credentials, Refusal},
    lobby::{Admission, Lobby},
    negotiate::negotiate,
    rendezvous::Verdict,
    request::Request,
};
use crate::{
    engine::{Claim, Consultation, DialError, Engine, Network, Testimony},
    link::{BoxFuture, Pair, Transport},
    log,
    roster::Roster,
    settings::Settings,
};

pub(super) struct Sockets {
    pub settings: Arc<Settings>,
    pub credentials: Credentials,
    pub roster: Arc<Roster>,
    /// A job of one has none.
    pub listener: Option<TcpListener>,
    pub transports: Vec<Arc<dyn Transport>>,
    pub timeout: Duration,
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Proceed,
    /// Another connection between the two has been chosen.
    Crossed,
    /// The answer to a consultation, or to a dial once the rank is leaving.
    Testimony(Testimony),
    /// The port now belongs to another job.
    OtherJob,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Dialer,
    Listener,
}

fn interrupted(error: io::Error) -> DialError {
    DialError::Interrupted(error.to_string())
}

impl Network for Sockets {
    fn serve(self: Arc<Self>, engine: Arc<Engine>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let Some(listener) = &self.listener else { return };
            let mut lobby = Lobby::new(listener, &self.credentials);
            let mut callers = FuturesUnordered::new();
            let mut warned = false;
            loop {
                tokio::select! {
                    accepted = lobby.next() => match accepted {
                        Ok(admission) => callers.push(self.attend(&engine, admission)),
                        Err(error) => {
                            if !std::mem::replace(&mut warned, true) {
                                log!(warn, "rank {} cannot accept a connection: {}", engine.rank(), self.explain(&error));
                            }
                            time::sleep(Duration::from_millis(10)).await;
                        }
                    },
                    Some(outcome) = callers.next() => if let Err(refusal) = outcome {
                        log!(debug, "rank {} hung up on a caller: {refusal}", engine.rank());
                    },
                }
            }
        })
    }

    fn dial<'a>(&'a self, engine: &'a Engine, peer: usize) -> BoxFuture<'a, Result<(), DialError>> {
        Box::pin(async move {
            let crossed =
                || DialError::Interrupted("its own call to this rank never finished".into());
            let mut conversation = self.reach(peer).await?;
            let linking = async {
                let picks = engine.rank() < peer;
                let early_claim =
                    if picks { Some(engine.claim(peer).ok_or_else(crossed)?) } else { None };
                conversation
                    .say(&Request::Link { instance: self.roster.instance })
                    .await
                    .map_err(interrupted)?;
                match conversation.hear().await.map_err(interrupted)? {
                    Reply::Proceed => {}
                    Reply::Crossed => return Err(crossed()),
                    Reply::OtherJob => return Err(DialError::Absent),
                    Reply::Testimony(testimony) => {
                        engine.hear(testimony);
                        return Err(DialError::Absent);
                    }
                }
                let claim = early_claim.or_else(|| engine.claim(peer)).ok_or_else(crossed)?;
                self.link(engine, claim, peer, conversation, Side::Dialer)
                    .await
                    .map_err(interrupted)
            };
            time::timeout(self.timeout, linking)
                .await
                .map_err(|elapsed| interrupted(elapsed.into()))?
        })
    }

    fn consult(
        &self,
        peer: usize,
        question: Consultation,
    ) -> BoxFuture<'_, Result<Testimony, DialError>> {
        Box::pin(async move {
            let mut conversation = self.reach(peer).await?;
            let request = Request::Consult { instance: self.roster.instance, question };
            conversation.say(&request).await.map_err(interrupted)?;
            match conversation.hear().await.map_err(interrupted)? {
                Reply::Testimony(testimony) => Ok(testimony),
                _ => Err(DialError::Absent),
            }
        })
    }
}

impl Sockets {
    fn is_on_this_host(&self, peer: usize) -> bool {
        self.roster.members[peer].host == self.roster.members[self.credentials.rank].host
    }

    fn addresses_of(&self, peer: usize) -> Vec<SocketAddr> {
        let listener = self.roster.members[peer].listener;
        if self.is_on_this_host(peer) {
            return vec![listener];
        }
        self.roster.host_of(peer).addresses.iter().map(|&ip| (ip, listener.port()).into()).collect()
    }

    fn explain(&self, error: &io::Error) -> String {
        if error.raw_os_error() != Some(libc::EMFILE) {
            return error.to_string();
        }
        let needed = self.roster.members.len() + 32;
        format!(
            "{error}. A rank that talks to all the others needs {needed} descriptors beyond the program's own: raise ulimit -n"
        )
    }

    /// Tries all of a peer's addresses at once, and keeps the first at which it proves to be.
    async fn reach(&self, peer: usize) -> Result<Conversation, DialError> {
        let attempt = async |address| {
            let calling = async {
                handshake::call(TcpStream::connect(address).await?, &self.credentials).await
            };
            let outcome = time::timeout(self.timeout, calling).await;
            (address, outcome.unwrap_or_else(|_| Err(Refusal::Io(io::ErrorKind::TimedOut.into()))))
        };
        let mut attempts: FuturesUnordered<_> =
            self.addresses_of(peer).into_iter().map(attempt).collect();
        let own_addresses = &self.roster.host_of(self.credentials.rank).addresses;
        let (mut tried, mut absent, mut cut_off, mut silent) = (Vec::new(), false, false, false);
        while let Some((address, outcome)) = attempts.next().await {
            use io::ErrorKind::*;
            // An address that this host has too, such as a container bridge's, says nothing of the peer.
            let telling = !own_addresses.contains(&address.ip());
            let reason = match outcome {
                Ok((conversation, rank)) if rank == peer => return Ok(conversation),
                Err(Refusal::Io(error)) => {
                    absent |= telling && error.kind() == ConnectionRefused;
                    silent |= matches!(error.kind(), TimedOut | HostUnreachable);
                    cut_off |= matches!(error.kind(), ConnectionReset | BrokenPipe | UnexpectedEof);
                    self.explain(&error)
                }
                _ => {
                    absent |= telling;
                    "another program answered".to_owned()
                }
            };
            tried.push(format!("{address}: {reason}"));
        }
        let tried = if tried.is_empty() {
            "it has no address but loopback".into()
        } else {
            tried.join("; ")
        };
        let remedy =
            "If a firewall is in the way, open a range of ports and name it in RANKWIRE_PORTS";
        Err(match (cut_off, absent, silent) {
            (true, ..) => DialError::Interrupted(tried),
            (_, true, _) => DialError::Absent,
            (.., true) => {
                DialError::Silent(format!("{tried}. It may be stopped, or its host down. {remedy}"))
            }
            _ => DialError::Failed(format!("{tried}. {remedy}")),
        })
    }

    async fn attend(&self, engine: &Engine, admission: Admission) -> Result<(), Refusal> {
        let (mut conversation, peer) = admission?;
        let is_ours =
            |instance| instance == self.roster.instance && peer < self.roster.members.len();
        let answering = async {
            let reply = match conversation.hear().await? {
                Request::Join(_) => {
                    let reason = format!(
                        "that job has already formed, with {} ranks. Check RANKWIRE_RANK and RANKWIRE_SIZE",
                        self.roster.members.len()
                    );
                    return conversation.say(&Verdict::Refused(reason)).await;
                }
                Request::Survey => return conversation.say(&engine.survey(self).await).await,
                Request::Consult { instance, .. } | Request::Link { instance }
                    if is_ours(instance) && engine.has_given_up(peer) =>
                {
                    Reply::Testimony(engine.answer(Consultation::Inquire))
                }
                Request::Consult { instance, question } if is_ours(instance) => {
                    Reply::Testimony(engine.answer(question))
                }
                Request::Link { instance } if is_ours(instance) => match engine.claim(peer) {
                    Some(claim) => {
                        conversation.say(&Reply::Proceed).await?;
                        return self.link(engine, claim, peer, conversation, Side::Listener).await;
                    }
                    None if engine.is_leaving() => {
                        Reply::Testimony(engine.answer(Consultation::Inquire))
                    }
                    None => Reply::Crossed,
                },
                _ => Reply::OtherJob,
            };
            conversation.say(&reply).await
        };
        Ok(time::timeout(self.timeout, answering).await.map_err(io::Error::from)??)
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
        let pair = Pair {
            settings: self.settings.clone(),
            roster: self.roster.clone(),
            peer,
            is_dialer: side == Side::Dialer,
            local,
            remote,
            key: conversation.key,
        };
        match negotiate(conversation, &pair, &self.transports).await? {
            Ok((link, choice)) => {
                log!(debug, "rank {} reaches rank {peer} over {}", engine.rank(), choice.transport);
                engine.install(claim, link, choice);
            }
            Err(reason) => engine.give_up_on(peer, &reason),
        }
        Ok(())
    }
}
