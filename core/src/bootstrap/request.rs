//! What a caller wants, said once both ends are proved.

use std::net::SocketAddr;

use rankwire_base::{os, settings::Algorithm};
use rankwire_transport_api::roster::Host;
use serde::{Deserialize, Serialize};

use crate::engine::{ControlRequest, Newcomer};

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// From an applicant.
    Join(Application),
    /// For a link. In a renewal the caller has one already, and wants a new connection for it.
    Link { instance: u64, is_renewal: bool },
    /// A question that needs none.
    Control { instance: u64, question: ControlRequest },
    /// From a newcomer, with whether its root is a loopback address.
    Grow(Newcomer, bool),
    /// From `rankwire status`.
    Survey,
    /// An applicant wants the verdict from this rank.
    Follow { instance: u64 },
    /// Part of connecting a pair the other way round.
    Relay { instance: u64, errand: Errand },
}

/// What a rank tells rank 0 of itself.
#[derive(Clone, Serialize, Deserialize)]
pub struct Application {
    pub(super) size: usize,
    pub(super) process: u32,
    pub(super) host: Host,
    pub(super) listener: SocketAddr,
    pub(super) shares_memory: bool,
    pub(super) algorithm: Option<Algorithm>,
    pub(super) verify: bool,
    /// Its root is a loopback address, which proves whose host it is on.
    pub(super) on_loopback: bool,
    pub(super) cores: os::Cores,
}

/// Asks `callee` to call `caller`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct ReverseConnect {
    pub caller: usize,
    pub callee: usize,
    pub token: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Errand {
    /// The caller stays on the line, for reverse connects to its host.
    RelayConnection,
    /// Send this down a relay connection, and say whether there was one.
    PassOn(ReverseConnect),
    /// From a rank on the callee's own host.
    CallBack(ReverseConnect),
    /// The callee, calling back.
    Answer { token: u64 },
    /// A rank on the callee's host found it gone.
    Absent { token: u64 },
}
