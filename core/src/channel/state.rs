//! What one rank knows of one channel.

use std::collections::VecDeque;

use super::fetching::{Fetching, Note};
use crate::{
    codec::Signature,
    engine::{stash::Piece, survey::Activity},
    error::Cause,
    frame::{Kind, Label, Loan},
    keyed::Keyed,
};

/// A channel exists from when this rank opens it or hears of it, until both its halves are dropped.
#[derive(Default)]
pub(super) struct Channel {
    pub group: u64,
    pub name: String,
    pub opening: u64,
    pub senders_gone: bool,
    pub receiver_gone: bool,
    /// For an actor's channels: whether it has been spawned, and why it has stopped.
    pub served: bool,
    pub epitaph: Option<Cause>,
    /// Once an actor takes no more, the senders that may not have heard that yet.
    pub sealed: Option<Vec<usize>>,
    /// Whether this rank has sent to itself, and so counts among the senders.
    pub sends_to_itself: bool,
    /// Whether a receive has been told that all senders are gone.
    pub has_ended: bool,
    /// Every message here was asked for, so it is let in even beyond the buffer.
    pub holds_replies: bool,
    pub outgoing: Keyed<usize, Outgoing>,
    pub incoming: Keyed<usize, Incoming>,
    /// The peers whose receivers asked to be told when the senders are gone.
    pub watchers: Vec<usize>,
    /// The peers that have sent here. A receive from any rank goes round them.
    pub sources: Vec<usize>,
    pub next_source: usize,
    /// The pending receives, in order.
    pub receives: VecDeque<Turn>,
    pub last_ticket: u64,
    /// The members before this one have all closed or gone.
    pub first_open_member: usize,
    pub watches_everyone: bool,
}

pub(super) struct Turn {
    pub ticket: u64,
    /// `None` takes from any rank.
    pub from: Option<usize>,
    pub activity: Activity,
}

#[derive(Default)]
pub(super) struct Outgoing {
    pub opened: bool,
    /// Why the peer's receiver is gone.
    pub rejected: Option<Box<Cause>>,
    /// Whether the peer is known to have seen the opening.
    pub acknowledged: bool,
    pub next_sequence: u64,
    /// The tickets of the pending sends, in order.
    pub sends: VecDeque<(u64, Activity)>,
    /// The message that has been announced but not finished.
    pub in_flight: Option<u64>,
    /// The receiver's answer to that message's offer.
    pub answer: Option<Kind>,
    /// Its answer to the abort of that message: whether it needs it after all.
    pub is_needed: Option<bool>,
    /// The chunks of it that the receiver wants placed on the device.
    pub fetches: VecDeque<(u64, Note)>,
}

#[derive(Default)]
pub(super) struct Incoming {
    pub signature: Option<Signature>,
    /// In order of sequence.
    pub queue: VecDeque<Message>,
    pub watched: bool,
    /// Why the peer's senders are gone.
    pub ended: Option<Box<Cause>>,
    pub loss_reported: bool,
    /// The tags of replies that nobody waits for any more.
    pub forgone: Vec<u64>,
    /// Those of requests that were taken back.
    pub withdrawn: Vec<u64>,
}

pub(super) struct Message {
    pub sequence: u64,
    pub len: usize,
    /// Bytes in `pieces`, or in the buffer of the receive that has claimed it.
    pub arrived: usize,
    pub stage: Stage,
    /// Applied in order, since a later one may fill a gap in an earlier one.
    pub pieces: VecDeque<Piece>,
    /// Whether it counts against the buffer.
    pub charged: bool,
    pub claimed: bool,
    /// The sender's checksums of a message that was read from its memory.
    pub sums: Vec<u64>,
    /// For an offer of device memory.
    pub fetching: Option<Box<Fetching>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// The sender waits for an answer.
    Offered(Loan),
    /// Read from the sender's memory, which the sender has yet to confirm.
    Unconfirmed,
    Flowing,
}

impl Message {
    /// Whether it is whole, and starts with these eight bytes.
    pub fn has_tag(&self, tag: u64) -> bool {
        // A socket may have cut the tag in two.
        let byte_at = |offset| {
            let piece =
                self.pieces.iter().find(|piece| (piece.offset..piece.end()).contains(&offset))?;
            Some(piece.bytes[(offset - piece.offset) as usize])
        };
        self.is_complete()
            && (0..).zip(tag.to_le_bytes()).all(|(offset, byte)| byte_at(offset) == Some(byte))
    }

    pub fn new(sequence: u64, len: usize, stage: Stage) -> Self {
        let charged = stage == Stage::Flowing;
        Self {
            sequence,
            len,
            arrived: 0,
            stage,
            pieces: VecDeque::new(),
            charged,
            claimed: false,
            sums: Vec::new(),
            fetching: None,
        }
    }

    pub fn is_complete(&self) -> bool {
        self.stage == Stage::Flowing && self.arrived == self.len
    }

    /// Whether `len` more bytes at `offset` can be part of this message.
    pub fn admits(&self, offset: u64, len: usize) -> bool {
        self.stage == Stage::Flowing
            && len <= self.len - self.arrived
            && offset.saturating_add(len as u64) <= self.len as u64
    }
}

impl Incoming {
    pub fn position(&self, sequence: u64) -> Option<usize> {
        self.queue.binary_search_by_key(&sequence, |message| message.sequence).ok()
    }

    pub fn message(&mut self, sequence: u64) -> Option<&mut Message> {
        self.position(sequence).map(|index| &mut self.queue[index])
    }
}

impl Channel {
    pub fn new(label: &Label) -> Self {
        Self {
            group: label.group,
            name: label.name.clone(),
            opening: label.opening,
            ..Self::default()
        }
    }

    pub fn is_service(&self) -> bool {
        self.opening >= Label::FIRST_SERVICE
    }

    #[inline]
    pub fn new_ticket(&mut self) -> u64 {
        self.last_ticket += 1;
        self.last_ticket
    }

    /// The pending receive that the next message from `peer` goes to.
    #[inline]
    pub fn next_receive(&self, peer: usize) -> Option<u64> {
        let turn = self.receives.iter().find(|turn| turn.from.is_none_or(|from| from == peer));
        turn.map(|turn| turn.ticket)
    }
}
