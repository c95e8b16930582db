//! Receiving into device memory: fetched from the sender's device, or staged through the host.

use std::{io, ops::Range, panic::Location};

use super::{Destination, Receiving};
use crate::{
    block_on,
    channel::{
        RawReceiver,
        fetching::{self, CHUNK, DeviceOffer, GRACE_TICKS, Note, SLOTS},
        state::{Message, Stage},
    },
    device::{DeviceBuffer, DeviceRange, Export, Lane, Transfers, Workspace},
    engine::{
        Engine, State,
        links::Links,
        survey::Activity,
        waiter::{Patience, Step},
    },
    error::{Cause, Result},
    frame::{Header, Kind},
    link::BoxFuture,
    log,
    verified::checksum,
};

fn staging_for(buffer: DeviceRange) -> usize {
    buffer.len().clamp(1, 4 << 20)
}

impl RawReceiver {
    /// Like [`receive`](Self::receive), and returns the length in bytes. `fits` may refuse a length.
    ///
    /// The caller keeps the buffer's memory for as long as the future.
    #[track_caller]
    pub fn receive_on_device<'a>(
        &'a self,
        from: usize,
        buffer: Box<dyn DeviceBuffer>,
        fits: impl Fn(usize) -> Result<(), String> + Send + 'a,
    ) -> BoxFuture<'a, Result<usize>> {
        let (endpoint, group) = (&*self.0, &self.0.group);
        let (site, start) = (Location::caller(), group.engine.stopwatch());
        let arriving = group.check_rank(from).map(|peer| {
            let (from, activity) = (Some(peer), Activity::new("recv", site));
            let ticket = group.engine.lock().queue_receive(endpoint.route, from, activity);
            let destination = Room { fits: Box::new(fits), rescued: Vec::new() };
            let receiving = Receiving { endpoint, from, destination, ticket, claim: None };
            Arriving { receiving, peer, buffer, workspace: None, progress: Progress::default() }
        });
        Box::pin(async move {
            let outcome = arriving?.run().await;
            group.engine.record(start, group.route, "recv", site);
            outcome.map_err(|cause| endpoint.failure("receive", cause))
        })
    }
}

/// Stands for the device buffer while a message is looked for, and when it is given back.
struct Room<'a> {
    fits: Box<dyn Fn(usize) -> Result<(), String> + Send + 'a>,
    rescued: Vec<u8>,
}

impl Destination for Room<'_> {
    type Output = ();
    const IS_ON_HOST: bool = false;

    fn prepare(&mut self, len: usize) -> Result<(), String> {
        (self.fits)(len)
    }

    fn bytes(&mut self) -> &mut [u8] {
        &mut self.rescued
    }

    fn finish(&mut self, _: usize) -> Result<()> {
        Ok(())
    }
}

struct Arriving<'a> {
    receiving: Receiving<'a, Room<'a>>,
    peer: usize,
    buffer: Box<dyn DeviceBuffer>,
    workspace: Option<Box<dyn Workspace>>,
    progress: Progress,
}

/// How far the claimed message has come.
#[derive(Default)]
struct Progress {
    /// The sender's memory, and whether that is its buffer and not its ring.
    mapped: Option<(DeviceRange, bool)>,
    /// How much of the staging memory is in use.
    staged: usize,
    /// How much of the first queued piece has been taken.
    taken: usize,
    /// Whether the device may still be at work.
    is_busy: bool,
}

/// What has to be done without the lock.
enum Chore {
    Lease,
    Open(Box<DeviceOffer>, usize),
    Copy(u64, Note, usize),
    /// A run of the message, and where it lies in the staging memory.
    Upload(Range<usize>, usize),
    Finish,
    Return(usize),
}

impl Arriving<'_> {
    async fn run(&mut self) -> Result<usize, Cause> {
        let engine = &*self.receiving.endpoint.group.engine;
        loop {
            let looking = engine.wait(|state, patience| {
                let step = self.next_chore(state, patience);
                self.receiving.endpoint.unless_revoked(state, step)
            });
            match looking.await? {
                Chore::Return(len) => return Ok(len),
                chore => {
                    let done = self.perform(engine, chore).await;
                    done.map_err(|error| engine.devices().failure(&error))??;
                }
            }
        }
    }

    fn next_chore(&mut self, state: &mut State, patience: Patience) -> Step<Result<Chore, Cause>> {
        let (peer, route) = (self.peer, self.receiving.endpoint.route);
        let Some(claim) = &mut self.receiving.claim else {
            return match self.receiving.search(state, patience) {
                Step::Done(outcome) => Step::Done(outcome.map(|(_, len)| Chore::Return(len))),
                Step::Moved => Step::Moved,
                Step::Blocked(key) => Step::Blocked(key),
            };
        };
        let (State { links, channels, .. }, progress) = (&mut *state, &mut self.progress);
        let lane = channels.lane(route, peer);
        let Some(lane) = lane.filter(|lane| lane.position(claim.sequence) == Some(0)) else {
            // Its sender gave it up, or has gone.
            (self.receiving.claim, progress.mapped, progress.taken) = (None, None, 0);
            return Step::Moved;
        };
        let message = &mut lane.queue[0];
        let (len, is_offered) = (message.len, matches!(message.stage, Stage::Offered(_)));
        message.fetching.iter_mut().for_each(|fetching| fetching.grace = GRACE_TICKS);

        let (room, is_complete) = (staging_for(self.buffer.range()), message.is_complete());
        let chore = match (&mut self.workspace, &mut message.fetching) {
            (None, _) => Some(Chore::Lease),
            (_, None) if is_offered => {
                grant(links, message, peer, route);
                return Step::Moved;
            }
            (_, Some(fetching)) if is_offered => match progress.mapped {
                None => Some(Chore::Open(Box::new(fetching.offer), len)),
                Some(_) => fetching.placed.pop_front().map(|(at, note)| Chore::Copy(at, note, len)),
            },
            _ if !message.pieces.is_empty() && progress.staged == room => Some(Chore::Finish),
            (Some(workspace), _) if !message.pieces.is_empty() => {
                let (run, at) =
                    progress.take_pieces(message, workspace.staging(progress.staged..room));
                claim.written = claim.written.max(run.end);
                Some(Chore::Upload(run, at))
            }
            _ if is_complete && progress.is_busy => Some(Chore::Finish),
            _ if is_complete => {
                let received = lane.queue.pop_front();
                channels.release(links, peer, received);
                self.receiving.claim = None;
                self.receiving.leave_queue(state);
                return Step::Done(Ok(Chore::Return(len)));
            }
            _ => None,
        };
        match chore {
            Some(chore) => {
                self.receiving.note_progress(state);
                Step::Done(Ok(chore))
            }
            None if state.attend(peer, Patience::Impatient) => Step::Moved,
            None => Step::Blocked(self.receiving.key()),
        }
    }

    /// The outer error is the device's.
    async fn perform(&mut self, engine: &Engine, chore: Chore) -> io::Result<Result<(), Cause>> {
        let (target, verify) = (self.buffer.range(), engine.roster().verify);
        let Some(workspace) = self.workspace.as_deref_mut() else {
            let mut workspace = self.buffer.lease().await?;
            workspace.reserve_staging(staging_for(target)).await?;
            self.workspace = Some(workspace);
            return Ok(Ok(()));
        };
        match chore {
            Chore::Lease | Chore::Return(_) => {}
            Chore::Open(offer, len) => {
                let ring = fetching::ring_for(len);
                let ring = engine.devices().open(workspace, self.peer, offer.ring, ring).await;
                self.progress.mapped = ring.map(|ring| (ring, false));
                if ring.is_some()
                    && offer.source != Export::NONE
                    && let Ok((source, _)) = workspace.open(offer.source).await
                    && source.len() == len
                {
                    self.progress.mapped = Some((source, true));
                }
                self.start_fetching(&mut engine.lock());
            }
            Chore::Copy(offset, note, len) => {
                let (chunk, slot) = fetching::chunk_at(offset, len);
                let Some((mapped, in_place)) = self.progress.mapped else { return Ok(Ok(())) };
                let to = target.part(chunk.clone());
                workspace.copy(
                    Lane::In,
                    to,
                    mapped.part(if in_place { chunk.clone() } else { slot }),
                )?;
                workspace.finish().await?;
                if verify && (Transfers { workspace, verify }).checksum(&[to]).await? != note.sum {
                    self.discard(&mut engine.lock());
                    return Ok(Err(engine.devices().corruption(self.peer, true, chunk.start)));
                }
                self.after_chunk(&mut engine.lock(), chunk);
            }
            Chore::Upload(run, at) => {
                workspace.upload(Lane::In, target.part(run.clone()), at)?;
                workspace.submit()?;
                self.progress.is_busy = true;
                if verify {
                    let sum = checksum(workspace.staging(at..at + run.len()));
                    if (Transfers { workspace, verify })
                        .checksum(&[target.part(run.clone())])
                        .await?
                        != sum
                    {
                        self.discard(&mut engine.lock());
                        return Ok(Err(engine.devices().corruption(self.peer, false, run.start)));
                    }
                }
            }
            Chore::Finish => {
                workspace.finish().await?;
                (self.progress.staged, self.progress.is_busy) = (0, false);
            }
        }
        Ok(Ok(()))
    }

    /// The claimed message and the links, if the message is still only offered.
    fn offered<'s>(&self, state: &'s mut State) -> Option<(&'s mut Message, &'s mut Links)> {
        let lane = state.channels.lane(self.receiving.endpoint.route, self.peer)?;
        let message = lane.message(self.receiving.claim.as_ref()?.sequence)?;
        matches!(message.stage, Stage::Offered(_)).then_some((message, &mut state.links))
    }

    fn fetch(&self, links: &mut Links, message: &Message, offset: usize) {
        if let (Some(fetching), Some((_, in_place))) = (&message.fetching, self.progress.mapped)
            && offset < message.len
        {
            let note = Note { attempt: fetching.attempt, in_place: in_place.into(), sum: 0 };
            let route = self.receiving.endpoint.route;
            let header = Header::new(Kind::Fetch, route, message.sequence, offset as u64);
            links.post(self.peer, header, bytemuck::bytes_of(&note));
        }
    }

    fn start_fetching(&self, state: &mut State) {
        let Some((message, links)) = self.offered(state) else { return };
        match &mut message.fetching {
            Some(fetching) if self.progress.mapped.is_some() => {
                fetching.attempt = fetching.attempt.wrapping_add(1);
                fetching.placed.clear();
                (0..SLOTS).for_each(|slot| self.fetch(links, message, slot * CHUNK));
            }
            _ => grant(links, message, self.peer, self.receiving.endpoint.route),
        }
    }

    fn after_chunk(&mut self, state: &mut State, chunk: Range<usize>) {
        let Some((message, links)) = self.offered(state) else { return };
        self.fetch(links, message, chunk.start + SLOTS * CHUNK);
        links.count_read(self.peer, chunk.len());
        if chunk.end == message.len {
            (message.stage, message.arrived) = (Stage::Unconfirmed, message.len);
            links.notify(
                self.peer,
                Kind::Pulled,
                self.receiving.endpoint.route,
                message.sequence,
                0,
            );
            self.receiving.claim.iter_mut().for_each(|claim| claim.written = chunk.end);
        }
    }

    /// Throws away the claimed message, whose bytes cannot be had any more, and lets its sender finish.
    fn discard(&mut self, state: &mut State) {
        let route = self.receiving.endpoint.route;
        if let Some((message, links)) = self.offered(state) {
            grant(links, message, self.peer, route);
        }
        let (claim, lane) = (self.receiving.claim.take(), state.channels.lane(route, self.peer));
        let message = claim
            .zip(lane)
            .and_then(|(claim, lane)| lane.queue.remove(lane.position(claim.sequence)?));
        state.channels.release(&mut state.links, self.peer, message);
    }
}

fn grant(links: &mut Links, message: &mut Message, peer: usize, route: u64) {
    message.stage = Stage::Flowing;
    links.notify(peer, Kind::Grant, route, message.sequence, 0);
}

impl Progress {
    /// Moves into `room` the queued pieces that follow one another. Returns their run of the
    /// message, and where it starts in the staging memory.
    fn take_pieces(&mut self, message: &mut Message, room: &mut [u8]) -> (Range<usize>, usize) {
        let start = message.pieces.front().map_or(0, |piece| piece.offset as usize + self.taken);
        let mut filled = 0;
        while let Some(piece) = message.pieces.front()
            && piece.offset as usize + self.taken == start + filled
        {
            let len = (piece.bytes.len() - self.taken).min(room.len() - filled);
            room[filled..][..len].copy_from_slice(&piece.bytes[self.taken..][..len]);
            (filled, self.taken) = (filled + len, self.taken + len);
            if self.taken < piece.bytes.len() {
                break;
            }
            self.taken = 0;
            message.pieces.pop_front();
        }
        self.staged += filled;
        (start..start + filled, self.staged - filled)
    }
}

impl Drop for Arriving<'_> {
    /// What has arrived is on the device only, so it is read back for the next receive.
    fn drop(&mut self) {
        let written = self.receiving.claim.as_ref().map_or(0, |claim| claim.written);
        let Some(workspace) = self.workspace.as_mut().filter(|_| written > 0) else { return };
        let rescued = &mut self.receiving.destination.rescued;
        rescued.resize(written, 0);
        if let Err(error) = block_on(workspace.read(rescued, self.buffer.range().part(0..written)))
        {
            log!(
                error,
                "a message from rank {} was lost with the device that held it: {error}",
                self.peer
            );
            self.discard(&mut self.receiving.endpoint.group.engine.lock());
        }
    }
}
