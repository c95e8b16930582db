//! Calling a rank at all its addresses at once, and saying what it means if none answers.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use rankwire_base::{clock, os};
use rankwire_transport_api::{os::connect, roster::Roster};

use super::{
    conversation::Conversation,
    handshake::{self, Credentials, Refusal},
};
use crate::engine::DialError;

/// What became of each address.
pub(super) type Tried = Vec<(SocketAddr, Refusal)>;

pub(super) struct Race<'a> {
    credentials: &'a Credentials,
    timeout: Duration,
    handshakes: AtomicUsize,
}

impl<'a> Race<'a> {
    pub fn new(credentials: &'a Credentials, timeout: Duration) -> Self {
        Self { credentials, timeout, handshakes: AtomicUsize::new(0) }
    }

    /// Whether some host has taken the call, so that no firewall seems to be in the way.
    pub fn is_connected(&self) -> bool {
        self.handshakes.load(Ordering::Relaxed) > 0
    }

    /// Keeps the first connection whose far end proves to be `peer`, or else any rank.
    pub async fn run(
        &self,
        peer: Option<usize>,
        addresses: &[SocketAddr],
    ) -> Result<Conversation, Tried> {
        let attempt = |&address| {
            clock::timeout(self.timeout, self.attempt(address)).map(move |it| (address, it))
        };
        let mut attempts: FuturesUnordered<_> = addresses.iter().map(attempt).collect();
        let mut tried = Vec::new();
        while let Some((address, outcome)) = attempts.next().await {
            match outcome.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok((conversation, rank)) if peer.is_none_or(|peer| peer == rank) => {
                    return Ok(conversation);
                }
                other => tried.push((address, other.err().unwrap_or(Refusal::NotRankwire))),
            }
        }
        Err(tried)
    }

    async fn attempt(&self, address: SocketAddr) -> Result<(Conversation, usize), Refusal> {
        let stream = connect(address).await?;
        self.handshakes.fetch_add(1, Ordering::Relaxed);
        let outcome = handshake::call(stream, self.credentials).await;
        self.handshakes.fetch_sub(1, Ordering::Relaxed);
        outcome
    }
}

/// An error of a socket in a job of `size` ranks, with its remedy if it has one.
pub(super) fn explain(error: &io::Error, size: usize) -> String {
    if !os::is_out_of_descriptors(error) {
        return error.to_string();
    }
    format!(
        "{error}. A rank that talks to all the others needs {} descriptors beyond the program's own, \
         and the limit is {}: raise ulimit -n",
        size + 32,
        os::allow_descriptors(0)
    )
}

fn listed(addresses: &[IpAddr]) -> String {
    let texts: Vec<_> = addresses.iter().map(IpAddr::to_string).collect();
    if texts.is_empty() { "no address but loopback".into() } else { texts.join(", ") }
}

/// Whether this host has lost an address that it had when it joined, or the link behind one.
fn is_down(addresses: &[IpAddr]) -> bool {
    let all = if_addrs::get_if_addrs().unwrap_or_default();
    addresses.iter().any(|&ip| !all.iter().any(|it| it.ip() == ip && it.is_oper_up()))
}

/// What it means that `rank` found `peer` at none of its addresses.
pub(super) fn judge(tried: &Tried, roster: &Roster, rank: usize, peer: usize) -> DialError {
    use io::ErrorKind::*;
    let (ours, theirs) = (roster.host_of(rank), roster.host_of(peer));
    let errors = || {
        tried.iter().filter_map(|(_, it)| if let Refusal::Io(it) = it { Some(it) } else { None })
    };
    let any = |kinds: &[io::ErrorKind]| errors().any(|it| kinds.contains(&it.kind()));
    // An address that this host has too, such as a container bridge's, says nothing of the peer.
    let absent = tried.iter().any(|(address, it)| {
        !ours.addresses.contains(&address.ip())
            && (it.is_absence() || !matches!(it, Refusal::Io(_)))
    });
    let results = tried.iter().map(|(address, error)| match error {
        Refusal::Io(error) => format!("{address}: {}", explain(error, roster.members.len())),
        _ => format!("{address}: another program answered"),
    });
    let results = results.collect::<Vec<_>>().join("; ");
    let remedy = match theirs.system {
        os::System::Windows => {
            format!("A firewall may be in the way. {}", os::WINDOWS_FIREWALL_RULE)
        }
        _ => "If a firewall is in the way, open a range of ports and name it in RANKWIRE_PORTS"
            .into(),
    };
    // A socket that has been reset is `NotConnected` to calls that ask for its peer.
    if any(&[ConnectionReset, ConnectionAborted, NotConnected, BrokenPipe, UnexpectedEof]) {
        DialError::Interrupted(results)
    } else if absent {
        DialError::Absent
    } else if any(&[TimedOut, HostUnreachable])
        || any(&[NetworkUnreachable, NetworkDown]) && is_down(&ours.addresses)
    {
        DialError::Silent(format!("{results}. It may be stopped, or its host down. {remedy}"))
    } else if errors().any(os::is_out_of_descriptors) {
        DialError::Failed(results)
    } else {
        DialError::Failed(format!(
            "{} has {}, and {} has {} ({results}). Give the two a network in common, \
             and check RANKWIRE_INTERFACES. {remedy}",
            ours.name,
            listed(&ours.addresses),
            theirs.name,
            listed(&theirs.addresses)
        ))
    }
}
