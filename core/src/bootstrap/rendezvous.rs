//! Forming the job over sockets.

use std::{io, pin::pin};

use futures_util::{
    StreamExt,
    stream::{self, FuturesUnordered},
};
use rankwire_base::{
    clock,
    error::{ErrorKind, Result, error, invalid},
    settings::{Root, Settings},
};
use rankwire_transport_api::{os::connect, roster::Roster};
use serde::{Serialize, de::DeserializeOwned};
use tokio::net::TcpListener;

use super::{
    addresses::{self, Listener},
    calling::{self, Race},
    conversation::Conversation,
    handshake::{self, Credentials, Refusal},
    lobby::Lobby,
    tree::{self, Application, Contact, Line, Rebuff, Venue},
};

pub(super) async fn meet(
    settings: &Settings,
    credentials: &Credentials,
    shares_memory: bool,
    listener: Option<Listener>,
) -> Result<(Roster, Option<TcpListener>)> {
    if settings.size == 1 {
        let host = addresses::own_host(settings, None)?;
        let own = Application::new(settings, host, ([127, 0, 0, 1], 0).into(), shares_memory);
        return Ok((own.alone()?, None));
    }
    let root = settings.root.as_ref().ok_or_else(|| {
        invalid("RANKWIRE_ROOT is not set: give every rank the host:port where rank 0 listens, or start the job with `rankwire run`")
    })?;
    let listener = listener.map_or_else(|| Listener::open(settings, root), Ok)?;
    let host = addresses::own_host(settings, Some(root))?;
    let own = Application::new(settings, host, listener.address()?, shares_memory);
    let listener = listener.into_tokio()?;
    let roster = {
        let callers = stream::unfold(Lobby::new(&listener, credentials), |mut lobby| async move {
            let caller = match lobby.next().await {
                Ok(admission) => admission.map_err(Rebuff::from),
                Err(error) => Err(Rebuff::Overloaded(calling::explain(&error, settings.size))),
            };
            Some((caller, lobby))
        });
        tree::form(settings, own, &Dialer { root, credentials }, pin!(callers)).await
    };
    let rank = settings.rank;
    let roster = roster.map_err(|reason| {
        error(ErrorKind::Join, format!("rank {rank} cannot join the job at {root}: {reason}"))
    })?;
    Ok((roster, Some(listener)))
}

impl From<Refusal> for Rebuff {
    fn from(refusal: Refusal) -> Self {
        let reason = refusal.to_string();
        match refusal {
            Refusal::Io(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                Self::Absent(reason)
            }
            Refusal::Io(_) => Self::Interrupted(reason),
            Refusal::NotRankwire => Self::Stranger(reason),
            Refusal::Version(_) | Refusal::Encryption { .. } => Self::Conflict(reason),
            _ => Self::Foreign(reason),
        }
    }
}

impl Line for Conversation {
    async fn say(&mut self, message: &(impl Serialize + Sync)) -> io::Result<()> {
        Conversation::say(self, message).await
    }

    async fn hear<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        Conversation::hear(self).await
    }
}

struct Dialer<'a> {
    root: &'a Root,
    credentials: &'a Credentials,
}

impl Venue for Dialer<'_> {
    type Line = Conversation;

    async fn call_root(&self) -> Result<Conversation, Rebuff> {
        Ok(reach(self.root, self.credentials).await?)
    }

    async fn call(&self, contact: &Contact) -> Option<Conversation> {
        let race = Race::new(self.credentials, handshake::TIMEOUT);
        race.run(contact.rank, &contact.addresses).await.ok()
    }
}

/// Tries all of the root's addresses at once.
pub(super) async fn reach(root: &Root, credentials: &Credentials) -> Result<Conversation, Refusal> {
    let attempt = async |address| {
        let calling = async { handshake::call(connect(address).await?, credentials).await };
        clock::timeout(handshake::TIMEOUT, calling).await?
    };
    let mut attempts: FuturesUnordered<_> =
        root.addresses().await?.into_iter().map(attempt).collect();
    let mut failure = Refusal::Io(io::Error::other("its name has no address"));
    while let Some(outcome) = attempts.next().await {
        match outcome {
            Ok((conversation, _)) => return Ok(conversation),
            Err(refusal) if matches!(failure, Refusal::Io(_)) => failure = refusal,
            Err(_) => {}
        }
    }
    Err(failure)
}
