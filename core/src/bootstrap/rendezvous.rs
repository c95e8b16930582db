//! Forming the job over sockets.

use std::{io, pin::pin};

use futures_util::stream;
use rankwire_base::{
    error::{ErrorKind, Result, error, invalid},
    settings::{Root, Settings},
};
use rankwire_transport_api::roster::Roster;
use tokio::net::TcpListener;

use super::{
    addresses::{self, Listener},
    calling::{self, Race},
    conversation::Conversation,
    handshake::{self, Credentials, Refusal},
    lobby::Lobby,
    tree::{self, Application, Contact, Venue},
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
                Ok(admission) => admission,
                Err(error) => Err(Refusal::Overloaded(calling::explain(&error, settings.size))),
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

struct Dialer<'a> {
    root: &'a Root,
    credentials: &'a Credentials,
}

impl Venue for Dialer<'_> {
    type Line = Conversation;

    async fn call_root(&self) -> Result<Conversation, Refusal> {
        reach(self.root, self.credentials).await
    }

    async fn call(&self, contact: &Contact) -> Option<Conversation> {
        let race = Race::new(self.credentials, handshake::TIMEOUT);
        race.run(Some(contact.rank), &contact.addresses).await.ok()
    }
}

/// Tries all of the root's addresses at once.
pub(super) async fn reach(root: &Root, credentials: &Credentials) -> Result<Conversation, Refusal> {
    let (race, addresses) = (Race::new(credentials, handshake::TIMEOUT), root.addresses().await?);
    race.run(None, &addresses).await.map_err(|tried| {
        // What a program has answered says more than that nothing did.
        let failure =
            tried.into_iter().map(|(_, it)| it).max_by_key(|it| !matches!(it, Refusal::Io(_)));
        failure.unwrap_or_else(|| io::Error::other("its name has no address").into())
    })
}
