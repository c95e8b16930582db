//! Matching one peer's messages with receives, on every channel. There is no I/O here.
//!
//! Invariants:
//! - Payload is sent only once the receiver has agreed to take it, so a link can always be drained.
//! - A message leaves its queue when a receive returns it, or when its sender gives it up.
//! - An event wakes only the calls that it lets go on, so its cost does not grow with the others.

mod arrival;
pub mod channel;
pub mod credit;
pub mod message;
pub mod output;
pub mod queues;
mod rendezvous;

use std::{mem, sync::Arc};

use rankwire_transport_api::frame::Kind;

use self::{
    channel::{Channel, wakers_of},
    credit::{Account, Budget},
    message::Message,
    output::Output,
    queues::{Queues, ReceiveQueue, SendQueue},
    rendezvous::Requests,
};
use crate::{keyed::Keyed, protocol::Control};

#[derive(Default)]
pub(crate) struct Matching {
    peer: usize,
    /// By the channel's context.
    pub queues: Keyed<u64, Queues>,
    pub account: Account,
    pub budget: Arc<Budget>,
    pub out: Output,
    requests: Requests,
    /// Numbers the calls and the messages to this peer, from 1.
    last_number: u64,
    /// The last eager message that began, since a frame may be looked at more than once.
    pub last_begun: Option<u64>,
}

impl Matching {
    pub fn new(peer: usize, budget: Arc<Budget>) -> Self {
        Self { peer, budget, out: Output { is_open: true, ..Output::default() }, ..Self::default() }
    }

    #[inline]
    pub fn new_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// The channel's queues, which are made on first use. `None` once both its halves are closed.
    #[inline(always)]
    pub fn open(&mut self, channel: &Arc<Channel>) -> Option<(&mut Queues, &mut Output)> {
        if !self.queues.contains_key(&channel.context) {
            self.add_queues(channel);
        }
        self.find(channel.context)
    }

    #[inline(always)]
    pub fn find(&mut self, context: u64) -> Option<(&mut Queues, &mut Output)> {
        Some((self.queues.get_mut(&context)?, &mut self.out))
    }

    #[inline(always)]
    pub fn sending(&mut self, context: u64) -> Option<&mut SendQueue> {
        Some(&mut self.queues.get_mut(&context)?.sending)
    }

    #[inline(always)]
    pub fn receiving(&mut self, context: u64) -> Option<&mut ReceiveQueue> {
        Some(&mut self.queues.get_mut(&context)?.receiving)
    }

    #[cold]
    fn add_queues(&mut self, channel: &Arc<Channel>) {
        let mut state = channel.lock();
        if state.has_senders || state.has_receiver {
            state.peers.push(self.peer);
            let sending = SendQueue { is_closed: !state.has_senders, ..SendQueue::default() };
            let receiving =
                ReceiveQueue { is_closed: !state.has_receiver, ..ReceiveQueue::default() };
            self.queues
                .insert(channel.context, Queues { channel: channel.clone(), sending, receiving });
        }
    }

    pub fn message(&mut self, context: u64, sequence: u64) -> Option<&mut Message> {
        self.queues.get_mut(&context)?.receiving.messages.get(sequence)
    }

    #[inline(always)]
    pub fn top_up(&mut self) {
        if let Some(amount) = self.account.top_up(&self.budget) {
            self.out.notify(Kind::Credit, 0, 0, amount as u64);
        }
    }

    /// Takes a message out of its queue, and gives its room back.
    pub fn remove(&mut self, context: u64, sequence: u64) -> Option<Message> {
        let (queues, out) = self.find(context)?;
        let mut message = queues.receiving.messages.remove(sequence)?;
        if message.call != 0 {
            queues.receiving.calls.remove(&message.call);
        }
        queues.wake_receiver(out);
        if message.share.take().is_some()
            && let Some(last) = queues.receiving.messages.last()
        {
            self.add_request(context, last);
        }
        self.requests.forget(message.len, sequence);
        if message.is_charged && self.budget.release(message.len) {
            (self.out.has_freed_room, self.out.is_due) = (true, true);
        }
        if self.out.is_open {
            self.answer_requests();
            self.top_up();
        }
        Some(message)
    }

    /// Ends a send's turn. If its message was not `delivered`, the receiver drops what it has of it.
    #[inline(always)]
    pub fn end_send(&mut self, context: u64, ticket: u64, delivered: bool) {
        let Some((queues, out)) = self.find(context) else { return };
        let sending = &mut queues.sending;
        if sending.sends.first() == Some(ticket)
            && let Some(sequence) = sending.in_flight.take()
        {
            sending.answer = None;
            if !delivered {
                out.notify(Kind::Abort, context, sequence, 0);
            }
        }
        sending.sends.remove(ticket);
        queues.wake_sender(out);
        if queues.channel.label.is_replies() && queues.sending.sends.is_empty() {
            self.after_last_reply(context);
        }
    }

    fn after_last_reply(&mut self, context: u64) {
        let Some((queues, _)) = self.find(context) else { return };
        let mailbox = queues.channel.partner;
        if queues.sending.is_closed {
            self.close_sending(context, true);
        }
        if let Some((queues, out)) = mailbox.and_then(|mailbox| self.find(mailbox)) {
            queues.wake_receiver(out);
        }
    }

    #[inline(always)]
    pub fn end_receive(&mut self, context: u64, ticket: u64) {
        if let Some((queues, out)) = self.find(context) {
            queues.receiving.receives.remove(ticket);
            queues.wake_receiver(out);
        }
    }

    /// Refuses further sends. Those that are pending fail, unless they may `finish`.
    pub fn close_sending(&mut self, context: u64, finish: bool) {
        let Some((queues, out)) = self.find(context) else { return };
        queues.sending.is_closed = true;
        if finish && !queues.sending.sends.is_empty() {
            return;
        }
        let mut was = mem::take(&mut queues.sending);
        queues.sending.is_closed = true;
        out.wake(wakers_of(&mut was.sends));
        if let Some(sequence) = was.in_flight {
            out.notify(Kind::Abort, context, sequence, 0);
        }
        if was.wants_end {
            let cause = queues.channel.lock().stop_cause.clone();
            out.tell(&Control::end(context, cause));
        }
        self.drop_if_closed(context);
    }

    /// Throws the queued messages away, and tells their sender.
    pub fn close_receiving(&mut self, context: u64) {
        let Some((queues, out)) = self.find(context) else { return };
        queues.wake_all(out);
        if queues.receiving.signature.is_some() {
            let cause = queues.channel.lock().stop_cause.clone();
            out.tell(&Control::Reject { context, cause });
        }
        let mut was = mem::take(&mut queues.receiving);
        queues.receiving.is_closed = true;
        for (sequence, message) in was.messages.iter() {
            self.requests.forget(message.len, sequence);
            self.out.has_freed_room |= message.is_charged && self.budget.release(message.len);
        }
        self.out.is_due |= self.out.has_freed_room;
        if self.out.is_open {
            self.top_up();
        }
        self.drop_if_closed(context);
    }

    fn drop_if_closed(&mut self, context: u64) {
        let is_closed = |it: &Queues| {
            it.sending.is_closed && it.receiving.is_closed && it.sending.sends.is_empty()
        };
        if self.queues.get(&context).is_some_and(is_closed) {
            self.queues.remove(&context);
        }
    }

    /// Drops what the peer will now never finish. Its whole messages stay.
    pub fn on_gone(&mut self) {
        (self.out.is_open, self.out.frames, self.requests) = Default::default();
        let mut unfinished = Vec::new();
        for (&context, queues) in self.queues.iter_mut() {
            queues.wake_all(&mut self.out);
            let rest = queues.receiving.messages.iter().skip_while(|(_, it)| it.is_complete());
            unfinished.extend(rest.map(|(sequence, _)| (context, sequence)));
        }
        unfinished.into_iter().for_each(|(context, sequence)| drop(self.remove(context, sequence)));
        self.account.close(&self.budget);
    }
}
