//! The two channels behind an actor or a window: requests from any member, and tagged replies to each.
//!
//! Unlike other channels these are found by name and owner, as often as anyone likes, and they
//! close only when the owner retires them or the group closes.

use std::{
    future::poll_fn,
    panic::Location,
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Waker},
};

use futures_util::FutureExt;
use rankwire_base::error::{Cause, ErrorKind, Result, invalid};
use rankwire_codec::{Encoded, Signature};
use rankwire_transport_api::{BoxFuture, device::Region};

use super::{Endpoint, RawReceiver, RawSender, check_name};
use crate::{
    activity::{Activity, Deadline, Site},
    attempt::{Hurry, Patience, Step, without_waiting},
    communicator::Communicator,
    group::{Group, Work},
    matching::{
        channel::Turn,
        queues::{Queues, Reply, SendQueue},
    },
    peer::PeerState,
    protocol::Control,
};

/// One member's named service, as any member holds it.
pub struct Service {
    /// The member that serves.
    pub owner: usize,
    /// Sends to the owner.
    pub requests: RawSender,
    /// On the owner, receives the requests.
    pub mailbox: RawReceiver,
    replies: RawSender,
    /// On the owner, which of the actors that have had this name it is for.
    incarnation: u64,
}

/// A reply that this rank expects. Dropping this takes the request back, unless its turn has come.
pub struct Due<'a> {
    service: &'a Service,
    /// The first eight bytes of the reply. It is never 0.
    pub tag: u64,
    activity: Activity,
}

/// A reply on its way. If it is dropped, the progress thread sees it through.
#[derive(Default)]
pub struct Replying(Option<(Arc<Group>, BoxFuture<'static, Result<()>>)>);

impl Service {
    /// Finds the service. This is local, and the owner need not have begun to serve.
    pub fn find(group: &Arc<Group>, owner: usize, name: &str, deadline: Deadline) -> Result<Self> {
        check_name(name)?;
        let channels = group.communicator.find_service(group.check_rank(owner)?, name);
        let endpoint =
            |channel| Endpoint::new(group, channel, Signature::of_serde::<()>(), deadline);
        let [requests, replies] = channels.map_err(|cause| group.error(cause))?.map(endpoint);
        Ok(Self {
            owner,
            requests: requests.sender(),
            mailbox: RawReceiver(requests),
            replies: replies.sender(),
            incarnation: 0,
        })
    }

    /// Takes the name for this rank, until it is retired. The mailbox holds so many bytes, or any.
    pub fn serve(group: &Arc<Group>, name: &str, capacity: Option<usize>) -> Result<Self> {
        let mut service = Self::find(group, group.rank(), name, Deadline::default())?;
        let (mailbox, replies) = (&service.mailbox.channel, &service.replies.channel);
        let served = group.communicator.serve(mailbox, replies, capacity.unwrap_or(usize::MAX));
        service.incarnation = served.ok_or_else(|| invalid(format!(
"this rank has already spawned an actor called {name:?} in this group, and it has not ended. \
 Stop it and await its `stopped`, or choose another name")))?;
        Ok(service)
    }

    /// Whether no later actor has taken the name.
    fn is_current(&self) -> bool {
        self.mailbox.channel.lock().incarnation == self.incarnation
    }

    /// Before a call: forgets that the actor has stopped, since another may have its name by now.
    #[inline]
    pub fn reopen(&self) {
        let (mailbox, replies) = (&*self.requests.0, self.replies.context);
        if !mailbox.channel.is_refused.load(Relaxed) {
            return;
        }
        let queues = &mut mailbox.lock(self.peer()).matching.queues;
        // Calls that are under way must end as the earlier actor says.
        if queues.get(&replies).is_none_or(|it| it.receiving.replies.is_empty())
            && let Some(Queues { sending, .. }) = queues.get_mut(&mailbox.context)
            && sending.sends.is_empty()
            && sending.rejected.is_some()
        {
            *sending = SendQueue {
                awaits_answer: true,
                is_closed: sending.is_closed,
                ..SendQueue::default()
            };
            mailbox.channel.is_refused.store(false, Relaxed);
            if let Some(Queues { receiving, .. }) = queues.get_mut(&replies) {
                (receiving.ended, receiving.subscription) = (None, None);
            }
        }
    }

    /// The names under which this rank has been called, and does not serve.
    pub fn unserved(group: &Group) -> Vec<String> {
        group.communicator.unserved()
    }

    fn communicator(&self) -> &Communicator {
        &self.requests.group().communicator
    }

    fn peer(&self) -> usize {
        self.requests.group().members()[self.owner]
    }

    /// What its callers hear once it has stopped in the usual way.
    pub fn stop_cause(&self) -> Cause {
        self.communicator().stop_cause(self.requests.name())
    }

    /// Fails the future requests with `cause`. The mailbox gives out the others, and then that cause.
    pub fn seal(&self, cause: &Cause) {
        self.communicator().seal(&self.mailbox.channel, cause);
    }

    /// Seals the mailbox, and fails the waits for replies that were not begun. The first cause holds.
    pub fn stop_replying(&self, cause: &Cause) {
        if !self.is_current() {
            return;
        }
        self.seal(cause);
        self.replies.channel.lock().stop_cause.get_or_insert_with(|| cause.clone());
        self.communicator().close_senders(&self.replies.channel);
    }

    /// Also throws away what the mailbox holds, and frees the name. Call it once.
    pub fn retire(&self, cause: &Cause) {
        self.stop_replying(cause);
        self.communicator().retire(&self.mailbox.channel);
    }

    /// On the owner, begins to send a reply. Its first eight bytes are its tag.
    pub fn reply(&self, to: usize, bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Replying {
        let sending = self.replies.send_owned(to, bytes, |bytes| Region::Host(bytes.as_ref()));
        Replying(Some((self.replies.group().clone(), Box::pin(sending))))
    }

    /// Whether a call that begins now is to fail when a member calls `shrink`, or has called it.
    ///
    /// That is only to make this rank call it too.
    pub fn is_revocable(&self) -> Result<bool> {
        match self.communicator().revocation() {
            Some((cause, false)) => Err(self.requests.failure("ask", cause)),
            revocation => Ok(revocation.is_none()),
        }
    }

    /// Makes sure that a refusal which the owner has issued is known here.
    ///
    /// The first call takes a round trip. Later ones only look at the link.
    pub async fn catch_up(&self) -> Result<()> {
        let (endpoint, engine) = (&*self.requests.0, self.requests.engine());
        let activity = engine.activity(&"tell", Location::caller(), endpoint.deadline);
        let catching_up = engine.wait(|attempt| {
            let mut peer = endpoint.lock(self.peer());
            engine.drain(&mut peer, Patience::Patient);
            let Some((queues, out)) = peer.matching.open(&endpoint.channel) else {
                return Step::Done(Ok(()));
            };
            queues.introduce(&endpoint.signature, out);
            let number = queues.sending.acknowledged_by.unwrap_or_else(|| peer.sync());
            if let Some((queues, _)) = peer.matching.find(endpoint.context) {
                queues.sending.acknowledged_by = Some(number);
            }
            engine.peers.get(self.peer()).note_interest();
            if peer.is_synced(number, attempt) {
                Step::Done(Ok(()))
            } else if engine.is_overdue(&activity) {
                Step::Done(Err(engine.waited_too_long(Some(self.peer()))))
            } else {
                Step::moved_if(engine.poll_and_dispatch(&mut peer, attempt))
            }
        });
        catching_up.await.map_err(|cause| endpoint.failure("tell", cause))
    }

    /// Makes the tag of a request, before that is sent.
    pub fn expect_reply(&self) -> Due<'_> {
        let endpoint = &*self.replies.0;
        let matching = &mut endpoint.lock(self.peer()).matching;
        let tag = matching.new_number();
        if let Some((queues, _)) = matching.open(&endpoint.channel)
            && !queues.receiving.is_closed
        {
            queues.receiving.replies.insert(tag, Reply::Due(None));
        }
        let activity = endpoint.engine().activity(&"ask", Location::caller(), endpoint.deadline);
        Due { service: self, tag, activity }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.communicator().update_service(&self.mailbox.channel, 1, false);
    }
}

impl Due<'_> {
    fn withdrawal(&self) -> Control {
        let Service { requests, replies, .. } = self.service;
        Control::Withdraw { context: requests.context, tag: self.tag, replies: replies.context }
    }

    /// The reply, whole. Such waits do not hold each other up.
    ///
    /// If it `is_revocable`, a `shrink` ends it, but only by taking the request back unserved.
    pub async fn take(&self, site: Site, mut is_revocable: bool) -> Result<Encoded> {
        let (service, endpoint, tag) = (self.service, &*self.service.replies.0, self.tag);
        let (activity, engine) = (Activity { site, ..self.activity }, endpoint.engine());
        let start = engine.stopwatch();
        engine.last_call.set(activity);
        let waiting = engine.wait(|attempt| {
            let mut peer = endpoint.lock(service.peer());
            let PeerState { connection, matching } = &mut *peer;
            let Some((queues, out)) = matching.find(endpoint.context) else {
                return endpoint.closed_here();
            };
            let Some(Reply::Due(turn)) = queues.receiving.replies.get_mut(&tag) else {
                return Step::Done(Ok(queues.receiving.replies.remove(&tag)));
            };
            attempt.register(&mut turn.get_or_insert_with(|| Turn::new(activity, 0)).waker);
            if let Some(cause) = queues.receiving.ended.as_deref().or(connection.gone()) {
                return Step::Done(Err(cause.clone()));
            }
            if engine.is_overdue(&activity) {
                return Step::Done(Err(engine.waited_too_long(Some(service.peer()))));
            }
            queues.subscribe_to_end(false, out);
            let has_moved = engine.poll_and_dispatch(&mut peer, attempt);
            drop(peer);
            if is_revocable && service.communicator().revocation().is_some() {
                is_revocable = false;
                engine.peers.tell(service.peer(), &self.withdrawal());
            }
            Step::moved_if(has_moved)
        });
        let reply = waiting.await.and_then(|reply| match reply {
            Some(Reply::Arrived(message)) => {
                let refusal = |len| format!("there is no memory for a reply of {len} bytes");
                let len = message.len;
                message
                    .into_bytes()
                    .ok_or_else(|| Cause::new(ErrorKind::Transport, engine.rank(), refusal(len)))
            }
            _ => Err(service
                .communicator()
                .revocation()
                .map_or_else(|| engine.peers.closed_here(), |(cause, _)| cause)),
        });
        engine.record(start, endpoint.group.id(), activity);
        reply.map_err(|cause| endpoint.failure("ask", cause))
    }
}

impl Drop for Due<'_> {
    fn drop(&mut self) {
        let endpoint = &self.service.replies.0;
        if let Some((queues, out)) =
            endpoint.lock(self.service.peer()).matching.find(endpoint.context)
            && let Some(Reply::Due(_)) = queues.receiving.replies.remove(&self.tag)
        {
            out.tell(&self.withdrawal());
        }
    }
}

impl Replying {
    /// Sends what can be sent at once, and leaves the rest to the progress thread.
    pub fn send_now(mut self) {
        let mut context = Context::from_waker(Waker::noop());
        self.0.take_if(|(_, sending)| {
            without_waiting(Hurry::Nudging, || sending.poll_unpin(&mut context).is_ready())
        });
    }

    /// Advances the reply until `next` is done. A caller that is slow to take it thus delays nobody.
    pub async fn until<F: Future>(mut self, next: F) -> F::Output {
        let mut next = pin!(next);
        poll_fn(|context| {
            // A caller that has gone needs no reply.
            self.0.take_if(|(_, sending)| sending.poll_unpin(context).is_ready());
            next.as_mut().poll(context)
        })
        .await
    }
}

impl Drop for Replying {
    fn drop(&mut self) {
        if let Some((group, sending)) =
            self.0.take().filter(|(group, _)| group.check_process().is_ok())
        {
            let working = group.begin_work(Work::Delivery);
            group.engine.spawn(sending.map(|_| drop(working)));
        }
    }
}
