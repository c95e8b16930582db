//! Forming a job, and connecting its ranks over authenticated sockets.

pub(crate) mod addresses;
mod calling;
mod conversation;
mod crowding;

mod handshake;
mod lobby;
mod negotiate;
mod newcomer;
mod observer;
mod rendezvous;
mod request;

pub(crate) mod secret;
mod sockets;
pub mod tree;

use std::sync::Arc;

use rankwire_base::{
    error::{ErrorKind, Result, error, invalid},
    log, os,
    settings::{Encryption, Settings, Variables},
};
use rankwire_transport_api::{copy::force_string_copy, link::Transport};
use tokio::sync::oneshot;

use self::{handshake::Credentials, sockets::Sockets};
use crate::{
    engine::{Engine, Spin, Welcome},
    group::Group,
    lifeline::Lifeline,
    recorder::Recorder,
    threads::spawn_progress_thread,
};

pub use addresses::Listener;

pub use observer::observe;
pub use secret::{generate as fresh_secret, per_user_file as secret_file};

/// Descriptors left for the program itself, when the limit has to be raised.
const SPARE_DESCRIPTORS: u64 = 1024;

/// Joins the job that `variables` describe, and returns the group of all its ranks.
///
/// `listener` stands in for the one that rank 0 would open at the root address. The work is done on
/// the progress thread, so this needs no runtime. Dropping the future gives the attempt up.
pub async fn join(
    variables: &Variables,
    transports: Vec<Arc<dyn Transport>>,
    listener: Option<Listener>,
) -> Result<Arc<Group>> {
    variables.refuse_near_misses()?;
    let settings = Settings::new(variables)?;
    log::set_filter(settings.log.clone());
    variables.unknown_names().iter().for_each(|warning| log!(WARN, "{warning}"));
    let transports = allowed(&settings, transports)?;

    let (mut joined, outcome) = oneshot::channel();
    spawn_progress_thread(async move {
        let started = tokio::select! {
            started = start(settings, transports, listener) => started,
            () = joined.closed() => return,
        };
        match started {
            Ok((engine, None, work)) => {
                let _ = joined.send(Ok(Group::world(engine)));
                work.await;
            }
            Ok((engine, Some(welcome), work)) => {
                let settling = Group::of_newcomer(engine.clone(), welcome);
                engine.spawn(async { drop(joined.send(settling.await)) });
                work.await;
            }
            Err(error) => drop(joined.send(Err(error))),
        }
    })?;
    outcome
        .await
        .unwrap_or_else(|_| Err(error(ErrorKind::Join, "the progress thread ended while joining")))
}

async fn start(
    mut settings: Settings,
    transports: Vec<Arc<dyn Transport>>,
    listener: Option<Listener>,
) -> Result<(Arc<Engine>, Option<Welcome>, impl Future<Output = ()>)> {
    let launcher = Lifeline::connect(&settings).unwrap_or_default();
    os::allow_descriptors(SPARE_DESCRIPTORS + 4 * settings.size as u64);
    let is_newcomer = settings.members.is_some();
    let mut recorder = if is_newcomer { None } else { Recorder::new(&settings, &os::host_name())? };
    let mut credentials = Credentials {
        secret: if settings.size == 1 { String::new() } else { secret::of(&settings)? },
        job: settings.job.clone(),
        rank: if is_newcomer { handshake::NEWCOMER } else { settings.rank },
        encrypts: settings.encrypt != Encryption::Off,
    };
    if let Some(forced) = settings.forced.string_copy {
        force_string_copy(forced);
    }
    let usable = || transports.iter().filter(|it| negotiate::is_allowed(&settings, &***it));
    let shares_memory = usable().any(|transport| transport.name() == "shm");
    let is_on_one_host = settings.root.as_ref().is_some_and(|root| root.is_loopback());
    if is_newcomer || settings.size > 1 && !(shares_memory && is_on_one_host) {
        for work in Vec::from_iter(usable().filter_map(|it| it.preparation(&settings))) {
            // A failure shows again in the setup, which explains it.
            let _ = tokio::task::spawn_blocking(work).await;
        }
    }
    let (roster, listener, welcome) = if is_newcomer {
        let applying = newcomer::apply(&settings, &credentials, shares_memory);
        let (welcome, job, listener) = launcher.watch_over(applying).await?;
        (settings.rank, settings.size) = (welcome.rank, welcome.roster.members.len());
        (credentials.rank, credentials.job) = (welcome.rank, job);
        os::allow_descriptors(SPARE_DESCRIPTORS + 4 * settings.size as u64);
        recorder = Recorder::new(&settings, &os::host_name())?;
        (Arc::new(welcome.roster.clone()), Some(listener), Some(welcome))
    } else {
        let meeting = rendezvous::meet(&settings, &credentials, shares_memory, listener);
        let (roster, listener) = launcher.watch_over(meeting).await?;
        (Arc::new(roster), listener, None)
    };
    if listener.is_some() {
        launcher.tell(format!("listens {} {}", settings.rank, roster.address_of(settings.rank)));
    }
    let spin = if roster.members[settings.rank].is_crowded() { Spin::Yield } else { Spin::Busy };
    let timeout = settings.peer_timeout;
    let sockets = Sockets {
        settings: Arc::new(settings.clone()),
        credentials,
        roster: roster.clone(),
        listener,
        transports,
        timeout,
        relay: Default::default(),
    };
    let (engine, work) =
        Engine::start(&settings, roster, spin, Arc::new(sockets), launcher, recorder);
    Ok((engine, welcome, work))
}

/// The transports, cheapest first, of which the settings must allow one.
fn allowed(
    settings: &Settings,
    mut transports: Vec<Arc<dyn Transport>>,
) -> Result<Vec<Arc<dyn Transport>>> {
    transports.sort_by_key(|transport| transport.cost_nanos());
    let Some(names) = &settings.transports else { return Ok(transports) };
    let built_in: Vec<_> = transports.iter().map(|transport| transport.name()).collect();
    if !built_in.iter().any(|name| names.contains(name)) {
        return Err(invalid(format!(
            "RANKWIRE_TRANSPORTS={} allows no transport that this build has: add one of {}",
            names.join(","),
            built_in.join(",")
        )));
    }
    Ok(transports)
}
