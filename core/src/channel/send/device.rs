//! Sending a message that is on a device: through a ring there, or staged through the host.

use std::{io, ops::Deref};

use super::{Phase, Ready, Sending};
use crate::{
    block_on,
    channel::{
        Endpoint, RawSender,
        fetching::{self, DeviceOffer, Note},
    },
    device::{DeviceBuffer, DeviceRange, Lane, Transfers, Workspace},
    engine::{State, waiter::Step},
    error::{Cause, Result},
    frame::{Header, Kind},
    link::BoxFuture,
    verified::checksum,
};

/// Up to this length, staging is quicker than the round trips of an offer.
const STAGED_AT_ONCE: usize = 64 << 10;
const STAGED_CHUNK: usize = 1 << 20;

impl RawSender {
    /// Like [`send`](Self::send). The caller keeps the buffer's memory for as long as the future.
    #[track_caller]
    pub fn send_from_device(
        &self,
        to: usize,
        buffer: Box<dyn DeviceBuffer>,
    ) -> BoxFuture<'static, Result<()>> {
        let sending = Sending::queue(self.0.clone(), to);
        Box::pin(async move {
            let mut sending = sending?;
            let (outcome, endpoint) = (sending.run_on_device(&*buffer).await, &sending.endpoint);
            endpoint.group.engine.record(sending.start, endpoint.group.route, "send", sending.site);
            outcome.map_err(|cause| endpoint.failure("send", cause))
        })
    }
}

/// Holds a send's device for as long as it runs, so that a dropped one can be handed over.
struct Guard<'a, E: Deref<Target = Endpoint>> {
    sending: &'a mut Sending<E>,
    workspace: Box<dyn Workspace>,
    buffer: &'a dyn DeviceBuffer,
}

impl<E: Deref<Target = Endpoint>> Drop for Guard<'_, E> {
    fn drop(&mut self) {
        let source = self.buffer.range();
        let read = |copy: &mut [u8]| block_on(self.workspace.read(copy, source)).is_ok();
        self.sending.hand_over(source.len(), read);
    }
}

impl<E: Deref<Target = Endpoint> + Clone> Sending<E> {
    fn device_failure(&self, error: io::Error) -> Cause {
        self.endpoint.group.engine.devices().failure(&error)
    }

    /// Makes attempts until `need` finds something for the device to do. `None` ends the send.
    async fn advance<T>(
        &mut self,
        ready: Ready<'_>,
        mut need: impl FnMut(&Self, &mut State) -> Option<T>,
    ) -> Result<Option<T>, Cause> {
        let endpoint = self.endpoint.clone();
        let advancing = endpoint.group.engine.wait(|state, patience| {
            if let Some(needed) = need(self, state) {
                state.links.settle();
                return Step::Done(Ok(Some(needed)));
            }
            let step = self.attempt(state, patience, ready);
            match endpoint.unless_revoked(state, step) {
                Step::Done(outcome) => {
                    self.leave_queue(state, outcome.is_ok());
                    Step::Done(outcome.map(|()| None))
                }
                Step::Moved => Step::Moved,
                Step::Blocked(key) => Step::Blocked(key),
            }
        });
        advancing.await
    }

    async fn run_on_device(&mut self, buffer: &dyn DeviceBuffer) -> Result<(), Cause> {
        // Sends that only wait in line hold no memory.
        let is_first = |sending: &Self, state: &mut State| {
            (Some(sending.lane(state)?.sends.front()?.0) == sending.ticket).then_some(())
        };
        let nothing = Ready::Staged { bytes: &[], start: 0, len: buffer.range().len() };
        self.advance(nothing, is_first).await?;
        let workspace = buffer.lease().await.map_err(|error| self.device_failure(error))?;
        let Guard { sending, workspace, .. } = &mut Guard { sending: self, workspace, buffer };
        let outcome = sending.transfer(buffer, &mut **workspace).await;
        if outcome.is_err() && sending.ticket.is_some() {
            // The guard would go on to deliver it, as it does a dropped send.
            let engine = sending.endpoint.group.engine.clone();
            sending.leave_queue(&mut engine.lock(), false);
        }
        outcome
    }

    async fn transfer(
        &mut self,
        buffer: &dyn DeviceBuffer,
        workspace: &mut dyn Workspace,
    ) -> Result<(), Cause> {
        if buffer.range().len() > STAGED_AT_ONCE
            && self.endpoint.group.engine.devices().obstacle(self.peer).is_none()
            && self.serve_fetches(buffer, workspace).await?
        {
            return Ok(());
        }
        self.stage(buffer.range(), workspace).await
    }

    /// Returns whether the receiver has fetched the message, and not asked to be sent it.
    async fn serve_fetches(
        &mut self,
        buffer: &dyn DeviceBuffer,
        workspace: &mut dyn Workspace,
    ) -> Result<bool, Cause> {
        let (endpoint, source) = (self.endpoint.clone(), buffer.range());
        let (engine, len) = (&endpoint.group.engine, source.len());
        let needed = fetching::ring_for(len);
        let reserved = workspace.reserve_ring(needed, needed).await;
        let (ring, export) = match reserved {
            Ok(reserved) => reserved,
            Err(error) => {
                engine.devices().warn_of_staging(engine.rank(), self.peer, &error.to_string());
                return Ok(false);
            }
        };
        let offer = DeviceOffer { ring: export, source: buffer.export() };
        let mut transfers = Transfers { workspace, verify: engine.roster().verify };
        loop {
            let next = |sending: &Self, state: &mut State| match sending.phase {
                Phase::Unannounced | Phase::Aborted => None,
                Phase::Offered { sequence, .. } => {
                    Some(Some((sequence, sending.lane(state)?.fetches.pop_front()?)))
                }
                Phase::Flowing { .. } => Some(None),
            };
            let (sequence, (offset, note)) =
                match self.advance(Ready::OnDevice { offer: &offer, len }, next).await? {
                    None => return Ok(true),
                    Some(None) => return Ok(false),
                    Some(Some(fetch)) => fetch,
                };
            let (chunk, slot) = fetching::chunk_at(offset, len);
            let placing = place(&mut transfers, ring.part(slot), source.part(chunk), note);
            let note = placing.await.map_err(|error| self.device_failure(error))?;
            self.phase = Phase::Offered { sequence, is_lent: true };
            let header = Header::new(Kind::Placed, endpoint.route, sequence, offset);
            engine.lock().links.post(self.peer, header, bytemuck::bytes_of(&note));
        }
    }

    /// One chunk comes from the device while the one before it is sent.
    async fn stage(
        &mut self,
        source: DeviceRange,
        workspace: &mut dyn Workspace,
    ) -> Result<(), Cause> {
        let (len, verify) = (source.len(), self.endpoint.group.engine.roster().verify);
        let chunk = |start: usize| source.part(len.min(start)..len.min(start + STAGED_CHUNK));
        let slot = |start: usize| start % (2 * STAGED_CHUNK);
        let mut start = 0;
        loop {
            let staging = async {
                if start == 0 {
                    workspace.reserve_staging(len.min(2 * STAGED_CHUNK)).await?;
                    workspace.download(Lane::Out, 0, chunk(0))?;
                }
                workspace.finish().await?;
                if verify {
                    let sum =
                        checksum(workspace.staging(slot(start)..slot(start) + chunk(start).len()));
                    Transfers { workspace, verify }.compare(chunk(start), sum, start).await?;
                }
                workspace.download(
                    Lane::Out,
                    slot(start + STAGED_CHUNK),
                    chunk(start + STAGED_CHUNK),
                )?;
                workspace.submit()
            };
            staging.await.map_err(|error| self.device_failure(error))?;
            let bytes = &*workspace.staging(slot(start)..slot(start) + chunk(start).len());
            let end = start + bytes.len();
            let is_sent = |sending: &Self, _: &mut State| {
                matches!(sending.phase, Phase::Flowing { sent, .. } if sent == end).then_some(())
            };
            if self.advance(Ready::Staged { bytes, start, len }, is_sent).await?.is_none() {
                return Ok(());
            }
            start = end;
        }
    }
}

async fn place(
    transfers: &mut Transfers<'_>,
    slot: DeviceRange,
    chunk: DeviceRange,
    mut note: Note,
) -> io::Result<Note> {
    if note.in_place == 0 {
        transfers.workspace.copy(Lane::Out, slot, chunk)?;
        transfers.workspace.finish().await?;
    }
    if transfers.verify {
        note.sum = transfers.checksum(&[chunk]).await?;
    }
    Ok(note)
}
