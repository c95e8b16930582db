//! The engine's own messages, and how groups and channels get their ids.
//!
//! A *context* is the id of a group or a channel. Every rank derives it alike, so none is negotiated.

pub(crate) mod consensus;
pub(crate) mod ledger;

use std::io;

use rankwire_base::error::Cause;
use rankwire_codec::Signature;
use rankwire_transport_api::frame::{Header, Kind};
use serde::{Deserialize, Serialize};

use self::{
    consensus::Note,
    ledger::{Break, Panic},
};

/// Ranks of different protocol versions refuse each other.
pub const PROTOCOL_VERSION: u32 = 7;

/// Identifies a channel: the `opening`-th one called `name` in `group`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Label {
    pub group: u64,
    pub name: String,
    pub opening: u64,
}

impl Label {
    /// Openings from here on are no count. They name the two channels of an actor on some rank.
    pub const FIRST_SERVICE: u64 = 1 << 63;

    #[inline]
    pub fn is_service(&self) -> bool {
        self.opening >= Self::FIRST_SERVICE
    }

    /// Whether it is the one of an actor's two channels that carries its requests.
    pub fn is_mailbox(&self) -> bool {
        self.is_service() && !self.is_replies()
    }

    /// Whether it is the one that carries its replies.
    pub fn is_replies(&self) -> bool {
        self.is_service() && self.opening % 2 == 1
    }

    /// The other one of an actor's two channels.
    pub fn partner(&self) -> Self {
        Self { opening: self.opening ^ 1, ..self.clone() }
    }

    /// Whether it carries the requests to an actor of the world rank `rank`.
    pub fn is_mailbox_of(&self, rank: usize) -> bool {
        self.opening == Self::FIRST_SERVICE + 2 * rank as u64
    }

    pub fn context(&self) -> u64 {
        derive_context(self.group, self.opening, self.name.as_bytes())
    }
}

/// Names a collective of a group, or one of its rounds of `agree` and `shrink`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallId {
    pub(crate) group: u64,
    pub(crate) is_round: bool,
    pub(crate) number: u64,
}

/// What a rank whose senders are gone knows of the members after it, round the ring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Relay {
    /// So many in a row have no senders either.
    pub ended: usize,
    /// Whether it will tell of further ones.
    pub continues: bool,
}

/// The frames that are too rare to need a fixed layout.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Control {
    /// Precedes the first message of a channel to this peer.
    Open { label: Label, signature: Signature },
    /// Answers the `Open` of an actor's mailbox. One that `is_bounded` takes nothing eagerly.
    Accepted { context: u64, is_bounded: bool },
    /// The other answer. No reply will come either.
    Refused { context: u64, cause: Option<Cause> },
    /// A receiver asks to be told when the senders are gone. With `wants_relay`, it would like to
    /// hear the same of the next members round the ring.
    Subscribe { label: Label, wants_relay: bool },
    /// The senders are gone. Without a cause, they were simply dropped.
    End { context: u64, cause: Option<Cause>, relay: Relay },
    /// The receiver is gone, likewise.
    Reject { context: u64, cause: Option<Cause> },
    /// Precedes the `End` of a channel that a panic cut short.
    Panic(Panic),
    /// Takes back the request with this tag, unless the actor has begun on it.
    Withdraw { context: u64, tag: u64, replies: u64 },
    /// It was taken back, so no reply will come.
    Withdrawn { context: u64, tag: u64 },
    /// Precedes the first collective of a group with this peer, and asks for its news.
    Hello { group: u64 },
    /// Asks for a `Called` once this collective has been called. Until then it sends nothing.
    Await { group: u64, sequence: u64 },
    /// The collectives before `next` have been called.
    Called { group: u64, next: u64 },
    /// This rank has so many bytes for the receiver in that collective.
    Announce { group: u64, sequence: u64, len: usize },
    /// This rank takes no part in the collectives from `from` on.
    Leave { group: u64, from: u64 },
    /// A group's collectives fail from one on.
    Broken(Break),
    /// This rank's arguments to one collective were invalid. That breaks the group if another's are valid.
    Void(Break),
    /// Part of an `agree` or a `shrink`.
    Agree { group: u64, round: u64, note: Note },
    /// A member has called `revoke` or `shrink`.
    Revoke { group: u64, cause: Cause },
    /// The origin of the cause was given up. If it `has_ended`, it is known to do no more in the job.
    Lost { cause: Cause, has_ended: bool },
    /// This link is given up, though both its ends live.
    Severed { cause: Cause },
    /// Asks whether a quiet link works.
    Ping,
    /// It does.
    Pong,
    /// Asks for a `Synced` once everything before it has arrived.
    Sync,
    /// It has.
    Synced,
    /// This rank leaves the job, and sends nothing more.
    Farewell,
}

/// The error for a frame that breaks the protocol.
pub(crate) fn malformed(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

impl Control {
    /// An `End` that tells of no other member.
    pub fn end(context: u64, cause: Option<Cause>) -> Self {
        Self::End { context, cause, relay: Relay::default() }
    }

    pub fn header(&self) -> Header {
        // An early `End` would make a message that is lost with its link look as if never sent.
        let fence = matches!(
            self,
            Self::Sync | Self::Synced | Self::Farewell | Self::End { .. } | Self::Withdraw { .. }
        );
        Header::new(Kind::Control, 0, 0, fence.into())
    }
}

/// Names a group or a channel by what it was made from, the same on every rank.
pub(crate) fn derive_context(parent: u64, number: u64, name: &[u8]) -> u64 {
    use sha2::{Digest, Sha256};
    let digest = Sha256::new()
        .chain_update(parent.to_le_bytes())
        .chain_update(number.to_le_bytes())
        .chain_update(name)
        .finalize();
    bytemuck::pod_read_unaligned(&digest[..8])
}
