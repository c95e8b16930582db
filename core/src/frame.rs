//! What ranks say to each other over a link.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use crate::{codec::Signature, engine::ledger::Panic, error::Cause, group::consensus::Note};

/// Ranks of different protocol versions refuse each other.
pub const PROTOCOL_VERSION: u32 = 2;

/// A link sends and shows a payload of up to this many bytes in one piece.
pub const WHOLE_FRAME: usize = 4096;

/// In the offset of a [`Kind::Pipe`] frame: its sender knows that the collective has overflowed.
pub(crate) const OVERFLOWED: u64 = 1 << 63;

/// The fixed part of a frame. Links carry it without looking inside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// The kind in the low byte, and a sequence number above it.
    tag: u64,
    /// A group or a channel.
    pub(crate) route: u64,
    /// An offset, a length or an amount, as the kind says.
    pub(crate) value: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Kind {
    /// A collective's bytes, at offset `value` of its pipe.
    Pipe,
    /// The receiver has taken `value` bytes from a pipe.
    Taken,
    /// The start of a message of `value` bytes, paid for from the sender's allowance.
    Message,
    /// More of such a message, at offset `value`.
    More,
    /// Asks for room for a message of `value` bytes. The payload is a [`Loan`], or an offer of device memory.
    Offer,
    /// The offered message may be sent.
    Grant,
    /// Part of a granted message, at offset `value`.
    Granted,
    /// The receiver has read the offered message from the sender's memory, but for `value` bytes.
    Pulled,
    /// The sender still held that memory after the read. The payload is its checksums, if any.
    Confirm,
    /// The sender gave the message up. If `value` is 1, it can send it again, and wants to know.
    Abort,
    /// The sender's allowance grows by `value`.
    Credit,
    /// The payload is a [`Control`].
    Control,
    /// Asks for the chunk at offset `value` of an offered message that is on a device.
    Fetch,
    /// That chunk can be read now.
    Placed,
    /// Answers an `Abort`. If `value` is 1, a receive has begun on the message, and needs it whole.
    Aborted,
}

impl Header {
    #[inline]
    pub(crate) fn new(kind: Kind, route: u64, sequence: u64, value: u64) -> Self {
        Self { tag: sequence << 8 | kind as u64, route, value }
    }

    #[inline]
    pub(crate) fn kind(&self) -> Option<Kind> {
        use Kind::*;
        const KINDS: [Kind; 15] = [
            Pipe, Taken, Message, More, Offer, Grant, Granted, Pulled, Confirm, Abort, Credit,
            Control, Fetch, Placed, Aborted,
        ];
        KINDS.get(usize::from(self.tag as u8)).copied()
    }

    #[inline]
    pub(crate) fn sequence(&self) -> u64 {
        self.tag >> 8
    }

    #[inline]
    pub(crate) fn without(self, bits: u64) -> Self {
        Self { value: self.value & !bits, ..self }
    }

    /// Where the payload starts in its message or pipe.
    pub fn offset(&self) -> u64 {
        match self.kind() {
            Some(Kind::Pipe) => self.value & !OVERFLOWED,
            Some(Kind::More | Kind::Granted) => self.value,
            _ => 0,
        }
    }

    /// Whether a link may deliver this frame later than frames sent after it.
    ///
    /// This lets a link stripe bulk data, or give it streams of its own. Other frames keep their
    /// order, and a [fence](Self::is_fence) overtakes nothing.
    pub fn may_be_overtaken(&self) -> bool {
        matches!(self.kind(), Some(Kind::Pipe | Kind::Granted))
    }

    /// Whether every frame sent earlier must be delivered before this one.
    pub fn is_fence(&self) -> bool {
        self.kind() == Some(Kind::Control) && self.value != 0
    }
}

/// Where a peer can read bytes in place. Only the link that made it knows what it means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Loan(pub [u64; 3]);

impl Loan {
    /// Nothing is lent.
    pub const NONE: Self = Self([0; 3]);
}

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

    /// Whether it is the one of an actor's two channels that carries its replies.
    pub fn is_replies(&self) -> bool {
        self.is_service() && self.opening % 2 == 1
    }

    pub fn route(&self) -> u64 {
        derive_route(self.group, self.opening, self.name.as_bytes())
    }
}

/// The frames that are too rare to need a fixed layout.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Control {
    /// Precedes the first message of a channel to this peer.
    Open {
        label: Label,
        signature: Signature,
    },
    /// A receiver asks to be told when the senders are gone.
    Watch {
        label: Label,
    },
    /// The senders are gone. Without a cause, they were simply dropped.
    End {
        route: u64,
        cause: Option<Cause>,
    },
    /// The receiver is gone, likewise.
    Reject {
        route: u64,
        cause: Option<Cause>,
    },
    /// Precedes the `End` of a channel that a panic cut short.
    Panic(Panic),
    /// Takes back the request with this tag, unless the actor has begun on it.
    Withdraw {
        route: u64,
        tag: u64,
        replies: u64,
    },
    /// It was taken back, so no reply will come.
    Withdrawn {
        route: u64,
        tag: u64,
    },
    /// Precedes the first collective of a group with this peer, and asks for its news.
    Hello {
        group: u64,
    },
    /// This rank takes no part in the collectives from `from` on.
    Leave {
        group: u64,
        from: u64,
    },
    /// The collectives from `from` on fail.
    Broken {
        group: u64,
        from: u64,
        cause: Cause,
    },
    /// This rank's arguments to one collective were invalid.
    Void {
        group: u64,
        sequence: u64,
        cause: Cause,
    },
    /// Part of an `agree` or a `shrink`.
    Agree {
        group: u64,
        round: u64,
        note: Note,
    },
    /// A member has called `shrink`.
    Revoke {
        group: u64,
        cause: Cause,
    },
    /// The origin of the cause has died, or was given up.
    Lost {
        cause: Cause,
    },
    /// This link is given up, though both its ends live.
    Severed {
        cause: Cause,
    },
    Ping,
    Pong,
    /// Asks for a `Synced` once everything before it has arrived.
    Sync,
    Synced,
    /// This rank leaves the job, and sends nothing more.
    Farewell,
}

impl Control {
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
pub(crate) fn derive_route(parent: u64, number: u64, name: &[u8]) -> u64 {
    use sha2::{Digest, Sha256};
    let digest = Sha256::new()
        .chain_update(parent.to_le_bytes())
        .chain_update(number.to_le_bytes())
        .chain_update(name)
        .finalize();
    bytemuck::pod_read_unaligned(&digest[..8])
}
