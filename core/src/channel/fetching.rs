//! The protocol of a message that goes from device to device.
//!
//! The offer names the sender's ring. The receiver fetches chunk after chunk, and the sender places
//! each in one of the ring's two slots. The end is that of a loan: `Pulled`, then `Confirm`. Until
//! then the receiver can start again, or grant the offer and have the bytes sent.

use std::{collections::VecDeque, io, ops::Range};

use bytemuck::{Pod, Zeroable};

use super::table::Channels;
use crate::{
    device::Export,
    engine::{
        dispatch::malformed,
        parked::{Key, Parked},
    },
    frame::Header,
};

pub(super) const SLOTS: usize = 2;
pub(super) const CHUNK: usize = 8 << 20;
/// For so many ticks, a receive that waits for its device is not taken to have been abandoned.
pub(super) const GRACE_TICKS: u32 = 250;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct DeviceOffer {
    pub ring: Export,
    /// The sender's buffer, if it can be read in place.
    pub source: Export,
}

/// The payload of `Fetch` and of `Placed`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Note {
    /// Counts the receives that have taken the message on.
    pub attempt: u32,
    /// Whether the receiver reads the sender's buffer, so that nothing has to be copied.
    pub in_place: u32,
    /// The chunk's checksum, under `RANKWIRE_VERIFY`.
    pub sum: u64,
}

/// The receiver's side of an offer.
pub(super) struct Fetching {
    pub offer: DeviceOffer,
    pub attempt: u32,
    pub placed: VecDeque<(u64, Note)>,
    pub grace: u32,
}

/// The chunk at `offset` of a message of `len` bytes, and its slot in the ring.
pub(super) fn chunk_at(offset: u64, len: usize) -> (Range<usize>, Range<usize>) {
    let index = offset.min(len as u64) as usize / CHUNK;
    let chunk = index * CHUNK..len.min((index + 1) * CHUNK);
    let slot = index % SLOTS * CHUNK;
    (chunk.clone(), slot..slot + chunk.len())
}

pub(super) fn ring_for(len: usize) -> usize {
    len.min(SLOTS * CHUNK)
}

fn enqueue(queue: &mut VecDeque<(u64, Note)>, header: Header, note: Note) -> io::Result<()> {
    queue.retain(|(_, earlier)| earlier.attempt == note.attempt);
    if queue.len() == SLOTS {
        return Err(malformed("more chunks than a ring holds"));
    }
    queue.push_back((header.value, note));
    Ok(())
}

fn note_in(payload: &[u8]) -> io::Result<Note> {
    bytemuck::try_pod_read_unaligned(payload).map_err(|_| malformed("a bad note of a chunk"))
}

impl Channels {
    pub(super) fn on_fetch(
        &mut self,
        parked: &mut Parked,
        peer: usize,
        header: Header,
        payload: &[u8],
    ) -> io::Result<()> {
        let (route, note) = (header.route, note_in(payload)?);
        let lane = self.by_route.get_mut(&route).and_then(|it| it.outgoing.get_mut(&peer));
        if let Some(lane) = lane.filter(|lane| lane.in_flight == Some(header.sequence())) {
            enqueue(&mut lane.fetches, header, note)?;
            lane.sends.iter_mut().take(1).for_each(|(_, activity)| activity.idle_beats = 0);
            parked.wake(Key::Outbox { route, peer });
        }
        Ok(())
    }

    pub(super) fn on_placed(
        &mut self,
        parked: &mut Parked,
        peer: usize,
        header: Header,
        payload: &[u8],
    ) -> io::Result<()> {
        let (route, note) = (header.route, note_in(payload)?);
        let message = self.lane(route, peer).and_then(|lane| lane.message(header.sequence()));
        let fetching = message.and_then(|message| message.fetching.as_mut());
        if let Some(fetching) = fetching.filter(|fetching| fetching.attempt == note.attempt) {
            enqueue(&mut fetching.placed, header, note)?;
            parked.wake(Key::Inbox { route });
        }
        Ok(())
    }
}
