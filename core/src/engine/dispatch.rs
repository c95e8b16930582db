//! Handling the frame at the head of a link, when it is not for the future that found it.

use std::{
    convert::Infallible,
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use rankwire_base::error::Cause;
use rankwire_codec as codec;
use rankwire_transport_api::{
    frame::{Kind, OVERFLOWED, WHOLE_FRAME},
    link::{Arrival, Link},
};
use smallvec::SmallVec;

use super::Engine;
use crate::{
    attempt::{Attempt, Patience, count_work},
    communicator::Communicator,
    matching::{
        channel::Channel,
        message::Fragment,
        queues::{Queues, Reply},
    },
    peer::{connection::Liveness, locked::Locked},
    protocol::{Control, malformed},
};

/// Bounds how long one link keeps a thread.
const FRAMES_PER_DRAIN: usize = 64;

/// Whether to leave a frame's payload in the link, for its owner to take without a copy.
fn worth_leaving(arrival: &Arrival, patience: Patience) -> bool {
    patience == Patience::Patient && arrival.remaining > WHOLE_FRAME
}

/// Drops what has arrived of the head frame. Returns whether anything moved.
fn discard(link: &mut dyn Link, arrival: &Arrival) -> io::Result<bool> {
    let len = link.payload()?.len();
    link.consume(len);
    Ok(len > 0 || arrival.remaining == 0)
}

impl Engine {
    /// What a waiter does with a link on which it expects a protocol frame.
    pub(crate) fn poll_and_dispatch(
        &self,
        peer: &mut Locked<'_>,
        attempt: &mut Attempt<'_>,
    ) -> bool {
        let Err(polled) = peer.poll(attempt, |_| None::<Infallible>);
        self.dispatch_polled(peer, polled, attempt)
    }

    /// What a waiter does when its poll showed nothing of its own. Returns whether anything moved.
    #[inline]
    pub(crate) fn dispatch_polled(
        &self,
        peer: &mut Locked<'_>,
        polled: io::Result<bool>,
        attempt: &Attempt<'_>,
    ) -> bool {
        let has_moved = match polled {
            Ok(false) => attempt.is_impatient() && peer.matching.answer_requests(),
            other => self.dispatch(peer, other.err(), attempt.patience),
        };
        if !has_moved && attempt.waker.is_some() {
            peer.leave_to_progress_thread();
        }
        has_moved
    }

    /// Handles what has arrived. Returns whether anything moved.
    pub(crate) fn drain(&self, peer: &mut Locked<'_>, patience: Patience) -> bool {
        (0..FRAMES_PER_DRAIN).take_while(|_| self.dispatch(peer, None, patience)).count() > 0
    }

    /// Drains the links that the progress thread has left to this thread's waiters.
    pub(super) fn sweep(&self) -> bool {
        let mut has_moved = false;
        self.peers.visit_watched(|peer| {
            peer.flush();
            has_moved |= self.drain(peer, Patience::Impatient) | peer.matching.answer_requests();
        });
        has_moved
    }

    /// Gives up a link that has failed. It stays checked out meanwhile, so nobody reads on.
    #[cold]
    pub(crate) fn fail_link(&self, peer: &mut Locked<'_>, error: &io::Error) {
        let rank = peer.rank();
        peer.unlocked(|_| self.on_link_error(rank, error));
    }

    /// Handles the frame at the head, or a `failure` that was found there.
    #[inline(never)]
    fn dispatch(
        &self,
        peer: &mut Locked<'_>,
        failure: Option<io::Error>,
        patience: Patience,
    ) -> bool {
        let peeked = failure.map_or_else(|| peer.peek(), Err);
        let handled = peeked.and_then(|arrival| match arrival {
            // A frame that is left in the link is no work: yields for it would keep waiters patient.
            Some(arrival) if self.handle(peer, &arrival, patience)? => {
                count_work(arrival.remaining);
                peer.connection.liveness = Liveness::default();
                Ok(true)
            }
            _ => Ok(false),
        });
        handled.unwrap_or_else(|error| {
            self.fail_link(peer, &error);
            true
        })
    }

    fn handle(
        &self,
        peer: &mut Locked<'_>,
        arrival: &Arrival,
        patience: Patience,
    ) -> io::Result<bool> {
        let (header, rank) = (arrival.header, peer.rank());
        let kind = header.kind().ok_or_else(|| malformed("a frame of an unknown kind"))?;
        match kind {
            Kind::Pipe => return self.on_pipe(peer, arrival, patience),
            Kind::Eager | Kind::More | Kind::Data => return on_payload(peer, arrival, patience),
            _ if arrival.remaining > WHOLE_FRAME => return Err(malformed("an oversized frame")),
            _ => {}
        }
        let mut payload = SmallVec::<[u8; 160]>::from_elem(0, arrival.remaining);
        let Some(read) = peer.use_link(0, |link| link.read_into(&mut payload)) else {
            return Ok(false);
        };
        if read? != payload.len() {
            return Err(malformed("a frame that was cut short"));
        }
        // The peer may have been given up while its link was checked out.
        if !peer.connection.is_up() {
            return Ok(false);
        }
        match kind {
            Kind::Taken => {
                let on_taken = |_: &mut dyn Link| {
                    let group = self.communicator(header.context);
                    group.is_some_and(|it| it.on_taken(header.sequence(), rank, header.value))
                };
                if peer.unlocked(on_taken) == Some(true) {
                    peer.note_woken();
                }
            }
            Kind::Control => {
                let control =
                    codec::from_bytes(&payload).map_err(|error| malformed(&error.to_string()))?;
                peer.unlocked(|link| {
                    if matches!(control, Control::Ping | Control::Pong | Control::Farewell) {
                        link.rest();
                    }
                    self.on_control(rank, control)
                });
            }
            _ => peer.matching.on_notice(kind, header, &payload)?,
        }
        Ok(true)
    }

    fn on_pipe(
        &self,
        peer: &mut Locked<'_>,
        arrival: &Arrival,
        patience: Patience,
    ) -> io::Result<bool> {
        let (header, rank, mut has_woken) = (arrival.header, peer.rank(), false);
        let has_moved = peer.unlocked(|link| {
            let Some(group) = self.communicator(header.context) else {
                return discard(link, arrival);
            };
            if worth_leaving(arrival, patience) {
                let Some(was_parked) = group.announce(header.sequence()) else {
                    return discard(link, arrival);
                };
                has_woken = was_parked;
                return Ok(false);
            }
            let fragment = Fragment::take_into(group.spare_bytes(), link, arrival)?;
            if fragment.bytes.is_empty() {
                group.recycle(fragment.bytes);
                return Ok(arrival.remaining == 0);
            }
            let has_overflowed = header.value & OVERFLOWED != 0;
            has_woken = group.store_fragment(header.sequence(), rank, fragment, has_overflowed);
            Ok(true)
        });
        if has_woken {
            peer.note_woken();
        }
        has_moved.unwrap_or(Ok(false))
    }

    /// The link from `peer` is checked out, and no lock is held.
    fn on_control(&self, peer: usize, control: Control) {
        let peers = &*self.peers;
        match control {
            Control::Open { label, signature } => {
                let group = self.communicator(label.group);
                if let Err(cause) =
                    group.map_or(Err(None), |it| it.on_open(peer, &label, signature))
                {
                    let context = label.context();
                    match label.is_mailbox() {
                        true => peers.tell(peer, &Control::Refused { context, cause }),
                        false => peers.tell(peer, &Control::Reject { context, cause }),
                    }
                }
            }
            Control::Accepted { context, is_bounded } => {
                self.change_queues(peer, context, |it| {
                    (it.sending.awaits_answer, it.sending.is_bounded) = (false, is_bounded)
                });
            }
            Control::Refused { context, cause } => {
                let mailbox =
                    self.change_queues(peer, context, |it| it.sending.awaits_answer = false);
                self.on_control(peer, Control::Reject { context, cause: cause.clone() });
                if let Some(context) = mailbox.and_then(|it| it.partner) {
                    self.on_control(peer, Control::end(context, cause));
                }
            }
            Control::End { context, .. } | Control::Reject { context, .. }
                if peers.lock(peer).matching.is_of_earlier_actor(context, &control) => {}
            Control::Subscribe { label, wants_relay } => {
                let group = self.communicator(label.group);
                if let Err(cause) =
                    group.map_or(Err(None), |it| it.on_subscribe(peer, &label, wants_relay))
                {
                    peers.tell(peer, &Control::end(label.context(), cause));
                }
            }
            Control::End { context, cause, relay } => {
                let cause = self.or_dropped(cause, peer, "senders");
                if let Some(channel) = self.change_queues(peer, context, |it| {
                    (it.receiving.ended, it.receiving.relay) = (Some(cause), relay)
                }) {
                    self.in_group(channel.label.group, |it| it.on_end(&channel));
                }
            }
            Control::Reject { context, cause } => {
                let cause = self.or_dropped(cause, peer, "receiver");
                let channel =
                    self.change_queues(peer, context, |it| it.sending.rejected = Some(cause));
                if let Some(mailbox) = channel.filter(|it| it.label.is_mailbox_of(peer)) {
                    mailbox.is_refused.store(true, Relaxed);
                    if peer != peers.rank {
                        self.in_group(mailbox.label.group, |it| {
                            it.update_service(&mailbox, 0, true)
                        });
                    }
                }
            }
            Control::Panic(panic) => self.hear_of_panic(panic),
            Control::Withdraw { context, tag, replies } => {
                let matching = &mut peers.lock(peer).matching;
                if matching.withdraw(context, tag) {
                    matching.out.tell(&Control::Withdrawn { context: replies, tag });
                }
            }
            Control::Withdrawn { context, tag } => {
                if let Some((queues, out)) = peers.lock(peer).matching.find(context) {
                    queues.settle_reply(tag, Reply::Withdrawn, out);
                }
            }
            Control::Hello { group } => self.on_hello(peer, group),
            Control::Await { group, sequence } => {
                self.in_group(group, |it| it.on_await(peer, sequence))
            }
            Control::Called { group, next } => self.in_group(group, |it| it.on_called(peer, next)),
            Control::Announce { group, sequence, len } => {
                self.in_group(group, |it| it.on_announce(peer, sequence, len))
            }
            Control::Leave { group, from } => self.in_group(group, |it| it.on_leave(peer, from)),
            Control::Broken(news) => self.break_group(news),
            Control::Void(news) => {
                if self.communicator(news.group).is_some_and(|it| it.on_void(&news)) {
                    self.break_group(news);
                }
            }
            Control::Agree { group, round, note } => {
                self.in_group(group, |it| it.on_agree(peer, round, note))
            }
            Control::Revoke { group, cause } => self.in_group(group, |it| self.revoke(it, cause)),
            // A rank that has been given up may think the same of everyone else.
            Control::Lost { ref cause, .. }
                if cause.origin != Some(peer) && self.has_given_up(peer) => {}
            Control::Lost { cause, has_ended } => self.hear_of_loss(cause, has_ended),
            Control::Severed { cause } => self.on_gone(peer, Cause { origin: Some(peer), ..cause }),
            Control::Ping => peers.tell(peer, &Control::Pong),
            Control::Pong => {}
            Control::Sync => peers.tell(peer, &Control::Synced),
            Control::Synced => peers.lock(peer).on_synced(),
            Control::Farewell => self.on_left(peer),
        }
    }

    /// Does nothing if the group is closed.
    fn in_group(&self, group: u64, act: impl FnOnce(&Communicator)) {
        if let Some(communicator) = self.communicator(group) {
            act(&communicator);
        }
    }

    fn on_hello(&self, peer: usize, group: u64) {
        let greeted =
            self.communicator(group).and_then(|it| it.if_open(|state| it.add_contact(state, peer)));
        if greeted.is_none() {
            let known = self.membership.lock().ledger.break_of(group).cloned();
            known.into_iter().for_each(|news| self.peers.tell(peer, &Control::Broken(news)));
            self.peers.tell(peer, &Control::Leave { group, from: 0 });
        }
    }

    /// Changes a channel's queues to `peer`, if it has any, and wakes all that waits in them.
    fn change_queues(
        &self,
        peer: usize,
        context: u64,
        change: impl FnOnce(&mut Queues),
    ) -> Option<Arc<Channel>> {
        let mut locked = self.peers.lock(peer);
        let (queues, out) = locked.matching.find(context)?;
        change(queues);
        queues.wake_all(out);
        Some(queues.channel.clone())
    }

    fn or_dropped(&self, cause: Option<Cause>, peer: usize, half: &str) -> Box<Cause> {
        let what = format_args!("has dropped its {half}, or closed the group");
        Box::new(cause.unwrap_or_else(|| self.peers.closed_by(peer, what)))
    }
}

/// Moves a message's bytes to the unexpected queue.
fn on_payload(peer: &mut Locked<'_>, arrival: &Arrival, patience: Patience) -> io::Result<bool> {
    let (context, sequence) = (arrival.header.context, arrival.header.sequence());
    let begins =
        arrival.header.kind() == Some(Kind::Eager) && peer.matching.begin(arrival.header)?;
    let is_service =
        peer.matching.queues.get(&context).is_some_and(|it| it.channel.label.is_service());
    let Some(message) = peer.matching.message(context, sequence) else {
        return peer.use_link(0, |link| discard(link, arrival)).unwrap_or(Ok(false));
    };
    if !message.admits(arrival) {
        return Err(malformed("bytes beyond the end of a message"));
    }
    // An actor's requests and replies are taken only once they are whole. Any other receive that has
    // just found its message gets the chance to take the first frame too.
    if is_service && !message.is_claimed {
        message.reserve();
    } else if worth_leaving(arrival, if begins { Patience::Patient } else { patience }) {
        peer.matching.after_payload(context, sequence);
        return Ok(begins);
    }
    let len = match message.partial.take() {
        None => {
            if message.fragments.len() == message.fragments.capacity() {
                message.fragments.try_reserve_exact(message.fragments.len().max(1))?;
            }
            let taken = peer.use_link(arrival.remaining, |link| Fragment::take(link, arrival));
            let Some(fragment) = taken.transpose()? else { return Ok(false) };
            let len = fragment.bytes.len();
            if let Some(message) = peer.matching.message(context, sequence).filter(|_| len > 0) {
                message.fragments.push(fragment);
            }
            len
        }
        // Between two receives, the bytes go straight to where the next will find them.
        Some(mut partial) => {
            message.is_claimed = true;
            let start = arrival.header.offset() as usize + arrival.consumed;
            let read = peer.use_link(arrival.remaining, |link| {
                link.read_into(&mut partial.storage.room()[start..][..arrival.remaining])
            });
            partial.written = partial.written.max(start + arrival.remaining);
            if let Some(message) = peer.matching.message(context, sequence) {
                (message.partial, message.is_claimed) = (Some(partial), false);
            }
            read.unwrap_or(Ok(0))?
        }
    };
    peer.matching.message(context, sequence).into_iter().for_each(|message| message.arrived += len);
    let has_moved = begins || len > 0 || arrival.remaining == 0;
    if has_moved {
        peer.matching.after_payload(context, sequence);
    }
    Ok(has_moved)
}
