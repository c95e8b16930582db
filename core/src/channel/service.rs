//! The two channels behind an actor: requests from any member, and tagged replies to each.
//!
//! Unlike other channels these are found by name and owner, as often as anyone likes, and they
//! close only when the owner retires them or the group closes.

use std::sync::Arc;

use super::{
    Endpoint, RawReceiver, RawSender, check_name,
    state::{Channel, Message, Turn},
    table::Channels,
};
use crate::{
    codec::Signature,
    engine::{
        State,
        links::Links,
        parked::Key,
        survey::Activity,
        waiter::{Patience, Step},
    },
    error::{Cause, Result, invalid},
    frame::{Control, Label},
    group::{Group, Site, table::closed_here},
};

/// One member's named service, as any member holds it.
pub struct Service {
    /// The member that serves.
    pub owner: usize,
    /// Sends to the owner.
    pub requests: RawSender,
    /// On the owner, receives the requests.
    pub mailbox: RawReceiver,
    /// On the owner, sends a reply. Its first eight bytes are its tag.
    pub replies: RawSender,
}

/// Lists a wait for a reply among the pending calls, for stall warnings.
struct Listed<'a> {
    endpoint: &'a Endpoint,
    ticket: Option<u64>,
}

impl<'a> Listed<'a> {
    fn new(endpoint: &'a Endpoint, peer: usize, site: Site) -> Self {
        let mut state = endpoint.group.engine.lock();
        Self {
            endpoint,
            ticket: state.queue_receive(endpoint.route, Some(peer), Activity::new("ask", site)),
        }
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        let mut state = self.endpoint.group.engine.lock();
        if let Some(channel) = state.channels.by_route.get_mut(&self.endpoint.route) {
            channel.receives.retain(|turn: &Turn| Some(turn.ticket) != self.ticket);
        }
    }
}

fn assemble(message: &mut Message) -> Vec<u8> {
    if message.pieces.len() == 1 {
        return std::mem::take(&mut message.pieces[0].bytes);
    }
    let mut bytes = vec![0; message.len];
    for piece in &message.pieces {
        bytes[piece.offset as usize..piece.end() as usize].copy_from_slice(&piece.bytes);
    }
    bytes
}

impl Channels {
    /// Throws away the whole replies that nobody waits for any more.
    pub(super) fn drop_forgone(&mut self, links: &mut Links, route: u64, peer: usize) {
        let Some(lane) = self.lane(route, peer) else { return };
        let mut dropped = Vec::new();
        lane.forgone.retain(|&tag| {
            let found = lane.queue.iter().position(|message| message.has_tag(tag));
            dropped.extend(found.and_then(|index| lane.queue.remove(index)));
            found.is_none()
        });
        self.release(links, peer, dropped);
    }
}

impl Service {
    /// Finds the service. This is local, and the owner need not have begun to serve.
    pub fn find(group: &Arc<Group>, owner: usize, name: &str) -> Result<Self> {
        check_name(name)?;
        let peer = group.check_rank(owner)? as u64;
        let mut state = group.engine.lock();
        if state.groups.get(group.route).is_none() {
            return Err(group.error(closed_here(&state.links)));
        }
        let [requests, replies] = [0, 1].map(|direction| {
            let opening = Label::FIRST_SERVICE + 2 * peer + direction;
            let label = Label { group: group.route, name: name.to_owned(), opening };
            let route = label.route();
            state
                .channels
                .by_route
                .entry(route)
                .or_insert_with(|| Channel::new(&label))
                .holds_replies = direction == 1;
            Endpoint::new(group, label, Signature::of_serde::<()>())
        });
        Ok(Self {
            owner,
            requests: requests.sender(),
            mailbox: RawReceiver(requests),
            replies: replies.sender(),
        })
    }

    /// Takes the name for this rank, which can be done once.
    pub fn serve(group: &Arc<Group>, name: &str) -> Result<Self> {
        let service = Self::find(group, group.rank(), name)?;
        let mut state = group.engine.lock();
        let channel = state.channels.by_route.get_mut(&service.requests.0.route);
        if channel.is_some_and(|channel| std::mem::replace(&mut channel.served, true)) {
            return Err(invalid(format!(
                "this rank has already spawned an actor called {name:?} in this group. \
                 References find actors by name, so choose another"
            )));
        }
        drop(state);
        Ok(service)
    }

    /// The names under which this rank has been called, and does not serve.
    pub fn unserved(group: &Group) -> Vec<String> {
        let state = group.engine.lock();
        let mailboxes = state.channels.by_route.values().filter(|channel| {
            channel.group == group.route && channel.is_mailbox_of(state.links.rank)
        });
        let called = mailboxes.filter(|mailbox| !mailbox.served && !mailbox.sources.is_empty());
        called.map(|mailbox| mailbox.name.clone()).collect()
    }

    /// Fails the future requests with `cause`. The mailbox gives out the others, and then that cause.
    pub fn seal(&self, cause: &Cause) {
        let State { links, channels, parked, .. } = &mut *self.requests.group().engine.lock();
        channels.seal(links, parked, self.requests.0.route, cause);
    }

    /// Seals the mailbox, and fails the waits for replies that were not sent. The first cause holds.
    pub fn stop_replying(&self, cause: &Cause) {
        self.seal(cause);
        let State { links, channels, .. } = &mut *self.requests.group().engine.lock();
        if let Some(channel) = channels.by_route.get_mut(&self.replies.0.route) {
            channel.epitaph.get_or_insert_with(|| cause.clone());
        }
        channels.close_senders(links, self.replies.0.route);
    }

    /// Also throws away what the mailbox holds.
    pub fn retire(&self, cause: &Cause) {
        self.stop_replying(cause);
        let State { links, channels, .. } = &mut *self.requests.group().engine.lock();
        channels.close_receiver(links, self.requests.0.route);
    }

    /// Whether a call that begins now is to fail when a member calls `shrink`, or has called it.
    ///
    /// That is only to make this rank call it too.
    pub fn is_revocable(&self) -> Result<bool> {
        let group = self.requests.group();
        let state = group.engine.lock();
        let (is_revocable, revocation) =
            (!state.groups.has_shrunk(group.route), state.groups.revocation(group.route));
        drop(state);
        match revocation.filter(|_| is_revocable) {
            Some(cause) => Err(self.requests.0.failure("ask", cause)),
            None => Ok(is_revocable),
        }
    }

    /// Makes sure that a refusal which the owner has issued is known here.
    ///
    /// The first call takes a round trip. Later ones only look at the link.
    pub async fn catch_up(&self) {
        let endpoint = &*self.requests.0;
        let peer = endpoint.group.members()[self.owner];
        let mut asked = false;
        let catching_up = endpoint.group.engine.wait(|state, _| {
            state.links.attend(peer);
            state.drain(peer, Patience::Patient);
            let State { links, channels, .. } = state;
            let Some(channel) = channels.by_route.get_mut(&endpoint.route) else {
                return Step::Done(());
            };
            let lane = channel.outgoing.or_default(peer);
            endpoint.introduce(lane, links, peer);
            if lane.acknowledged || links.gone(peer).is_some() {
                return Step::Done(());
            }
            if links.link(peer).is_none() {
                return Step::Blocked(Key::Room { peer });
            }
            if !std::mem::replace(&mut asked, true) {
                links.sync_with(peer);
            }
            lane.acknowledged = links.is_synced(peer);
            if lane.acknowledged { Step::Done(()) } else { Step::Blocked(Key::Delivery) }
        });
        catching_up.await;
    }

    /// Has the reply with this `tag` thrown away, now or when it comes.
    pub fn forgo_reply(&self, tag: u64) {
        let (route, group) = (self.replies.0.route, self.replies.group());
        let peer = group.members()[self.owner];
        let state = &mut *group.engine.lock();
        if let Some(channel) = state.channels.by_route.get_mut(&route) {
            channel.incoming.or_default(peer).forgone.push(tag);
            state.channels.drop_forgone(&mut state.links, route, peer);
        }
    }

    /// Takes the owner's reply with this `tag`, whole. Such waits do not hold each other up.
    ///
    /// If it `is_revocable`, a `shrink` ends it, but only by taking the request back unserved.
    pub async fn reply(&self, tag: u64, site: Site, mut is_revocable: bool) -> Result<Vec<u8>> {
        let endpoint = &*self.replies.0;
        let (route, peer) = (endpoint.route, endpoint.group.members()[self.owner]);
        let (_listed, start) =
            (Listed::new(endpoint, peer, site), endpoint.group.engine.stopwatch());
        let waiting = endpoint.group.engine.wait(|state, patience| {
            let State { links, channels, groups, .. } = state;
            let Some(channel) = channels.by_route.get_mut(&route) else {
                return Step::Done(Err(closed_here(links)));
            };
            let lane = channel.incoming.or_default(peer);
            let found = lane.queue.iter().position(|message| message.has_tag(tag));
            if let Some(mut message) = found.and_then(|index| lane.queue.remove(index)) {
                let bytes = assemble(&mut message);
                channels.release(links, peer, [message]);
                return Step::Done(Ok(bytes));
            }
            if lane.queue.iter().all(Message::is_complete)
                && let Some(cause) = lane.ended.as_deref().or_else(|| links.gone(peer))
            {
                return Step::Done(Err(cause.clone()));
            }
            if let Some(cause) = groups.revocation(endpoint.group.route) {
                if lane.withdrawn.extract_if(.., |known| *known == tag).count() > 0 {
                    return Step::Done(Err(cause));
                }
                if std::mem::take(&mut is_revocable) {
                    let requests = self.requests.0.route;
                    links.tell(peer, &Control::Withdraw { route: requests, tag, replies: route });
                }
            }
            endpoint.ask_for_closure(channel, links, Some(peer));
            // A reply is never taken in place, so its offer need not wait for a tick.
            channels.accept_offers(links, Some(peer), true);
            if state.attend(peer, patience) {
                Step::Moved
            } else {
                Step::Blocked(Key::Inbox { route })
            }
        });
        let reply = waiting.await.map_err(|cause| endpoint.failure("ask", cause));
        endpoint.group.engine.record(start, endpoint.group.route, "ask", site);
        reply
    }
}
