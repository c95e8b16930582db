//! All of a rank's channels: opening and closing them, and granting room in the buffer.

use super::{
    credit::Credit,
    state::{Channel, Message, Stage},
};
use crate::{
    codec::Signature,
    engine::{
        links::Links,
        parked::{Key, Parked},
    },
    error::{Cause, ErrorKind},
    frame::{Control, Kind, Label},
    group::table::Groups,
    keyed::Keyed,
};

pub(crate) struct Channels {
    pub(super) by_route: Keyed<u64, Channel>,
    pub(super) credit: Credit,
    /// Offers that may have had no answer yet, oldest first.
    pub(super) offers: Vec<Offer>,
    /// Per peer, the last message that began, since a frame may be looked at more than once.
    pub(super) last_begun: Vec<Option<(u64, u64)>>,
    /// The peers that went without leaving.
    pub(super) failed: Vec<usize>,
    /// The routes of the mailboxes that are being drained.
    pub(super) sealed: Vec<u64>,
}

pub(super) struct Offer {
    pub peer: usize,
    pub route: u64,
    pub sequence: u64,
}

fn epitaph(channel: Option<&mut Channel>) -> Option<Cause> {
    channel?.epitaph.clone()
}

fn or_dropped(cause: Option<Cause>, links: &Links, peer: usize, half: &str) -> Box<Cause> {
    Box::new(cause.unwrap_or_else(|| {
        let message =
            format!("{} has dropped its {half}, or closed the group", links.roster.describe(peer));
        Cause::new(ErrorKind::Closed, peer, message)
    }))
}

impl Channels {
    pub fn new(buffer: usize, ranks: usize) -> Self {
        Self {
            by_route: Keyed::default(),
            credit: Credit::new(buffer, ranks),
            offers: Vec::new(),
            last_begun: vec![None; ranks],
            failed: Vec::new(),
            sealed: Vec::new(),
        }
    }

    #[inline(always)]
    pub(super) fn top_up(&mut self, links: &mut Links, peer: usize) {
        if links.gone(peer).is_none()
            && let Some(amount) = self.credit.top_up(peer)
        {
            links.notify(peer, Kind::Credit, 0, 0, amount as u64);
        }
    }

    pub fn on_connected(&mut self, links: &mut Links, peer: usize) {
        self.top_up(links, peer);
    }

    /// Gives back the room of messages that were received or thrown away.
    pub(super) fn release(
        &mut self,
        links: &mut Links,
        peer: usize,
        messages: impl IntoIterator<Item = Message>,
    ) {
        for message in messages.into_iter().filter(|message| message.charged) {
            self.credit.release(message.len);
        }
        self.accept_offers(links, None, false);
        self.top_up(links, peer);
    }

    /// Grants the offers, from `peer` or from anyone, that fit in the buffer.
    ///
    /// An offer that a pending receive could take in place is left to it, unless that receive is
    /// `overdue`. Returns whether any was granted.
    #[inline]
    pub fn accept_offers(&mut self, links: &mut Links, peer: Option<usize>, overdue: bool) -> bool {
        !self.offers.is_empty() && self.grant_what_fits(links, peer, overdue)
    }

    /// Grants what fits, at a tick. A receive is overdue if nobody has polled its link since the last.
    pub fn review_offers(&mut self, links: &mut Links) {
        let mut unattended: Vec<_> = self.offers.iter().map(|offer| offer.peer).collect();
        unattended.retain(|&peer| !links.is_attended(peer));
        for peer in unattended {
            self.accept_offers(links, Some(peer), true);
        }
        self.accept_offers(links, None, false);
    }

    fn grant_what_fits(&mut self, links: &mut Links, only: Option<usize>, overdue: bool) -> bool {
        let mut granted = false;
        self.offers.retain(|&Offer { peer, route, sequence }| {
            let Some(channel) = self.by_route.get_mut(&route) else { return false };
            let (awaited, asked_for) =
                (channel.next_receive(peer).is_some(), channel.holds_replies);
            let Some(lane) = channel.incoming.get_mut(&peer) else { return false };
            let Some(index) = lane.position(sequence) else { return false };
            let message = &mut lane.queue[index];
            if !matches!(message.stage, Stage::Offered(_)) {
                return false;
            }
            if only.is_some_and(|only| only != peer)
                || !(asked_for || self.credit.fits(message.len))
            {
                return true;
            }
            let grace = message.fetching.as_mut().map(|fetching| &mut fetching.grace);
            let is_busy =
                grace.filter(|grace| **grace > 0).map(|grace| *grace -= u32::from(overdue));
            if awaited && index == 0 && (!overdue || is_busy.is_some()) {
                // That receive may end with another message, or never be polled again.
                links.want_tick();
                return true;
            }
            self.credit.charge(message.len);
            (message.stage, message.charged) = (Stage::Flowing, true);
            links.notify(peer, Kind::Grant, route, sequence, 0);
            granted = true;
            false
        });
        granted
    }

    /// The channel that a peer speaks of, unless this rank has closed it or its group.
    fn find_or_expect(&mut self, groups: &mut Groups, label: &Label) -> Option<&mut Channel> {
        let opened = groups.get(label.group)?.openings.get(&label.name).copied().unwrap_or(0);
        if label.opening < opened {
            return self.by_route.get_mut(&label.route());
        }
        Some(self.by_route.entry(label.route()).or_insert_with(|| Channel::new(label)))
    }

    pub fn on_open(
        &mut self,
        links: &mut Links,
        groups: &mut Groups,
        peer: usize,
        label: &Label,
        signature: Signature,
    ) {
        let is_closing = groups.get(label.group).is_some_and(|group| group.is_closing);
        let takes_senders = |channel: &Channel| {
            let will_be_read = !is_closing || channel.served || channel.holds_replies;
            will_be_read && !channel.receiver_gone && channel.sealed.is_none()
        };
        match self.find_or_expect(groups, label) {
            Some(channel) if takes_senders(channel) => {
                if channel.incoming.or_default(peer).signature.replace(signature).is_none() {
                    channel.sources.push(peer);
                }
            }
            gone => {
                links.tell(peer, &Control::Reject { route: label.route(), cause: epitaph(gone) })
            }
        }
    }

    pub fn on_watch(&mut self, links: &mut Links, groups: &mut Groups, peer: usize, label: &Label) {
        match self.find_or_expect(groups, label) {
            Some(channel) if !channel.senders_gone => channel.watchers.push(peer),
            gone => links.tell(peer, &Control::End { route: label.route(), cause: epitaph(gone) }),
        }
    }

    pub fn on_end(
        &mut self,
        links: &Links,
        parked: &mut Parked,
        peer: usize,
        route: u64,
        cause: Option<Cause>,
    ) {
        if let Some(channel) = self.by_route.get_mut(&route) {
            channel.incoming.or_default(peer).ended =
                Some(or_dropped(cause, links, peer, "senders"));
            parked.wake(Key::Inbox { route });
        }
    }

    pub fn on_reject(
        &mut self,
        links: &Links,
        parked: &mut Parked,
        peer: usize,
        route: u64,
        cause: Option<Cause>,
    ) {
        if let Some(channel) = self.by_route.get_mut(&route) {
            channel.outgoing.or_default(peer).rejected =
                Some(or_dropped(cause, links, peer, "receiver"));
            parked.wake(Key::Outbox { route, peer });
        }
    }

    /// Drops what `peer` will now never finish. Its whole messages stay.
    pub fn on_gone(&mut self, links: &mut Links, peer: usize) {
        if links.gone(peer).is_some_and(|cause| cause.kind != ErrorKind::Closed) {
            self.failed.push(peer);
        }
        let lanes =
            self.by_route.values_mut().filter_map(|channel| channel.incoming.get_mut(&peer));
        let mut unfinished = Vec::new();
        for lane in lanes {
            let whole = lane.queue.iter().take_while(|message| message.is_complete()).count();
            unfinished.extend(lane.queue.drain(whole..));
        }
        self.credit.forget(peer);
        self.release(links, peer, unfinished);
    }

    pub(super) fn close_senders(&mut self, links: &mut Links, route: u64) {
        let Some(channel) = self.by_route.get_mut(&route) else { return };
        channel.senders_gone = true;
        for (peer, lane) in channel.outgoing.drain(..) {
            if let Some(sequence) = lane.in_flight {
                links.notify(peer, Kind::Abort, route, sequence, 0);
            }
        }
        for peer in channel.watchers.drain(..) {
            links.tell(peer, &Control::End { route, cause: channel.epitaph.clone() });
        }
        if channel.receiver_gone {
            self.by_route.remove(&route);
        }
    }

    pub(super) fn close_receiver(&mut self, links: &mut Links, route: u64) {
        let Some(channel) = self.by_route.get_mut(&route) else { return };
        channel.receiver_gone = true;
        let (lanes, cause) = (std::mem::take(&mut *channel.incoming), channel.epitaph.clone());
        if channel.senders_gone {
            self.by_route.remove(&route);
        }
        for (peer, lane) in lanes.into_iter().filter(|(_, lane)| lane.signature.is_some()) {
            links.tell(peer, &Control::Reject { route, cause: cause.clone() });
            self.release(links, peer, lane.queue);
        }
    }

    pub fn close_group(&mut self, links: &mut Links, group: u64) {
        let of_group = self.by_route.iter().filter(|(_, channel)| channel.group == group);
        for route in of_group.map(|(&route, _)| route).collect::<Vec<_>>() {
            self.close_senders(links, route);
            self.close_receiver(links, route);
        }
    }
}
