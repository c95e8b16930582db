//! Receiving into device memory: fetched from the sender's device, or staged through the host.

mod answers;
mod progress;

use std::{io, ops::Range, panic::Location};

use self::{answers::grant, progress::Progress};
use super::{Destination, Receiving, check_covers};
use crate::{
    block_on,
    channel::{
        RawReceiver,
        fetching::{self, DeviceOffer, GRACE_TICKS, Note},
        state::Stage,
    },
    device::{DeviceBuffer, DeviceRange, Export, Lane, Transfers, Workspace},
    engine::{
        Engine, State,
        survey::Activity,
        waiter::{Patience, Step},
    },
    error::{Cause, Result},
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
            let destination = Room { fits: Box::new(fits), rescued: Vec::new(), spoiled: 0 };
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
    spoiled: usize,
}

impl Destination for Room<'_> {
    type Output = ();
    const IS_ON_HOST: bool = false;

    fn prepare(&mut self, len: usize) -> Result<(), String> {
        (self.fits)(len).and_then(|()| check_covers(len, self.spoiled))
    }

    fn spoil(&mut self, len: usize) {
        self.spoiled = self.spoiled.max(len);
    }

    fn bytes(&mut self) -> &mut [u8] {
        &mut self.rescued
    }

    fn finish(&mut self, _: usize) -> Result<(), String> {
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
                    if done.is_err() && self.written() > 0 {
                        // What was taken from the queue may never have reached the device.
                        self.discard(&mut engine.lock());
                    }
                    done.map_err(|error| engine.devices().failure(&error))??;
                }
            }
        }
    }

    fn written(&self) -> usize {
        self.receiving.claim.as_ref().map_or(0, |claim| claim.written)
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
            self.receiving.destination.spoil(claim.written);
            self.receiving.claim = None;
            (progress.mapped, progress.suspect, progress.taken) = (None, None, 0);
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
                // The whole message is being sent after all.
                progress.suspect = None;
                Some(Chore::Upload(run, at))
            }
            _ if is_complete && progress.is_busy => Some(Chore::Finish),
            _ if is_complete => {
                let received = lane.queue.pop_front();
                channels.release(links, peer, received);
                self.receiving.claim = None;
                let suspect = progress.suspect;
                self.receiving.leave_queue(state);
                let devices = self.receiving.endpoint.group.engine.devices();
                let corruption = suspect.map(|offset| devices.corruption(peer, true, offset));
                return Step::Done(corruption.map_or(Ok(Chore::Return(len)), Err));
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
                    self.progress.suspect.get_or_insert(chunk.start);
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
}

impl Drop for Arriving<'_> {
    /// What has arrived is on the device only, so it is read back for the next receive.
    fn drop(&mut self) {
        let written = self.written();
        let Some(workspace) = self.workspace.as_mut().filter(|_| written > 0) else { return };
        let rescued = &mut self.receiving.destination.rescued;
        rescued.resize(written, 0);
        let outcome = match self.progress.suspect {
            Some(offset) => {
                Err(io::Error::other(format!("the chunk at offset {offset} failed its checksum")))
            }
            None => block_on(workspace.read(rescued, self.buffer.range().part(0..written))),
        };
        if let Err(error) = outcome {
            log!(error, "a message from rank {} was lost on the device: {error}", self.peer);
            self.discard(&mut self.receiving.endpoint.group.engine.lock());
        }
    }
}
