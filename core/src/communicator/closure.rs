//! Finding out that no other member has senders on a channel, without a link to each.
//!
//! A rank asks only the next member round the ring. Once that one's senders are gone, it relays what
//! it learns of the members after it. If it stops, the asker turns to the first that is unaccounted for.

use std::sync::{
    Arc,
    atomic::Ordering::{Relaxed, Release},
};

use rankwire_base::error::ErrorKind;

use super::{Communicator, State};
use crate::{
    matching::channel::Channel,
    peer::Peers,
    protocol::{Control, Relay},
};

#[derive(Default)]
pub(super) struct EndOfSenders {
    /// How many members after this one have no senders, in a row.
    ended: usize,
    /// How many lie between this one and the member that it is asking.
    asking: usize,
    /// Whether one of them counts only because this rank has lost it. Others may not have.
    has_gap: bool,
    /// The peers to relay to, and what they were told last.
    listeners: Vec<usize>,
    told: Option<Relay>,
}

impl EndOfSenders {
    pub fn add_listener(&mut self, peer: usize) {
        self.listeners.push(peer);
        self.told = None;
    }

    pub fn tell_listeners(&mut self, peers: &Peers, context: u64, continues: bool) {
        let relay =
            if self.has_gap { Relay::default() } else { Relay { ended: self.ended, continues } };
        if self.told.replace(relay) != Some(relay) {
            self.listeners
                .iter()
                .for_each(|&peer| peers.tell(peer, &Control::End { context, cause: None, relay }));
        }
    }
}

impl Communicator {
    /// Has the channel's wildcards woken once the other members' senders are gone.
    pub fn ask_for_closure(&self, channel: &Arc<Channel>) {
        self.with(|state| {
            channel.wants_closure.store(true, Relaxed);
            state.channels.closures.entry(channel.context).or_default();
            self.advance_closure(state, channel);
        });
    }

    /// A peer has said that its senders are gone.
    pub fn on_end(&self, channel: &Arc<Channel>) {
        self.with(|state| self.advance_closure(state, channel));
    }

    pub(super) fn advance_closures(&self, state: &mut State) {
        let channels = &state.channels;
        for channel in
            Vec::from_iter(channels.closures.keys().filter_map(|it| channels.open.get(it).cloned()))
        {
            self.advance_closure(state, &channel);
            state.woken.extend(channel.wake_wildcards());
        }
    }

    pub(super) fn advance_closure(&self, state: &mut State, channel: &Arc<Channel>) {
        let Some(closure) = state.channels.closures.get_mut(&channel.context) else { return };
        let shared = channel.lock();
        let (has_senders, has_receiver) = (shared.has_senders, shared.has_receiver);
        drop(shared);
        let others = state.members.len().saturating_sub(1);
        let is_needed = has_receiver && (!has_senders || channel.wants_closure.load(Relaxed));
        while is_needed && closure.ended < others {
            let mut peer = self
                .peers
                .lock(state.members[(state.rank + 1 + closure.asking) % state.members.len()]);
            let gone = peer.connection.gone().map(|cause| cause.kind);
            let Some((queues, out)) = peer.matching.open(channel) else { break };
            if gone.is_none() && queues.receiving.ended.is_none() {
                queues.subscribe_to_end(true, out);
                break;
            }
            let Relay { ended, continues } = queues.receiving.relay;
            closure.has_gap |= gone.is_some_and(|kind| kind != ErrorKind::Closed);
            closure.ended = others.min(ended.saturating_add(closure.asking + 1)).max(closure.ended);
            if continues && gone.is_none() {
                break;
            }
            closure.asking = closure.ended;
        }
        if is_needed && closure.ended == others {
            channel.others_have_ended.store(true, Release);
            state.woken.extend(channel.wake_wildcards());
        }
        if !has_senders {
            closure.tell_listeners(&self.peers, channel.context, has_receiver);
        }
    }
}
