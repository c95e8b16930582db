//! Ending an actor's mailbox without losing a request that its sender takes for delivered.
//!
//! A mailbox is first *sealed*: its senders are refused, and each is asked for a `Synced`. All that
//! a sender had completed has arrived by then, so the mailbox ends once it has given those out.

use super::{state::Channel, table::Channels};
use crate::{
    engine::{
        State,
        links::Links,
        parked::{Key, Parked},
    },
    error::Cause,
    frame::{Control, Label},
    group::table::closed_here,
};

impl Channel {
    /// Whether it is a mailbox of the world rank `rank`.
    pub fn is_mailbox_of(&self, rank: usize) -> bool {
        self.opening == Label::FIRST_SERVICE + 2 * rank as u64
    }

    /// Why a sealed mailbox ends, once it has nothing more to give.
    pub fn end_of_mailbox(&mut self, links: &Links) -> Option<Cause> {
        let unconfirmed = self.sealed.as_mut()?;
        unconfirmed.retain(|&peer| !links.is_synced(peer));
        // The sender of an unfinished message has been refused.
        let mut first_messages = self.incoming.values().filter_map(|lane| lane.queue.front());
        let is_over = unconfirmed.is_empty() && !first_messages.any(|first| first.is_complete());
        self.epitaph.clone().filter(|_| is_over)
    }
}

impl Channels {
    pub(super) fn seal(
        &mut self,
        links: &mut Links,
        parked: &mut Parked,
        route: u64,
        cause: &Cause,
    ) {
        let Some(channel) = self.by_route.get_mut(&route) else { return };
        if channel.sealed.is_some() || channel.receiver_gone {
            return;
        }
        let cause = channel.epitaph.get_or_insert_with(|| cause.clone());
        for &peer in &channel.sources {
            links.tell(peer, &Control::Reject { route, cause: Some(cause.clone()) });
            links.sync_with(peer);
        }
        channel.sealed = Some(channel.sources.clone());
        self.sealed.push(route);
        parked.wake(Key::Inbox { route });
    }

    /// A `Synced` has come.
    pub fn wake_sealed(&mut self, parked: &mut Parked) {
        self.sealed.retain(|route| self.by_route.get(route).is_some_and(|it| !it.receiver_gone));
        self.sealed.iter().for_each(|&route| parked.wake(Key::Inbox { route }));
    }

    /// Takes a request out of a mailbox. Returns whether it was still waiting there.
    pub fn withdraw(&mut self, links: &mut Links, route: u64, peer: usize, tag: u64) -> bool {
        let request = self.lane(route, peer).and_then(|lane| {
            let index = lane.queue.iter().position(|it| !it.claimed && it.has_tag(tag))?;
            lane.queue.remove(index)
        });
        let was_waiting = request.is_some();
        self.release(links, peer, request);
        was_waiting
    }

    pub fn on_withdrawn(&mut self, parked: &mut Parked, route: u64, peer: usize, tag: u64) {
        if let Some(channel) = self.by_route.get_mut(&route) {
            channel.incoming.or_default(peer).withdrawn.push(tag);
            parked.wake(Key::Inbox { route });
        }
    }
}

impl State {
    /// Closes the receivers of one group, or of all, and seals this rank's mailboxes there.
    pub fn stop_receiving(&mut self, group: Option<u64>) {
        let Self { links, channels, parked, .. } = self;
        let chosen =
            channels.by_route.iter().filter(|(_, it)| group.is_none_or(|id| it.group == id));
        let chosen: Vec<_> = chosen
            .map(|(&route, it)| (route, it.is_service(), it.is_mailbox_of(links.rank)))
            .collect();
        let cause = closed_here(links);
        for (route, is_service, is_own_mailbox) in chosen {
            if !is_service {
                channels.close_receiver(links, route);
            } else if is_own_mailbox {
                channels.seal(links, parked, route, &cause);
            }
        }
        parked.wake_all();
    }
}
