//! Filling a receive's buffer with the message that it has claimed, on the host or on a device.
//!
//! A receive that is dropped leaves what it has got with the message. Memory of its own is handed to
//! the next receive as it is. The caller's is copied once, and the rest then goes to that copy.

use std::{collections::VecDeque, io, mem};

use rankwire_base::{
    checksum,
    error::{Cause, ErrorKind},
};
use rankwire_transport_api::{copy::FillFrom, device::DeviceBuffer, frame::Kind, link::Arrival};

use super::{
    Endpoint,
    target::{DeviceTarget, ReceiveBuffer},
};
use crate::{
    attempt::{Attempt, Patience, Step, count_work},
    matching::{
        message::{Fragment, Message, RemoteRange, SavedProgress, Stage, Storage, assemble},
        queues::Queues,
    },
    peer::locked::{BYTES_PER_CHECK_OUT, Locked},
    protocol::malformed,
    verified,
};

/// What is copied between two chances for other tasks to run.
const BYTES_PER_STEP: usize = 2 << 20;
/// See [`Message::grace`].
const GRACE_TICKS: u16 = 250;

/// The message that a receive has taken on.
pub(super) struct Matched {
    pub peer: usize,
    pub sequence: u64,
    pub len: usize,
    pub partial: Option<SavedProgress>,
}

pub(super) struct Filling<'a> {
    endpoint: &'a Endpoint,
    peer: usize,
    /// The receive's, among the peer's.
    ticket: u64,
    /// `None` once the message has left its queue.
    sequence: Option<u64>,
    len: usize,
    room: &'a mut dyn ReceiveBuffer,
    device: Option<DeviceTarget<'a>>,
    /// What an earlier receive has left, if the room could not adopt it. The bytes then go here first.
    spill: Option<Box<dyn Storage>>,
    /// Nothing beyond this offset has been written.
    written: usize,
    /// The same, counting what the device may be writing.
    touched: usize,
    /// Taken from the queue, and not written yet.
    fragments: VecDeque<Fragment>,
}

/// What is to be done without the lock.
enum Next {
    WriteFragments,
    Read(RemoteRange),
    /// All has come, with these checksums.
    Finish(Vec<u64>),
    /// The sender has given the message up, or has gone.
    Abandon,
}

impl<'a> Filling<'a> {
    pub fn new(
        endpoint: &'a Endpoint,
        claim: Matched,
        ticket: u64,
        room: &'a mut dyn ReceiveBuffer,
    ) -> Self {
        let Matched { peer, sequence, len, partial } = claim;
        let (spill, written) = partial.map_or((None, 0), |it| (Some(it.storage), it.written));
        Self {
            endpoint,
            peer,
            ticket,
            sequence: Some(sequence),
            len,
            room,
            device: None,
            spill,
            written,
            touched: 0,
            fragments: VecDeque::new(),
        }
    }

    /// Returns whether the room holds the message, which its sender may give up instead.
    pub async fn run(&mut self, buffer: Option<&'a dyn DeviceBuffer>) -> Result<bool, Cause> {
        let engine = self.endpoint.engine();
        let adoption = self.spill.take().map(|it| self.room.adopt(it));
        let is_adopted = adoption.is_some_and(|it| it.map_err(|it| self.spill = Some(it)).is_ok());
        if !is_adopted && let Err(reason) = self.room.prepare(self.len) {
            let sender = engine.roster().describe(self.peer);
            let message = format!("the message from {sender} stays queued: {reason}");
            return Err(Cause::without_origin(ErrorKind::InvalidArgument, message));
        }
        if let Some(buffer) = buffer {
            self.with_message(|message| message.grace = GRACE_TICKS);
            let target = Box::pin(DeviceTarget::new(buffer, engine.roster().verify)).await;
            self.device = Some(target.map_err(|error| engine.devices().failure(&error))?);
        }
        loop {
            match engine.wait(|attempt| self.advance(attempt)).await? {
                Next::WriteFragments => self.write_fragments().await?,
                Next::Read(part) => self.read(&part).await?,
                Next::Finish(sums) => return self.finish(&sums).await.map(|()| true),
                Next::Abandon => {
                    let reached = self.written.max(self.touched);
                    self.room.mark_overwritten(if self.spill.is_some() { 0 } else { reached });
                    self.sequence = None;
                    return Ok(false);
                }
            }
        }
    }

    /// Where the bytes go, unless that is a device.
    fn host_bytes(&mut self) -> Option<&mut [u8]> {
        match (&mut self.spill, &self.device) {
            (Some(spill), _) => Some(&mut spill.room()[..self.len]),
            (None, None) => Some(&mut self.room.bytes()[..self.len]),
            (None, Some(_)) => None,
        }
    }

    fn with_message<T>(&self, change: impl FnOnce(&mut Message) -> T) -> Option<T> {
        let mut peer = self.endpoint.lock(self.peer);
        peer.matching.message(self.endpoint.context, self.sequence?).map(change)
    }

    fn advance(&mut self, attempt: &mut Attempt<'_>) -> Step<Result<Next, Cause>> {
        let (endpoint, sequence) = (self.endpoint, self.sequence.unwrap_or(0));
        let mut peer = endpoint.lock(self.peer);
        let Some(receiving) = peer.matching.receiving(endpoint.context) else {
            return Step::Done(Ok(Next::Abandon));
        };
        let (Some(turn), Some(message)) =
            (receiving.receives.get(self.ticket), receiving.messages.get(sequence))
        else {
            return Step::Done(Ok(Next::Abandon));
        };
        attempt.register(&mut turn.waker);
        let activity = turn.activity;
        message.grace = if self.device.is_some() { GRACE_TICKS } else { 0 };
        message.deferrals = 0;
        let next = match &message.stage {
            _ if !self.fragments.is_empty() => Next::WriteFragments,
            _ if !message.fragments.is_empty() => {
                self.fragments = mem::take(&mut message.fragments).into();
                Next::WriteFragments
            }
            _ if message.is_complete() => Next::Finish(message.sums.clone()),
            Stage::Requested(Some(part)) if part.range.contains(&self.written) => {
                Next::Read(RemoteRange::clone(part))
            }
            Stage::Requested(_) => {
                peer.matching.clear_to_send(endpoint.context, sequence);
                return Step::Moved;
            }
            _ => {
                let step = Step::moved_if(self.take_frames(&mut peer, sequence, attempt));
                drop(peer);
                return step.or_fail(|| endpoint.why_give_up(&activity, Some(self.peer), false));
            }
        };
        turn.activity.idle_beats = 0;
        Step::Done(Ok(next))
    }

    /// Reads the message's frames straight from the link. Returns whether anything moved.
    fn take_frames(
        &mut self,
        peer: &mut Locked<'_>,
        sequence: u64,
        attempt: &mut Attempt<'_>,
    ) -> bool {
        let (engine, context, mut written) =
            (self.endpoint.engine(), self.endpoint.context, self.written);
        let is_ours = |it: &Arrival| {
            (it.header.context, it.header.sequence()) == (context, sequence)
                && matches!(it.header.kind(), Some(Kind::Eager | Kind::More | Kind::Data))
        };
        let Some(room) = self.host_bytes() else {
            attempt.patience = Patience::Impatient;
            return engine.poll_and_dispatch(peer, attempt);
        };
        let mut arrival = match peer.poll(attempt, |arrival| Some(*arrival).filter(is_ours)) {
            Ok(arrival) => arrival,
            Err(other) => return engine.dispatch_polled(peer, other, attempt),
        };
        let Some(message) = peer.matching.message(context, sequence) else { return true };
        let (missing, mut read) =
            (if message.is_flowing() { message.len - message.arrived } else { 0 }, 0);
        let outcome = peer.unlocked(|link| {
            loop {
                let start = (arrival.header.offset() as usize).saturating_add(arrival.consumed);
                let run = room.get_mut(start..).and_then(|rest| rest.get_mut(..arrival.remaining));
                let run = run
                    .filter(|run| run.len() <= missing - read)
                    .ok_or_else(|| malformed("bytes beyond the end of a message"))?;
                let len = link.read_into(run)?;
                (read, written) = (read + len, written.max(start + len));
                let may_go_on =
                    len == arrival.remaining && len > 0 && read < missing.min(BYTES_PER_CHECK_OUT);
                match if may_go_on { link.peek()?.filter(is_ours) } else { None } {
                    Some(next) => arrival = next,
                    None => return io::Result::Ok(()),
                }
            }
        });
        self.written = written;
        count_work(read);
        if let Some(receiving) = peer.matching.receiving(context).filter(|_| read > 0) {
            if let Some(message) = receiving.messages.get(sequence) {
                message.arrived += read;
            }
            if let Some(turn) = receiving.receives.get(self.ticket) {
                turn.activity.idle_beats = 0;
            }
        }
        let failure = outcome.and_then(Result::err).map(Err);
        (read > 0 && failure.is_none())
            || arrival.remaining == 0
            || engine.dispatch_polled(peer, failure.unwrap_or(Ok(false)), attempt)
    }

    async fn write_fragments(&mut self) -> Result<(), Cause> {
        let mut len = 0;
        let is_within_step = |fragment: &&Fragment| {
            len += fragment.bytes.len();
            len - fragment.bytes.len() < BYTES_PER_STEP
        };
        let count = self.fragments.iter().take_while(is_within_step).count();
        let fragments = &self.fragments.make_contiguous()[..count];
        let end = fragments.iter().map(|fragment| fragment.end() as usize).max().unwrap_or(0);
        match (&mut self.spill, &mut self.device) {
            (None, Some(device)) => {
                self.touched = self.touched.max(end);
                let runs = fragments.iter().map(|it| (it.offset as usize, &it.bytes[..]));
                let outcome = Box::pin(device.write(runs.collect())).await;
                self.check_upload(outcome)?;
            }
            (Some(spill), _) => assemble(fragments, spill.room()),
            (None, None) => assemble(fragments, self.room.bytes()),
        }
        count_work(self.fragments.drain(..count).map(|fragment| fragment.bytes.len()).sum());
        self.written = self.written.max(end);
        Ok(())
    }

    /// Reads a part from the sender's memory, or else clears the message to be sent.
    async fn read(&mut self, part: &RemoteRange) -> Result<(), Cause> {
        let (endpoint, engine, peer) = (self.endpoint, self.endpoint.engine(), self.peer);
        let (start, sequence) = (self.written, self.sequence.unwrap_or(0));
        let is_read = match (&self.spill, &mut self.device) {
            _ if !part.key.is_of_device() && !part.key.is_for_nic() => {
                self.read_from_host(part).await?
            }
            (None, Some(device)) => {
                self.touched = self.touched.max(part.range.end);
                let outcome = Box::pin(device.read(engine, peer, part)).await;
                self.check(outcome)?
            }
            _ => false,
        };
        let mut peer = endpoint.lock(peer);
        match peer.matching.message(endpoint.context, sequence) {
            Some(message @ Message { stage: Stage::Requested(_), .. }) if is_read => {
                let end = part.range.end;
                (message.stage, self.written) = (Stage::Read(end), end);
                peer.matching.out.notify(Kind::Read, endpoint.context, sequence, end as u64);
                peer.connection.bytes_read += (end - start) as u64;
            }
            _ => peer.matching.clear_to_send(endpoint.context, sequence),
        }
        Ok(())
    }

    /// The last step is not counted as written, so a receive that is dropped after it reads it again.
    async fn read_from_host(&mut self, part: &RemoteRange) -> Result<bool, Cause> {
        let (endpoint, engine, sequence) =
            (self.endpoint, self.endpoint.engine(), self.sequence.unwrap_or(0));
        if self.host_bytes().is_none() {
            return Ok(false);
        }
        let opening = engine
            .with_link(self.peer, |link| link.open(&part.key, part.offset + part.range.len()));
        let Some(Ok(remote)) = opening.await else { return Ok(false) };
        loop {
            let run = self.written..part.range.end.min(self.written + BYTES_PER_STEP);
            let from = part.offset + run.start - part.range.start;
            engine.peers.get(self.peer).note_interest();
            self.touched = self.touched.max(run.end);
            let Some(room) = self.host_bytes() else { return Ok(false) };
            if remote.read(from, &mut room[run.clone()]).is_err() {
                return Ok(false);
            }
            count_work(run.len());
            if run.end == part.range.end {
                return Ok(true);
            }
            self.written = run.end;
            engine.pause(0).await;
            let mut peer = endpoint.lock(self.peer);
            let Some((Queues { receiving, .. }, out)) = peer.matching.find(endpoint.context) else {
                return Ok(false);
            };
            match receiving.messages.get(sequence) {
                Some(message) if !message.is_flowing() => message.deferrals = 0,
                _ => return Ok(false),
            }
            // Once per beat, so that neither end takes a long read for a stall.
            let turn = receiving.receives.get(self.ticket);
            if turn.is_some_and(|turn| mem::take(&mut turn.activity.idle_beats) > 0) {
                out.notify(Kind::Read, endpoint.context, sequence, run.end as u64);
            }
        }
    }

    /// Brings a whole message to the caller's buffer, checks it, and takes it out of its queue.
    async fn finish(&mut self, sums: &[u64]) -> Result<(), Cause> {
        let mut bad = None;
        for (chunk, &sum) in verified::chunks_of(self.len).zip(sums) {
            let found = match (&mut self.spill, &mut self.device) {
                (None, Some(device)) => {
                    let outcome = Box::pin(device.checksum(chunk.clone())).await;
                    self.check(outcome)?
                }
                (Some(spill), _) => checksum(&spill.room()[chunk.clone()]),
                (None, None) => checksum(&self.room.bytes()[chunk.clone()]),
            };
            bad = bad.or((found != sum).then_some(chunk.start));
        }
        if let Some(device) = &mut self.device {
            let spill = self.spill.as_mut().map(|it| (0, &it.room()[..self.len]));
            let uploading = async {
                let outcome = match spill {
                    Some(run) => device.write(vec![run]).await?,
                    None => Ok(()),
                };
                device.finish().await.map(|()| outcome)
            };
            let outcome = Box::pin(uploading).await;
            self.check_upload(outcome)?;
        } else if let Some(spill) = &mut self.spill {
            // In one go, or a receive that is dropped ever so often would never get through it.
            self.room.bytes()[..self.len].fill_from(&spill.room()[..self.len]);
        }
        self.discard(None);
        let (engine, Some(offset)) = (self.endpoint.engine(), bad) else { return Ok(()) };
        if self.device.is_some() {
            return Err(engine.devices().corruption(self.peer, true, offset));
        }
        let (transport, ends) = (engine.transport_to(self.peer), [engine.rank(), self.peer]);
        let message = verified::misread(engine.roster(), transport, ends, offset);
        Err(Cause::new(ErrorKind::Transport, self.peer, message))
    }

    /// After a failure of the device, what was taken from the queue may never have reached it.
    fn check<T>(&mut self, outcome: io::Result<T>) -> Result<T, Cause> {
        outcome.map_err(|error| {
            if self.written > 0 && self.spill.is_none() {
                self.discard(None);
            }
            self.endpoint.engine().devices().failure(&error)
        })
    }

    fn check_upload(&mut self, outcome: io::Result<Result<(), usize>>) -> Result<(), Cause> {
        self.check(outcome)?.map_err(|offset| {
            self.discard(None);
            self.endpoint.engine().devices().corruption(self.peer, false, offset)
        })
    }

    /// Takes the message out of its queue, and lets its sender finish. If it is `lost`, the next
    /// receive is told why.
    fn discard(&mut self, lost: Option<Cause>) {
        let (context, Some(sequence)) = (self.endpoint.context, self.sequence.take()) else {
            return;
        };
        let matching = &mut self.endpoint.lock(self.peer).matching;
        if matching.remove(context, sequence).is_some_and(|message| !message.is_flowing()) {
            matching.out.notify(Kind::ClearToSend, context, sequence, 0);
        }
        if let (Some(cause), Some((queues, _))) = (lost, matching.find(context)) {
            queues.receiving.lost = Some(Box::new(cause));
        }
    }

    /// What has been written, in memory that outlives this receive.
    fn rescue(&mut self) -> io::Result<Option<Box<dyn Storage>>> {
        if self.written == 0 || self.spill.is_some() {
            return Ok(self.spill.take());
        }
        if let Some(own) = self.room.release() {
            return Ok(Some(own));
        }
        let mut copy = Vec::<u8>::with_len(self.len).ok_or(io::ErrorKind::OutOfMemory)?;
        match &mut self.device {
            Some(device) => device.rescue(&mut copy[..self.written])?,
            None => copy[..self.written].fill_from(&self.room.bytes()[..self.written]),
        }
        Ok(Some(Box::new(copy)))
    }
}

impl Drop for Filling<'_> {
    fn drop(&mut self) {
        let (engine, context) = (self.endpoint.engine(), self.endpoint.context);
        let Some(sequence) = self.sequence.filter(|_| self.with_message(|_| ()).is_some()) else {
            return;
        };
        let storage = match self.rescue() {
            Ok(storage) => storage,
            Err(error) => {
                let message = format!(
                    "a receive was dropped halfway through a message from {}, which could not be kept: {error}",
                    engine.roster().describe(self.peer)
                );
                let cause = Cause::new(ErrorKind::Transport, engine.rank(), message);
                return self.discard(Some(cause));
            }
        };
        let matching = &mut self.endpoint.lock(self.peer).matching;
        let Some(message) = matching.message(context, sequence) else { return };
        message.partial = storage.map(|storage| SavedProgress { storage, written: self.written });
        message.fragments.splice(..0, self.fragments.drain(..));
        (message.is_claimed, message.grace) = (false, 0);
        let is_requested = matches!(message.stage, Stage::Requested(_));
        if message.partial.is_some() && !mem::replace(&mut message.is_charged, true) {
            matching.budget.charge(self.len);
        }
        if is_requested {
            matching.add_request(context, sequence);
        }
    }
}
