//! Answering requests to send.
//!
//! A message that a receive can take in place is left to it. Any other is cleared once it fits in the
//! buffer, so that its send completes. Each request is looked at a bounded number of times.

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
};

use rankwire_transport_api::frame::Kind;

use super::{
    Matching,
    message::{Message, Stage},
    queues::Queues,
};

/// How many deferred requests one tick looks at, while a task polls their link.
const REVIEWED_PER_TICK: usize = 64;

/// A receive that has not touched its message for so many reviews is not being polled, though its link is.
const MOST_DEFERRALS: u8 = 16;

/// The requests that may have had no answer, each as a context and a sequence.
#[derive(Default)]
pub(super) struct Requests {
    /// Not looked at yet, since their receive may be about to be called.
    fresh: Vec<(u64, u64)>,
    /// Left to a receive, which may yet end with another message, or never be polled again.
    deferred: VecDeque<(u64, u64)>,
    /// Waiting for room, by length and sequence.
    starved: BTreeMap<(usize, u64), u64>,
    /// The length with which the budget lists this peer.
    listed: Option<usize>,
}

impl Requests {
    pub fn forget(&mut self, len: usize, sequence: u64) {
        self.starved.remove(&(len, sequence));
        self.fresh.pop_if(|last| last.1 == sequence);
        self.deferred.pop_back_if(|last| last.1 == sequence);
    }
}

impl Matching {
    /// Notes that the sender of a queued message waits for an answer.
    pub fn add_request(&mut self, context: u64, sequence: u64) {
        self.requests.fresh.push((context, sequence));
        (self.out.wants_tick, self.out.is_due) = (true, true);
    }

    pub fn has_requests(&self) -> bool {
        !self.requests.fresh.is_empty() || !self.requests.deferred.is_empty()
    }

    /// Looks at the new requests. Returns whether any was cleared.
    #[inline]
    pub fn answer_requests(&mut self) -> bool {
        !self.requests.fresh.is_empty() && {
            let fresh = mem::take(&mut self.requests.fresh);
            self.examine_all(fresh, false)
        }
    }

    /// At a tick. If nobody polls the link, the receives that requests were left to are `overdue`.
    pub fn review_requests(&mut self, overdue: bool) {
        let Requests { fresh, deferred, .. } = &mut self.requests;
        let count = if overdue { deferred.len() } else { deferred.len().min(REVIEWED_PER_TICK) };
        let requests = deferred.drain(..count).chain(fresh.drain(..)).collect();
        self.examine_all(requests, overdue);
    }

    /// Clears the requests that there is room for now, the shortest first.
    pub fn feed(&mut self) {
        self.requests.listed = None;
        while let Some(entry) = self.requests.starved.first_entry()
            && self.budget.fits(entry.key().0)
        {
            let ((_, sequence), context) = entry.remove_entry();
            self.examine(context, sequence, false);
        }
        self.list_if_starved();
    }

    fn examine_all(&mut self, requests: Vec<(u64, u64)>, overdue: bool) -> bool {
        let cleared = requests
            .into_iter()
            .filter(|&(context, sequence)| self.examine(context, sequence, overdue))
            .count();
        self.list_if_starved();
        cleared > 0
    }

    fn list_if_starved(&mut self) {
        if let Some((&(len, _), _)) = self.requests.starved.first_key_value()
            && self.requests.listed != Some(len)
        {
            self.budget.list_starved(self.peer, self.requests.listed.replace(len), len);
            // Another thread may have freed room just before this peer was listed.
            (self.out.has_freed_room, self.out.is_due) = (true, true);
        }
    }

    fn examine(&mut self, context: u64, sequence: u64, overdue: bool) -> bool {
        let Some(Queues { channel, receiving, .. }) = self.queues.get_mut(&context) else {
            return false;
        };
        // One caller that stops polling halfway must not hold an actor up for all.
        let is_first = receiving.messages.first() == Some(sequence);
        let is_next = is_first && !channel.label.is_service();
        let has_receive = !receiving.receives.is_empty() || channel.has_wildcards();
        let Some(message @ Message { stage: Stage::Requested(_), .. }) =
            receiving.messages.get(sequence)
        else {
            return false;
        };
        message.deferrals = message.deferrals.saturating_add(1);
        let overdue = overdue || message.deferrals > MOST_DEFERRALS;
        if is_next
            && (has_receive || message.partial.is_some())
            && (!overdue || message.grace > 0)
            && (message.is_charged || self.budget.fits(message.len))
        {
            message.grace -= u16::from(overdue);
            self.requests.deferred.push_back((context, sequence));
            (self.out.wants_tick, self.out.is_due) = (true, true);
            return false;
        }
        // Each caller may have one message in a full mailbox, so none starves. Its next waits for that to leave.
        if !is_first && !channel.has_room(message.len) {
            return false;
        }
        if !message.is_charged && !self.budget.charge_if_it_fits(message.len) {
            self.requests.starved.insert((message.len, sequence), context);
            return false;
        }
        (message.is_charged, message.share) = (true, channel.share(message.len));
        self.clear_to_send(context, sequence);
        true
    }

    /// Has a requested message sent in frames, from its start.
    pub fn clear_to_send(&mut self, context: u64, sequence: u64) {
        if let Some(message @ Message { stage: Stage::Requested(_), .. }) =
            self.message(context, sequence)
        {
            message.stage = Stage::Flowing;
            self.out.notify(Kind::ClearToSend, context, sequence, 0);
        }
    }
}
