//! Choosing a pair's transport: the cheapest that both ends allow, and prove that they can use.

use std::{io, net::SocketAddr, sync::Arc};

use rankwire_base::settings::{Encryption, Settings};
use rankwire_transport_api::link::{Link, Pair, Setup, Transport};
use serde::{Deserialize, Serialize};

use super::conversation::{Conversation, Line};
use crate::route::{Choice, Protection, Rejection};

/// What one end says of a transport in its build.
#[derive(Serialize, Deserialize)]
struct Offer {
    name: String,
    cost_nanos: u32,
    /// Why this end will not try it with that peer.
    barred: Option<String>,
}

/// Why a turn failed.
#[derive(Clone, Serialize, Deserialize)]
struct Failure {
    reason: String,
    /// The host simply has no such hardware.
    unsupported: bool,
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self { reason: error.to_string(), unsupported: error.kind() == io::ErrorKind::Unsupported }
    }
}

/// Whether `RANKWIRE_TRANSPORTS` lets this rank use `transport`.
pub(super) fn is_allowed(settings: &Settings, transport: &dyn Transport) -> bool {
    settings.transports.as_ref().is_none_or(|names| names.contains(&transport.name()))
}

/// Whether a connection stays within one network stack. No name has a say in that.
fn stays_on_host(local: SocketAddr, remote: SocketAddr) -> bool {
    let remote = remote.ip().to_canonical();
    remote.is_loopback() || remote == local.ip().to_canonical()
}

fn offer(pair: &Pair, transport: &dyn Transport) -> Offer {
    let (rank, on_host) = (pair.settings.rank, stays_on_host(pair.local, pair.remote));
    let barred = if transport.is_host_local() && !on_host {
        Some("the two ranks are on different hosts, or in different network namespaces".into())
    } else if !is_allowed(&pair.settings, transport) {
        let names = pair.settings.transports.as_deref().unwrap_or_default().join(",");
        Some(format!("rank {rank} has RANKWIRE_TRANSPORTS={names}"))
    } else if pair.settings.encrypt == Encryption::Everything
        && pair.encrypts
        && !transport.is_confidential(pair)
    {
        Some(format!("it is not encrypted, and rank {rank} has RANKWIRE_ENCRYPT=1"))
    } else {
        None
    };
    Offer { name: transport.name().into(), cost_nanos: transport.cost_nanos(), barred }
}

/// The transports of either build, cheapest first. Both ends arrive at the same order.
fn agenda<'a>(dialers: &'a [Offer], listeners: &'a [Offer]) -> Vec<&'a str> {
    let extra = listeners.iter().filter(|offer| find(dialers, &offer.name).is_none());
    let mut all: Vec<_> = dialers.iter().chain(extra).collect();
    all.sort_by_key(|offer| offer.cost_nanos);
    all.into_iter().map(|offer| offer.name.as_str()).collect()
}

fn find<'a>(offers: &'a [Offer], name: &str) -> Option<&'a Offer> {
    offers.iter().find(|offer| offer.name == name)
}

/// The outer error is the conversation's. The inner one says why no transport works.
pub(super) async fn negotiate(
    mut conversation: Conversation,
    pair: &mut Pair,
    transports: &[Arc<dyn Transport>],
) -> io::Result<Result<(Box<dyn Link>, Choice), String>> {
    // A proxy can make a connection look local to one end, or to both.
    let host_of = |rank: usize| pair.roster.members[rank].host;
    let seems_near =
        stays_on_host(pair.local, pair.remote) && host_of(pair.peer) == host_of(pair.settings.rank);
    // The dialer speaks only once it has claimed the pair, so it never abandons a link that is up.
    conversation.say(&seems_near).await?;
    let is_near = conversation.hear().await? && seems_near;
    pair.encrypts = !is_near && pair.settings.encrypt != Encryption::Off;
    let pair = &*pair;
    let ours: Vec<_> = transports.iter().map(|transport| offer(pair, &**transport)).collect();
    conversation.say(&ours).await?;
    let theirs: Vec<Offer> = conversation.hear().await?;
    let (dialers, listeners) = if pair.is_dialer { (&ours, &theirs) } else { (&theirs, &ours) };

    let mut rejected = Vec::new();
    for name in agenda(dialers, listeners) {
        let offers = [find(dialers, name), find(listeners, name)];
        let bar = offers.into_iter().flatten().find_map(|offer| offer.barred.clone());
        let transport = transports.iter().find(|transport| transport.name() == name);
        let (reason, is_unexpected) = match (bar, transport, find(&theirs, name)) {
            (Some(reason), ..) => (reason, false),
            (_, None, _) => (format!("rank {} was built without it", pair.settings.rank), true),
            (.., None) => (format!("rank {} was built without it", pair.peer), true),
            (_, Some(transport), _) => {
                let mut setup = transport.setup(pair);
                let Some(failed) = take_turns(&mut conversation, pair, &mut *setup).await? else {
                    let link = setup.finish(conversation.into_stream(pair.encrypts)?)?;
                    let protection = match transport.is_confidential(pair) {
                        _ if is_near || transport.is_host_local() => Protection::Local,
                        true => Protection::Encrypted,
                        false => Protection::Clear,
                    };
                    let (transport, is_resumable) = (transport.name(), transport.is_resumable());
                    let choice = Choice { transport, protection, is_resumable, rejected };
                    return Ok(Ok((link, choice)));
                };
                drop(setup);
                account_for(failed, &mut conversation, pair, &**transport).await?
            }
        };
        rejected.push(Rejection { transport: name.into(), reason, is_unexpected });
    }
    let reasons: Vec<_> = rejected.iter().map(Rejection::to_string).collect();
    Ok(Err(format!(
        "they have no transport in common ({}). Widen RANKWIRE_TRANSPORTS",
        reasons.join("; ")
    )))
}

fn is_own(turn: usize, pair: &Pair) -> bool {
    turn.is_multiple_of(2) == pair.is_dialer
}

/// Returns the turn that failed, if one did.
async fn take_turns(
    conversation: &mut Conversation,
    pair: &Pair,
    setup: &mut dyn Setup,
) -> io::Result<Option<(usize, Failure)>> {
    let mut heard = Vec::new();
    for turn in 0..setup.turns() {
        let outcome = if is_own(turn, pair) {
            let outcome = setup.turn(turn, heard).await.map_err(Failure::from);
            conversation.say(&outcome).await?;
            outcome
        } else {
            conversation.hear().await?
        };
        match outcome {
            Ok(said) => heard = said,
            Err(failure) => return Ok(Some((turn, failure))),
        }
    }
    Ok(None)
}

/// The reason for a failed setup, and whether it is news.
async fn account_for(
    (turn, failure): (usize, Failure),
    conversation: &mut Conversation,
    pair: &Pair,
    transport: &dyn Transport,
) -> io::Result<(String, bool)> {
    // The listener has had no turn yet, so it plays the first to learn whether it lacks the hardware too.
    let lacks_it_too = turn == 0 && failure.unsupported && !pair.is_dialer && {
        let mut trial = transport.setup(&Pair { is_dialer: true, ..pair.clone() });
        trial.turn(0, Vec::new()).await.is_err_and(|error| Failure::from(error).unsupported)
    };
    // A peer's death fails a setup too. Only an answer shows that the transport is at fault.
    conversation.say(&lacks_it_too).await?;
    if conversation.hear::<bool>().await? || lacks_it_too {
        return Ok((format!("neither end has it: {}", failure.reason), false));
    }
    let culprit = if is_own(turn, pair) { pair.settings.rank } else { pair.peer };
    Ok((format!("it failed for {}: {}", pair.roster.describe(culprit), failure.reason), true))
}
