//! A group's channels: opening and closing them, and ending an actor's.
//!
//! A mailbox is first *sealed*: its senders are refused, and each is asked for a `Synced`. All that a
//! sender had completed has arrived by then, so the mailbox ends once it has given those out.

use std::{
    collections::BTreeMap,
    mem,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::Waker,
};

use rankwire_base::error::{Cause, ErrorKind};
use rankwire_codec::Signature;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Communicator, State, closure::EndOfSenders};
use crate::{
    activity::{Awaited, Inspector},
    matching::{
        channel::{Channel, ChannelState},
        queues::Queues,
    },
    protocol::{Control, Label},
};

#[derive(Default)]
pub(super) struct Channels {
    pub open: FxHashMap<u64, Arc<Channel>>,
    /// Of the channels whose end somebody waits for.
    pub closures: BTreeMap<u64, EndOfSenders>,
    /// How often each name has been opened.
    openings: FxHashMap<String, u64>,
    /// By mailbox: how many handles an actor has here, and whether it is known to have stopped.
    services: FxHashMap<u64, (usize, bool)>,
    /// The mailboxes of this rank's stopped actors, until their names are used again.
    retired: FxHashSet<u64>,
    /// Why they have stopped, if not in the usual way.
    stop_causes: FxHashMap<u64, Cause>,
}

impl Channels {
    pub fn openings_of(&self, name: &str) -> u64 {
        self.openings.get(name).copied().unwrap_or(0)
    }

    pub fn inspect(&self, has_message: &FxHashSet<u64>, inspector: &mut Inspector<'_>) {
        for channel in self.open.values().filter(|it| it.has_wildcards() && !it.label.is_service())
        {
            let awaited = if has_message.contains(&channel.context) {
                Awaited::ItsOwnTask
            } else {
                Awaited::AnyRank
            };
            for (_, turn) in channel.lock().wildcards.iter() {
                inspector(&mut turn.activity, &|| channel.describe(), awaited);
            }
        }
    }
}

impl Communicator {
    fn entry(&self, state: &mut State, label: &Label, context: u64) -> Arc<Channel> {
        let new = || Channel::new(label.clone(), context, self.peers.owner);
        state.channels.open.entry(context).or_insert_with(new).clone()
    }

    /// The next channel called `name`.
    pub fn open_channel(&self, name: &str) -> Result<Arc<Channel>, Cause> {
        let (channel, is_closing) = self.try_with(|state| {
            let openings = state.channels.openings.entry(name.to_owned()).or_default();
            let label = Label { group: self.context, name: name.to_owned(), opening: *openings };
            *openings += 1;
            Ok((self.entry(state, &label, label.context()), state.is_closing))
        })?;
        if is_closing {
            self.close_receiver(&channel);
        }
        Ok(channel)
    }

    /// The channel that a peer speaks of. If this rank has closed it, the cause to give.
    fn find_or_expect(
        &self,
        state: &mut State,
        label: &Label,
    ) -> Result<Arc<Channel>, Option<Cause>> {
        let (context, own) = (label.context(), self.peers.rank);
        let mailbox = if label.is_replies() { label.partner().context() } else { context };
        if state.channels.retired.contains(&mailbox) {
            let stop_cause = state.channels.stop_causes.get(&mailbox).cloned();
            return Err(stop_cause.or_else(|| Some(self.stop_cause(&label.name))));
        }
        let is_to_come = match label.is_service() {
            true => label.is_mailbox_of(own) || label.partner().is_mailbox_of(own),
            false => label.opening >= state.channels.openings_of(&label.name),
        };
        if is_to_come {
            Ok(self.entry(state, label, context))
        } else {
            state.channels.open.get(&context).cloned().ok_or_else(|| self.reopened(state, label))
        }
    }

    /// Accepts `peer` as a sender, or gives the cause of its refusal.
    pub fn on_open(
        &self,
        peer: usize,
        label: &Label,
        signature: Signature,
    ) -> Result<(), Option<Cause>> {
        let accept = |state: &mut State| {
            // An actor's last reply to its own rank may arrive after it has been retired.
            let replies =
                state.channels.open.get(&label.context()).filter(|_| label.is_replies()).cloned();
            let channel = replies.map_or_else(|| self.find_or_expect(state, label), Ok)?;
            let mut locked = self.peers.lock(peer);
            let (queues, out) =
                locked.matching.open(&channel).ok_or_else(|| channel.lock().stop_cause.clone())?;
            let mut shared = channel.lock();
            let will_be_read = !state.is_closing || shared.is_served || label.is_replies();
            if !will_be_read || !shared.has_receiver || shared.is_sealed {
                return Err(self.reopened(state, label).or(shared.stop_cause.clone()));
            }
            if queues.receiving.signature.replace(signature).is_none() {
                shared.sources.push(peer);
            }
            drop(shared);
            if label.is_mailbox() {
                // Under the peer's lock, so that no later refusal comes before it.
                out.tell(&Control::Accepted {
                    context: channel.context,
                    is_bounded: channel.is_bounded(),
                });
                // The caller may have known an earlier actor of that name, and now expects nothing of it.
                queues.receiving.is_closed = false;
                if let Some(sending) = channel.partner.and_then(|it| locked.matching.sending(it)) {
                    (sending.is_closed, sending.wants_end) = (false, false);
                    (sending.is_introduced, sending.rejected) = (false, None);
                }
            }
            Ok(())
        };
        self.if_open(accept).unwrap_or(Err(None))
    }

    /// Has `peer` told when the senders are gone. If they are already, gives the cause.
    pub fn on_subscribe(
        &self,
        peer: usize,
        label: &Label,
        wants_relay: bool,
    ) -> Result<(), Option<Cause>> {
        let accept = |state: &mut State| {
            let channel = self.find_or_expect(state, label);
            if let Ok(channel) = &channel
                && wants_relay
                && channel.lock().has_receiver
            {
                state.channels.closures.entry(channel.context).or_default().add_listener(peer);
                self.advance_closure(state, channel);
                return Ok(());
            }
            let mut locked = self.peers.lock(peer);
            channel.iter().for_each(|channel| _ = locked.matching.open(channel));
            match locked.matching.find(label.context()) {
                // The replies of an actor that has stopped may still be on their way.
                Some((Queues { sending, .. }, _))
                    if !sending.is_closed || !sending.sends.is_empty() =>
                {
                    sending.wants_end = true
                }
                _ => {
                    return Err(self.reopened(state, label).or(channel?.lock().stop_cause.clone()));
                }
            }
            Ok(())
        };
        self.if_open(accept).unwrap_or(Err(None))
    }

    /// Sends that are pending fail, but for an actor's replies.
    pub fn close_senders(&self, channel: &Arc<Channel>) {
        self.with(|state| self.note_closed(state, channel, |shared| shared.has_senders = false));
        self.end_sends(channel, channel.label.is_replies());
    }

    pub fn close_receiver(&self, channel: &Arc<Channel>) {
        self.with(|state| self.note_closed(state, channel, |shared| shared.has_receiver = false));
        self.end_receives(channel);
    }

    fn note_closed(&self, state: &mut State, channel: &Arc<Channel>, close: fn(&mut ChannelState)) {
        let mut shared = channel.lock();
        close(&mut shared);
        shared.stop_cause = self.reopened(state, &channel.label).or(shared.stop_cause.take());
        let is_over = !shared.has_senders && !shared.has_receiver && !channel.label.is_service();
        drop(shared);
        self.advance_closure(state, channel);
        if is_over {
            state.channels.open.remove(&channel.context);
            state.channels.closures.remove(&channel.context);
        }
    }

    fn peers_of(channel: &Channel, change: impl FnOnce(&mut ChannelState)) -> Vec<usize> {
        let mut shared = channel.lock();
        change(&mut shared);
        shared.peers.clone()
    }

    fn end_sends(&self, channel: &Channel, finish: bool) {
        for peer in Self::peers_of(channel, |shared| shared.has_senders = false) {
            self.peers.lock(peer).matching.close_sending(channel.context, finish);
        }
    }

    fn end_receives(&self, channel: &Channel) {
        for peer in Self::peers_of(channel, |shared| shared.has_receiver = false) {
            self.peers.lock(peer).matching.close_receiving(channel.context);
        }
        channel.wake_wildcards().into_iter().for_each(Waker::wake);
    }

    pub(super) fn close_channels(&self, channels: Channels) {
        for channel in channels.open.values() {
            self.end_sends(channel, false);
            self.end_receives(channel);
        }
        for (context, mut closure) in channels.closures {
            closure.tell_listeners(&self.peers, context, false);
        }
    }

    fn channels(&self) -> Vec<Arc<Channel>> {
        self.with(|state| state.channels.open.values().cloned().collect())
    }

    /// For an event that ends every wait on the group's channels.
    pub fn wake_channels(&self) {
        for channel in self.channels() {
            for peer in Self::peers_of(&channel, |_| {}) {
                if let Some((queues, out)) = self.peers.lock(peer).matching.find(channel.context) {
                    queues.wake_all(out);
                }
            }
            channel.wake_wildcards().into_iter().for_each(Waker::wake);
        }
    }

    /// Closes the receivers, and seals this rank's mailboxes.
    pub fn stop_receiving(&self) {
        for channel in self.channels() {
            if !channel.label.is_service() {
                self.close_receiver(&channel);
            } else if channel.label.is_mailbox_of(self.peers.rank) {
                self.seal(&channel, &self.peers.closed_here());
            }
        }
    }

    /// A handle to the actor `name` of the world rank `owner`: its mailbox and its replies.
    pub fn find_service(&self, owner: usize, name: &str) -> Result<[Arc<Channel>; 2], Cause> {
        let mailbox = Label {
            group: self.context,
            name: name.to_owned(),
            opening: Label::FIRST_SERVICE + 2 * owner as u64,
        };
        let labels = [mailbox.clone(), mailbox.partner()].map(|label| (label.context(), label));
        self.try_with(|state| {
            state.channels.services.entry(labels[0].0).or_default().0 += 1;
            Ok(labels.map(|(context, label)| self.entry(state, &label, context)))
        })
    }

    /// Takes a mailbox's name for this rank, if it is free. Returns the actor's incarnation.
    pub fn serve(&self, mailbox: &Channel, replies: &Channel, capacity: usize) -> Option<u64> {
        let claim = |State { channels, .. }: &mut State| {
            if channels.retired.remove(&mailbox.context) {
                channels.stop_causes.remove(&mailbox.context);
                channels.services.entry(mailbox.context).or_default().1 = false;
                [mailbox, replies].into_iter().for_each(|channel| channel.lock().reopen());
            }
            let mut shared = mailbox.lock();
            if mem::replace(&mut shared.is_served, true) {
                return None;
            }
            shared.incarnation += 1;
            mailbox.capacity.store(capacity, Relaxed);
            Some((shared.incarnation, shared.sources.clone()))
        };
        // In a closed group, the mailbox only ends.
        let (incarnation, sources) = self.if_open(claim).unwrap_or(Some(Default::default()))?;
        for peer in sources.into_iter().filter(|_| mailbox.is_bounded()) {
            self.peers
                .tell(peer, &Control::Accepted { context: mailbox.context, is_bounded: true });
        }
        Some(incarnation)
    }

    /// The names under which this rank has been called, and does not serve.
    pub fn unserved(&self) -> Vec<String> {
        let is_unserved = |channel: &Arc<Channel>| {
            let shared = channel.lock();
            channel.label.is_mailbox_of(self.peers.rank)
                && !shared.is_served
                && !shared.sources.is_empty()
        };
        self.channels().into_iter().filter(is_unserved).map(|it| it.label.name.clone()).collect()
    }

    /// What the callers of this rank's actor hear once it has stopped in the usual way.
    pub fn stop_cause(&self, name: &str) -> Cause {
        let own = self.peers.rank;
        let message =
            format!("the actor {name:?} of {} has stopped", self.peers.roster.describe(own));
        Cause::new(ErrorKind::Closed, own, message)
    }

    pub fn seal(&self, mailbox: &Channel, cause: &Cause) {
        let mut shared = mailbox.lock();
        if !shared.has_receiver || mem::replace(&mut shared.is_sealed, true) {
            return;
        }
        let cause = Some(shared.stop_cause.get_or_insert_with(|| cause.clone()).clone());
        let (refusal, sources) =
            (Control::Reject { context: mailbox.context, cause }, shared.sources.clone());
        drop(shared);
        let refuse = |peer| {
            let mut locked = self.peers.lock(peer);
            locked.matching.out.tell(&refusal);
            (peer, locked.sync())
        };
        let last_syncs = sources.into_iter().map(refuse).collect();
        mailbox.lock().last_syncs = Some(last_syncs);
        mailbox.wake_wildcards().into_iter().for_each(Waker::wake);
    }

    /// Throws away what a mailbox of this rank holds, and keeps only that it has stopped.
    pub fn retire(&self, mailbox: &Arc<Channel>) {
        let stop_cause = mailbox
            .lock()
            .stop_cause
            .clone()
            .filter(|it| *it != self.stop_cause(&mailbox.label.name));
        self.close_receiver(mailbox);
        self.update_service(mailbox, 0, true);
        // Last, since it frees the name.
        self.with(|state| {
            state.channels.retired.insert(mailbox.context);
            state.channels.stop_causes.extend(stop_cause.map(|cause| (mailbox.context, cause)));
        });
    }

    /// Notes that so many handles to an actor were `dropped`, or that it `has_stopped`.
    ///
    /// Without a handle its channels are forgotten, unless messages may still pass through them.
    pub fn update_service(&self, mailbox: &Channel, dropped: usize, has_stopped: bool) {
        let forgotten = self.with(|State { channels, .. }| {
            let (handles, is_over) = channels.services.get_mut(&mailbox.context)?;
            (*handles, *is_over) = (*handles - dropped, *is_over || has_stopped);
            let contexts = [mailbox.context, mailbox.partner?];
            let is_unused =
                |context| channels.open.get(context).is_none_or(|it| it.lock().peers.is_empty());
            if *handles > 0 || !(*is_over || contexts.iter().all(is_unused)) {
                return None;
            }
            channels.services.remove(&mailbox.context);
            Some(contexts.map(|context| channels.open.remove(&context)))
        });
        for channel in forgotten.into_iter().flatten().flatten() {
            self.end_sends(&channel, true);
            self.end_receives(&channel);
        }
    }
}
