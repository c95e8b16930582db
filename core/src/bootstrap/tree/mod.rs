//! Forming the job: every rank applies to rank 0, and the roster comes back down a tree.
//!
//! Rank 0 refers each applicant to an earlier one, its parent, and the verdict travels along those
//! connections. The ranks of a host form a tree of their own, so the roster reaches each host once.
//! No socket is named here: the simulator runs this code too.
//!
//! Invariants:
//! - An applicant hangs up on rank 0 only once its parent has adopted it. So one that cannot reach
//!   its parent hears the verdict all the same, and one whose parent dies returns to rank 0.
//! - A parent applied before its children did, so there is no cycle.

mod applicant;
mod followers;
mod gathering;
mod register;

use std::{io, net::SocketAddr, time::Duration};

use futures_util::Stream;
use rankwire_base::{os, settings::Settings};
use rankwire_transport_api::roster::{Host, Roster};
use serde::{Deserialize, Serialize};

pub use super::{conversation::Line, handshake::Refusal, request::Application};

/// The most children of a rank on its own host, and the most on other hosts.
pub const FAN_OUT: usize = 8;
/// Rank 0 takes no more callers while this many are on their way to their parents.
pub const MOST_IN_TRANSIT: usize = 32;

/// How a joining rank calls others.
pub trait Venue: Sync {
    /// What a call yields.
    type Line: Line;

    /// Tries once to reach whoever listens at the root address.
    fn call_root(&self) -> impl Future<Output = Result<Self::Line, Refusal>> + Send;

    /// Tries once to reach another applicant.
    fn call(&self, contact: &Contact) -> impl Future<Output = Option<Self::Line>> + Send;
}

/// The callers of a rank's listener, each with the rank that it claims.
pub trait Callers<L>: Stream<Item = Result<(L, usize), Refusal>> + Send + Unpin {}

impl<L, S: Stream<Item = Result<(L, usize), Refusal>> + Send + Unpin> Callers<L> for S {}

/// Where an applicant finds its parent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contact {
    /// The parent.
    pub rank: usize,
    /// Its listener's addresses.
    pub addresses: Vec<SocketAddr>,
}

/// What travels from rank 0 towards the applicants.
#[derive(Clone, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "there is one for the whole job")]
pub(super) enum Verdict {
    /// The job has not formed yet, for this reason.
    Waiting(String),
    Refused(String),
    Welcome(Roster),
    /// An earlier job has yet to end at this address.
    Later,
    /// Answers a rank of that job, which reads it as the `Reply` of this name.
    OtherJob,
    /// The first answer to an application. Without a parent, the applicant stays on the line.
    Admitted {
        instance: u64,
        parent: Option<Contact>,
    },
}

impl Verdict {
    fn into_roster(self) -> Result<Roster, String> {
        match self {
            Self::Welcome(roster) => Ok(roster),
            Self::Refused(reason) => Err(reason),
            _ => Err("the rank at that address spoke out of turn".into()),
        }
    }
}

impl Application {
    /// That of this process. `listener` is the loopback address of its listener.
    pub fn new(settings: &Settings, host: Host, listener: SocketAddr, shares_memory: bool) -> Self {
        Self {
            size: settings.size,
            process: std::process::id(),
            host,
            listener,
            shares_memory,
            algorithm: settings.forced.algorithm,
            verify: settings.verify,
            on_loopback: settings.root.as_ref().is_some_and(|root| root.is_loopback()),
            cores: os::cores(),
        }
    }

    fn describe(&self) -> String {
        format!("process {} on {}", self.process, self.host.name)
    }

    /// The roster of a job of one.
    pub(super) fn alone(self) -> io::Result<Roster> {
        Ok(register::Register::new(self)?.roster())
    }
}

/// Takes this rank's part in forming the job. An error is the reason, as the user is to read it.
pub async fn form<V: Venue>(
    settings: &Settings,
    own: Application,
    venue: &V,
    callers: impl Callers<V::Line>,
) -> Result<Roster, String> {
    if settings.rank > 0 {
        return applicant::apply(settings.join_timeout, own, venue, callers).await;
    }
    tokio::select! {
        biased;
        outcome = gathering::gather(settings.join_timeout, own.clone(), callers) => outcome,
        Some(conflict) = applicant::find_rival(own, venue) => Err(conflict),
    }
}

fn timed_out(timeout: Duration, state: &str) -> String {
    let firewall = if os::System::OWN == os::System::Windows {
        format!(". {}", os::WINDOWS_FIREWALL_RULE)
    } else {
        String::new()
    };
    format!(
        "after {timeout:?}, {state}. Check that every rank has started and can reach that address, or raise RANKWIRE_JOIN_TIMEOUT{firewall}"
    )
}
