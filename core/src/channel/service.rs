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
    frame::Label,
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

fn has_tag(message: &Message, tag: u64) -> bool {
    // A socket may have cut the tag in two.
    let byte_at = |offset| {
        let piece =
            message.pieces.iter().find(|piece| (piece.offset..piece.end()).contains(&offset))?;
        Some(piece.bytes[(offset - piece.offset) as usize])
    };
    message.is_complete()
        && (0..).zip(tag.to_le_bytes()).all(|(offset, byte)| byte_at(offset) == Some(byte))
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
            let found = lane.queue.iter().position(|message| has_tag(message, tag));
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
            let signature = Signature { fingerprint: 0, description: String::new() };
            Arc::new(Endpoint { group: group.clone(), label, route, signature })
        });
        let (mailbox, replies) = (RawReceiver(requests.clone()), RawSender(replies));
        Ok(Self { owner, requests: RawSender(requests), mailbox, replies })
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

    /// Fails the queued and future requests with `cause`. Replies can still be sent.
    pub fn refuse_requests(&self, cause: &Cause) {
        let state = &mut *self.requests.group().engine.lock();
        for route in [self.requests.0.route, self.replies.0.route] {
            if let Some(channel) = state.channels.by_route.get_mut(&route) {
                channel.epitaph.get_or_insert_with(|| cause.clone());
            }
        }
        state.channels.close_receiver(&mut state.links, self.requests.0.route);
    }

    /// Also fails the waits for replies that were not sent. The first cause given holds.
    pub fn retire(&self, cause: &Cause) {
        self.refuse_requests(cause);
        let state = &mut *self.requests.group().engine.lock();
        state.channels.close_senders(&mut state.links, self.replies.0.route);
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
    pub async fn reply(&self, tag: u64, site: Site) -> Result<Vec<u8>> {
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
            let found = lane.queue.iter().position(|message| has_tag(message, tag));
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
                return Step::Done(Err(cause));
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
