//! Sending one message, from the host or from a device: eagerly, or after a rendezvous.

use std::{ops::Deref, panic::Location, sync::atomic::Ordering::Relaxed, time::Instant};

use rankwire_base::error::{Cause, ErrorKind, Result};
use rankwire_codec::Signature;
use rankwire_transport_api::{
    BoxFuture,
    device::{DeviceBuffer, Region},
    frame::{Header, Kind, WHOLE_FRAME},
    link::Link,
    remote::Exposed,
};

use super::{Endpoint, RawSender, source::Source};
use crate::{
    activity::Activity,
    attempt::{self, Attempt, Patience, Step},
    group::Work,
    matching::{
        channel::Turn,
        credit::cost,
        message::RemoteRange,
        queues::{Answer, SendQueue},
    },
    peer::{PeerState, locked::Locked},
};

impl RawSender {
    /// Sends `bytes` to the member `to`. If it is dropped, all of the message arrives or none.
    #[inline(always)]
    #[track_caller]
    pub fn send<'a>(
        &'a self,
        to: usize,
        bytes: impl AsRef<[u8]> + Send + 'a,
    ) -> impl Future<Output = Result<()>> + Send + 'a {
        let mut queued = Queued::new(&*self.0, to);
        // By reference, since moving it would cost as much as the rest.
        async move {
            let Queued { endpoint, send } = queued.as_mut().map_err(|error| error.clone())?;
            if send.at_once(endpoint, bytes.as_ref()) {
                Ok(())
            } else {
                send.run(endpoint, Region::Host(bytes.as_ref())).await
            }
        }
    }

    /// Like [`send`](Self::send), for a future of its own, which keeps the `owner` of the bytes.
    #[track_caller]
    pub fn send_owned<B: Send + Sync>(
        &self,
        to: usize,
        owner: B,
        region: fn(&B) -> Region<'_>,
    ) -> impl Future<Output = Result<()>> + Send + use<B> {
        let mut queued = Queued::new(self.0.clone(), to);
        async move {
            let Queued { endpoint, send } = queued.as_mut().map_err(|error| error.clone())?;
            if matches!(region(&owner), Region::Host(bytes) if send.at_once(endpoint, bytes)) {
                Ok(())
            } else {
                send.run(endpoint, region(&owner)).await
            }
        }
    }

    /// Like [`send`](Self::send). The caller keeps the buffer's memory for as long as the future.
    #[track_caller]
    pub fn send_from_device(
        &self,
        to: usize,
        buffer: Box<dyn DeviceBuffer>,
    ) -> BoxFuture<'static, Result<()>> {
        Box::pin(self.send_owned(to, buffer, |buffer| Region::Device(&**buffer)))
    }
}

/// Holds a send's place among those to its peer, until it is done or dropped.
struct Queued<E: Deref<Target = Endpoint>> {
    endpoint: E,
    send: PendingSend,
}

#[derive(Clone, Copy)]
struct PendingSend {
    peer: usize,
    /// `None` once it has left its queue.
    ticket: Option<u64>,
    activity: Activity,
    start: Option<Instant>,
}

/// A send that needs more than one frame, or has to wait.
struct Transfer<'a> {
    endpoint: &'a Endpoint,
    send: &'a mut PendingSend,
    source: Source<'a>,
    /// The message's number, from when some of it may have reached the receiver's own buffer.
    begun: Option<u64>,
}

enum Refused {
    NoCredit,
    LinkFull,
}

enum Announced {
    /// Its first frames have taken this much.
    Eager(u64, usize),
    /// With the offset up to which the receiver may read it in place.
    Requested(u64, Option<usize>),
}

impl<E: Deref<Target = Endpoint>> Queued<E> {
    #[inline(always)]
    #[track_caller]
    fn new(endpoint: E, to: usize) -> Result<Self> {
        let (peer, engine) = (endpoint.group.check_rank(to)?, endpoint.engine());
        let (activity, start) =
            (engine.activity(&"send", Location::caller(), endpoint.deadline), engine.stopwatch());
        if peer == engine.rank() {
            endpoint.count_own_rank_as_sender()?;
        }
        if !endpoint.channel.label.is_replies() {
            engine.last_call.set(activity);
        }
        let mut locked = endpoint.lock(peer);
        locked.prepare_to_send();
        let ticket = locked.matching.new_number();
        let queues =
            locked.matching.open(&endpoint.channel).filter(|(it, _)| !it.sending.is_closed);
        let ticket = queues
            .map(|(it, _)| it.sending.sends.push(ticket, Turn::new(activity, 0)))
            .and(Some(ticket));
        drop(locked);
        Ok(Self { endpoint, send: PendingSend { peer, ticket, activity, start } })
    }
}

impl<E: Deref<Target = Endpoint>> Drop for Queued<E> {
    #[inline]
    fn drop(&mut self) {
        if self.send.ticket.is_some() {
            self.send.leave(&self.endpoint, &mut self.endpoint.lock(self.send.peer), false);
        }
    }
}

impl Endpoint {
    fn count_own_rank_as_sender(&self) -> Result<()> {
        let shared = self.channel.lock();
        if self.is_service() || shared.has_receiver && !shared.has_ended || !shared.has_senders {
            self.channel.sends_to_itself.store(true, Relaxed);
            return Ok(());
        }
        drop(shared);
        let message = "this rank's own receiver has ended, or is gone. \
                       A rank counts among its senders only from its first send to itself";
        Err(self
            .failure("send", Cause::new(ErrorKind::Closed, self.engine().rank(), message.into())))
    }
}

impl PendingSend {
    /// The usual small send, with nothing in its way. Returns whether it is done.
    #[inline(always)]
    fn at_once(&mut self, endpoint: &Endpoint, bytes: &[u8]) -> bool {
        if bytes.len() > WHOLE_FRAME || self.start.is_some() || attempt::is_due_to_yield() {
            return false;
        }
        let mut peer = endpoint.lock(self.peer);
        let is_free = |it: &mut SendQueue| {
            it.is_introduced
                && !it.is_bounded
                && it.rejected.is_none()
                && it.sends.first() == self.ticket
        };
        let is_sent = self.ticket.is_some()
            && peer.matching.sending(endpoint.context).is_some_and(is_free)
            && send_eagerly(&mut peer, endpoint.context, bytes, bytes.len()).is_ok();
        if is_sent {
            attempt::count_work(0);
            self.leave(endpoint, &mut peer, true);
        }
        is_sent
    }

    #[inline(always)]
    fn leave(&mut self, endpoint: &Endpoint, peer: &mut Locked<'_>, delivered: bool) {
        if let Some(ticket) = self.ticket.take() {
            peer.matching.end_send(endpoint.context, ticket, delivered);
            peer.hand_backlog_over();
        }
    }

    /// Boxed, so that the future of a small send stays small.
    fn run<'a>(
        &'a mut self,
        endpoint: &'a Endpoint,
        region: Region<'a>,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let mut transfer =
                Transfer { endpoint, send: self, source: Source::Host(&[]), begun: None };
            let outcome = transfer.run(region).await;
            transfer.leave(outcome.is_ok());
            let PendingSend { start, activity, .. } = *transfer.send;
            endpoint.engine().record(start, endpoint.group.id(), activity);
            outcome.map_err(|cause| endpoint.failure("send", cause))
        })
    }
}

/// Sends the first `bytes` of a message of `len` against credit. Returns its number and what went.
#[inline(always)]
fn send_eagerly(
    peer: &mut Locked<'_>,
    context: u64,
    bytes: &[u8],
    len: usize,
) -> Result<(u64, usize), Refused> {
    if !peer.matching.account.spend(len) {
        return Err(Refused::NoCredit);
    }
    let sequence = peer.matching.new_number();
    let header = |sent: usize| match sent {
        0 => Header::new(Kind::Eager, context, sequence, len as u64),
        _ => Header::new(Kind::More, context, sequence, sent as u64),
    };
    let sent = peer.send(header, &[], bytes);
    if sent.is_none() {
        peer.matching.account.earn(cost(len));
    }
    sent.map(|sent| (sequence, sent)).ok_or(Refused::LinkFull)
}

/// Repeats `step` while the send is first in its queue, and nothing has failed it.
fn in_turn<'a, T: 'a>(
    endpoint: &'a Endpoint,
    send: PendingSend,
    mut step: impl FnMut(&mut Locked<'_>, &mut Attempt<'_>) -> Step<T> + 'a,
) -> impl Future<Output = Result<T, Cause>> + 'a {
    endpoint.engine().wait(move |attempt| {
        let mut peer = endpoint.lock(send.peer);
        let PeerState { connection, matching } = &mut *peer;
        let Some(sending) = matching.sending(endpoint.context) else {
            return endpoint.closed_here();
        };
        let Some(turn) = send.ticket.and_then(|ticket| sending.sends.get(ticket)) else {
            return endpoint.closed_here();
        };
        attempt.register(&mut turn.waker);
        if let Some(cause) = connection.gone().or(sending.rejected.as_deref()) {
            return Step::Done(Err(cause.clone()));
        }
        let step = if sending.sends.first() == send.ticket {
            step(&mut peer, attempt)
        } else {
            Step::Blocked
        };
        // The group may have been closed while the link was checked out, and the message aborted.
        if peer.matching.sending(endpoint.context).is_none_or(|it| it.sends.is_empty()) {
            return endpoint.closed_here();
        }
        drop(peer);
        step.or_fail(|| endpoint.why_give_up(&send.activity, Some(send.peer), true))
    })
}

/// The queue of a send that is under way, which does not count as stalled.
fn note_progress<'a>(peer: &'a mut Locked<'_>, context: u64) -> Option<&'a mut SendQueue> {
    let sending = peer.matching.sending(context)?;
    sending.sends.front()?.activity.idle_beats = 0;
    Some(sending)
}

impl<'a> Transfer<'a> {
    async fn run(&mut self, region: Region<'a>) -> Result<(), Cause> {
        let (engine, peer) = (self.endpoint.engine(), self.send.peer);
        let failed = |error| engine.devices().failure(&error);
        self.source = match region {
            Region::Host(bytes) => Source::Host(bytes),
            Region::Device(buffer) => {
                // Sends that only wait in line hold no memory of the device.
                in_turn(self.endpoint, *self.send, |_, _| Step::Done(())).await?;
                Box::pin(Source::on_device(buffer, engine.roster().verify)).await.map_err(failed)?
            }
        };
        let (endpoint, len) = (self.endpoint, self.source.len());
        let part = match region {
            Region::Host(_) => None,
            Region::Device(_) => {
                Box::pin(self.source.first_part(engine, peer)).await.map_err(failed)?
            }
        };
        let mut bytes =
            if part.is_some() { &[] } else { self.source.bytes_from(0).await.map_err(failed)? };
        let may_expose = region.device().is_none();
        let announcing = |peer: &mut Locked<'_>, attempt: &mut Attempt<'_>| {
            announce(endpoint, peer, attempt, (bytes, len), part.as_ref(), may_expose)
        };
        let (kind, sequence, mut sent) = match in_turn(endpoint, *self.send, announcing).await? {
            Announced::Eager(sequence, sent) => (Kind::More, sequence, sent),
            Announced::Requested(sequence, None) => {
                while answer(endpoint, *self.send).await? != Answer::ClearToSend {}
                (Kind::Data, sequence, 0)
            }
            Announced::Requested(sequence, Some(end)) => {
                self.begun = Some(sequence);
                if self.serve_reads(sequence, end).await? {
                    return Ok(());
                }
                bytes = &[];
                (Kind::Data, sequence, 0)
            }
        };
        self.begun = Some(sequence);
        bytes = &bytes[sent..];
        while sent < len {
            if bytes.is_empty() {
                bytes = self.source.bytes_from(sent).await.map_err(failed)?;
            }
            let pushing = in_turn(endpoint, *self.send, |peer, attempt| {
                let header = |more: usize| {
                    Header::new(kind, endpoint.context, sequence, (sent + more) as u64)
                };
                let Some(more) = peer.send(header, &[], bytes) else {
                    peer.wait_for_room(attempt);
                    return Step::Blocked;
                };
                attempt::count_work(more);
                note_progress(peer, endpoint.context);
                (sent, bytes) = (sent + more, &bytes[more..]);
                if bytes.is_empty() { Step::Done(()) } else { Step::Moved }
            });
            pushing.await?;
        }
        Ok(())
    }

    /// Lets the receiver read part after part, the first up to `end`. Returns whether it has read
    /// them all, and not cleared the message to be sent instead.
    async fn serve_reads(&mut self, sequence: u64, mut end: usize) -> Result<bool, Cause> {
        let (endpoint, engine) = (self.endpoint, self.endpoint.engine());
        let failed = |error| engine.devices().failure(&error);
        loop {
            match answer(endpoint, *self.send).await? {
                Answer::ClearToSend => return Ok(false),
                Answer::Read(offset) if offset == end => {}
                _ => continue,
            }
            if end == self.source.len() {
                let sums = if engine.roster().verify {
                    Box::pin(self.source.checksums()).await.map_err(failed)?
                } else {
                    Vec::new()
                };
                let header = Header::new(Kind::Confirm, endpoint.context, sequence, 0);
                let mut peer = endpoint.lock(self.send.peer);
                peer.matching.out.post(header, bytemuck::cast_slice(&sums).to_vec());
                self.send.leave(endpoint, &mut peer, true);
                return Ok(true);
            }
            let header = Header::new(Kind::NextPart, endpoint.context, sequence, end as u64);
            let part = Box::pin(self.source.part(end)).await.map_err(failed)?;
            end = part.as_ref().map_or(0, |part| part.range.end);
            let payload = part.map_or(Vec::new(), |part| part.encode());
            endpoint.lock(self.send.peer).matching.out.post(header, payload);
        }
    }

    fn leave(&mut self, delivered: bool) {
        if self.send.ticket.is_some() {
            self.send.leave(self.endpoint, &mut self.endpoint.lock(self.send.peer), delivered);
        }
    }
}

/// Sends the first frame: eagerly if there is credit, and reading in place would not be quicker.
fn announce(
    endpoint: &Endpoint,
    peer: &mut Locked<'_>,
    attempt: &mut Attempt<'_>,
    (bytes, len): (&[u8], usize),
    part: Option<&RemoteRange>,
    may_expose: bool,
) -> Step<Announced> {
    let context = endpoint.context;
    if let Some((queues, out)) = peer.matching.find(context) {
        queues.introduce(&endpoint.signature, out);
    }
    let expose = |link: &mut dyn Link| {
        link.prefers_remote_read(bytes).then(|| link.expose(Exposed::Bytes(bytes)))?
    };
    let exposed =
        if may_expose && len > WHOLE_FRAME { peer.unlocked(expose).flatten() } else { None };
    let exposed = exposed.map(|key| RemoteRange { range: 0..len, key, offset: 0 });
    let part = part.or(exposed.as_ref());
    let may_be_eager =
        part.is_none() && peer.matching.sending(context).is_some_and(|it| !it.is_bounded);
    let announced = if !peer.connection.has_link() {
        None
    } else if may_be_eager
        && let sent @ (Ok(_) | Err(Refused::LinkFull)) = send_eagerly(peer, context, bytes, len)
    {
        sent.ok().map(|(sequence, sent)| Announced::Eager(sequence, sent))
    } else if may_be_eager && endpoint.engine().drain(peer, Patience::Patient) {
        // Credit may have been waiting in the link.
        return Step::Moved;
    } else {
        let sequence = peer.matching.new_number();
        // The answer may come as soon as the lock is released.
        note_progress(peer, context)
            .into_iter()
            .for_each(|sending| sending.in_flight = Some(sequence));
        let header = Header::new(Kind::RequestToSend, context, sequence, len as u64);
        let sent = peer.send(|_| header, &part.map_or(Vec::new(), RemoteRange::encode), &[]);
        sent.map(|_| Announced::Requested(sequence, part.map(|part| part.range.end)))
    };
    let begun = announced
        .as_ref()
        .map(|(Announced::Eager(sequence, _) | Announced::Requested(sequence, _))| *sequence);
    if let Some(sending) = peer.matching.sending(context).filter(|it| !it.sends.is_empty()) {
        sending.in_flight = begun;
    } else if let Some(sequence) = begun {
        // The group was closed meanwhile, by a thread that knew nothing of this message.
        peer.matching.out.notify(Kind::Abort, context, sequence, 0);
    }
    if announced.is_none() {
        peer.wait_for_room(attempt);
    }
    announced.map_or(Step::Blocked, Step::Done)
}

/// The receiver's next word on the message in flight.
fn answer(endpoint: &Endpoint, send: PendingSend) -> impl Future<Output = Result<Answer, Cause>> {
    in_turn(endpoint, send, |peer, attempt| {
        match peer.matching.sending(endpoint.context).and_then(|it| it.answer.take()) {
            Some(answer) => {
                note_progress(peer, endpoint.context);
                Step::Done(answer)
            }
            None => Step::moved_if(endpoint.engine().poll_and_dispatch(peer, attempt)),
        }
    })
}

/// Bytes that have reached the receiver's own buffer cannot be taken back, and a shorter message would
/// leave them there. So the progress thread keeps a copy of a send that is dropped halfway until the
/// receiver has answered the abort, and sends that if it is needed.
impl Drop for Transfer<'_> {
    fn drop(&mut self) {
        let (Endpoint { group, context, signature, .. }, Some(sequence)) =
            (self.endpoint, self.begun)
        else {
            return;
        };
        // Only slices are received into the caller's memory.
        if self.send.ticket.is_none()
            || signature.fingerprint == Signature::SERDE
            || group.check_process().is_err()
        {
            return;
        }
        let Some(copy) = self.source.copy() else { return };
        self.endpoint.lock(self.send.peer).matching.out.notify(Kind::Abort, *context, sequence, 1);
        let (sender, working) = (self.endpoint.sender(), group.begin_work(Work::Delivery));
        let send = PendingSend {
            ticket: self.send.ticket.take(),
            start: None,
            activity: Activity { expires: 0, ..self.send.activity },
            ..*self.send
        };
        let mut rest = Queued { endpoint: sender.0.clone(), send };
        group.engine.spawn(async move {
            let Queued { endpoint, send } = &mut rest;
            while let Ok(answer) = answer(endpoint, *send).await {
                let Answer::Needs(is_needed) = answer else { continue };
                if is_needed {
                    // A dropped send may deliver nothing.
                    let _ = send.run(endpoint, Region::Host(&copy)).await;
                }
                break;
            }
            drop((rest, sender, working));
        });
    }
}
