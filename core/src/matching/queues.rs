//! One channel's sends to one peer, and its messages and receives from that peer.

use std::{mem, sync::Arc};

use rankwire_base::error::Cause;
use rankwire_codec::Signature;
use rustc_hash::FxHashMap;

use super::{
    channel::{Channel, Turn, wakers_of},
    message::Message,
    output::Output,
};
use crate::{
    activity::{Awaited, Inspector},
    protocol::{Control, Relay},
    queue::Queue,
};

pub(crate) struct Queues {
    pub channel: Arc<Channel>,
    pub sending: SendQueue,
    pub receiving: ReceiveQueue,
}

#[derive(Default)]
pub(crate) struct SendQueue {
    /// Only the first is under way.
    pub sends: Queue<Turn>,
    /// Whether the peer has been told the channel's name and type.
    pub is_introduced: bool,
    /// The `Synced` that shows that it has seen them.
    pub acknowledged_by: Option<u64>,
    /// Whether an actor's rank has yet to answer that. What it says until then is of an earlier actor.
    pub awaits_answer: bool,
    pub is_bounded: bool,
    /// Whether it wants to be told when the senders are gone.
    pub wants_end: bool,
    pub is_closed: bool,
    /// Why the peer's receiver is gone.
    pub rejected: Option<Box<Cause>>,
    /// The message that has been announced but not finished.
    pub in_flight: Option<u64>,
    pub answer: Option<Answer>,
}

/// What the receiver has last said of the message in flight.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Answer {
    ClearToSend,
    /// It has read up to this offset.
    Read(usize),
    /// Whether it needs the aborted message after all.
    Needs(bool),
}

#[derive(Default)]
pub(crate) struct ReceiveQueue {
    /// The sender's type, once it has opened the channel.
    pub signature: Option<Signature>,
    /// The unexpected queue, by sequence. Only the first can be claimed.
    pub messages: Queue<Message>,
    /// The posted receives from this peer. A wildcard that has claimed a message has the ticket 0.
    pub receives: Queue<Turn>,
    /// The awaited replies of an actor, by tag.
    pub replies: FxHashMap<u64, Reply>,
    /// In a mailbox, the sequence of each whole request that wants a reply, by tag.
    pub calls: FxHashMap<u64, u64>,
    pub is_closed: bool,
    /// Whether the peer has been asked to say when its senders are gone, and to relay too.
    pub subscription: Option<bool>,
    /// Why its senders are gone.
    pub ended: Option<Box<Cause>>,
    pub relay: Relay,
    /// Why a message could not be kept. The next receive returns that in its place.
    pub lost: Option<Box<Cause>>,
}

pub(crate) enum Reply {
    /// It has a turn once a task waits for it.
    Due(Option<Turn>),
    Arrived(Message),
    /// The request was taken back.
    Withdrawn,
}

impl Queues {
    #[inline]
    pub fn wake_sender(&mut self, out: &mut Output) {
        out.wake(self.sending.sends.front().and_then(|first| first.waker.take()));
    }

    /// Wakes the receives that the next message could go to.
    #[inline]
    pub fn wake_receiver(&mut self, out: &mut Output) {
        out.wake(self.receiving.receives.front().and_then(|first| first.waker.take()));
        out.wake(self.channel.wake_first_wildcard());
    }

    /// For a closure or a failure, which does not wait for a call's turn.
    pub fn wake_all(&mut self, out: &mut Output) {
        out.wake(wakers_of(&mut self.sending.sends));
        out.wake(wakers_of(&mut self.receiving.receives));
        out.wake(self.channel.wake_wildcards());
        for reply in self.receiving.replies.values_mut() {
            if let Reply::Due(Some(turn)) = reply {
                out.wake(turn.waker.take());
            }
        }
    }

    /// Gives an awaited reply its outcome. Any other is dropped.
    pub fn settle_reply(&mut self, tag: u64, outcome: Reply, out: &mut Output) {
        if let Some(reply @ Reply::Due(_)) = self.receiving.replies.get_mut(&tag)
            && let Reply::Due(Some(turn)) = mem::replace(reply, outcome)
        {
            out.wake(turn.waker);
        }
    }

    /// Tells the peer the channel's name and type, before the first message.
    #[inline]
    pub fn introduce(&mut self, signature: &Signature, out: &mut Output) {
        if !mem::replace(&mut self.sending.is_introduced, true) {
            self.sending.awaits_answer = self.channel.label.is_mailbox();
            out.tell(&Control::Open {
                label: self.channel.label.clone(),
                signature: signature.clone(),
            });
        }
    }

    /// Asks the peer to say when its senders are gone.
    pub fn subscribe_to_end(&mut self, wants_relay: bool, out: &mut Output) {
        if self.receiving.subscription < Some(wants_relay) {
            self.receiving.subscription = Some(wants_relay);
            out.tell(&Control::Subscribe { label: self.channel.label.clone(), wants_relay });
        }
    }

    /// Returns whether a whole message is queued.
    pub fn inspect(&mut self, peer: usize, inspector: &mut Inspector<'_>) -> bool {
        let Self { channel, sending, receiving } = self;
        let about = || channel.describe();
        let or_own_task =
            |can_go_on| if can_go_on { Awaited::ItsOwnTask } else { Awaited::Rank(peer) };
        let has_message = receiving.messages.front().is_some_and(|first| first.is_complete());
        // An actor that has no messages is idle, not stuck.
        for (_, turn) in receiving.receives.iter().filter(|_| !channel.label.is_service()) {
            inspector(&mut turn.activity, &about, or_own_task(has_message));
        }
        for reply in receiving.replies.values_mut() {
            if let Reply::Due(Some(turn)) = reply {
                inspector(&mut turn.activity, &about, Awaited::Rank(peer));
            }
        }
        // The sends behind the first wait only for their turn, but may have deadlines.
        let is_answered = sending.answer.is_some();
        for (place, (_, send)) in sending.sends.iter().enumerate() {
            if place == 0 || send.activity.expires != 0 {
                inspector(&mut send.activity, &about, or_own_task(is_answered));
            }
        }
        has_message
    }
}
