//! A message in the unexpected queue, from its announcement until a receive returns it.

use std::{any::Any, io, iter, ops::Range};

use bytemuck::Pod;
use rankwire_codec::Encoded;
use rankwire_transport_api::{
    copy::FillFrom,
    frame::WHOLE_FRAME,
    link::{Arrival, Link},
    remote::RemoteKey,
};

use super::channel::Share;
use crate::protocol::malformed;

/// Memory that a receive owns, and fills with a message.
pub trait Storage: Any + Send {
    /// Room for `len` bytes, unless memory has run out.
    fn with_len(len: usize) -> Option<Self>
    where
        Self: Sized;

    /// That room.
    fn room(&mut self) -> &mut [u8];
}

impl<T: Pod + Send> Storage for Vec<T> {
    fn with_len(len: usize) -> Option<Self> {
        bytemuck::try_zeroed_vec(len.div_ceil(size_of::<T>())).ok()
    }

    fn room(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(self)
    }
}

impl Storage for Encoded {
    #[inline]
    fn with_len(len: usize) -> Option<Self> {
        Self::to_fill(len)
    }

    #[inline]
    fn room(&mut self) -> &mut [u8] {
        self
    }
}

/// Bytes of a message or a pipe that came while their future was not being polled.
pub(crate) struct Fragment {
    pub offset: u64,
    pub bytes: Vec<u8>,
}

impl Fragment {
    /// Takes what has arrived of the head frame.
    pub fn take(link: &mut dyn Link, arrival: &Arrival) -> io::Result<Self> {
        Self::take_into(Vec::new(), link, arrival)
    }

    /// Likewise, into the memory of `bytes`, which is empty.
    pub fn take_into(
        mut bytes: Vec<u8>,
        link: &mut dyn Link,
        arrival: &Arrival,
    ) -> io::Result<Self> {
        let payload = link.payload()?;
        bytes.try_reserve_exact(payload.len())?;
        payload.append_to(&mut bytes);
        link.consume(bytes.len());
        Ok(Self { offset: arrival.header.offset().saturating_add(arrival.consumed as u64), bytes })
    }

    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.bytes.len() as u64)
    }
}

/// A run of a message that the receiver may read from the sender's memory.
#[derive(Clone)]
pub(crate) struct RemoteRange {
    pub range: Range<usize>,
    pub key: RemoteKey,
    /// Where it starts in the memory that the key opens.
    pub offset: usize,
}

impl RemoteRange {
    /// The payload of a `RequestToSend` or a `NextPart`.
    pub fn encode(&self) -> Vec<u8> {
        [bytemuck::bytes_of(&[self.range.end as u64, self.offset as u64]), self.key.as_bytes()]
            .concat()
    }

    /// The part of a message of `len` bytes that begins at `start`, if the payload names one.
    pub fn decode(payload: &[u8], start: usize, len: usize) -> io::Result<Option<Box<Self>>> {
        let Some((numbers, key)) = payload.split_first_chunk::<16>() else { return Ok(None) };
        let [end, offset] = bytemuck::pod_read_unaligned::<[u64; 2]>(numbers).map(|it| it as usize);
        match RemoteKey::from_bytes(key)
            .filter(|_| start < end && end <= len && offset.checked_add(len).is_some())
        {
            Some(key) => Ok(Some(Box::new(Self { range: start..end, key, offset }))),
            None => Err(malformed("a bad request to send")),
        }
    }
}

#[derive(Default)]
pub(crate) enum Stage {
    /// The sender waits until it is cleared to send, or until the part has been read.
    Requested(Option<Box<RemoteRange>>),
    /// It has been read up to this offset, which the sender has yet to confirm.
    Read(usize),
    /// The rest comes in frames.
    #[default]
    Flowing,
}

/// What has been put together of a message, as by a receive that was dropped. The next goes on from there.
pub(crate) struct SavedProgress {
    pub storage: Box<dyn Storage>,
    /// Nothing beyond this offset has been written.
    pub written: usize,
}

#[derive(Default)]
pub(crate) struct Message {
    pub len: usize,
    /// Bytes in `fragments`, in `partial`, or with the receive that has claimed it.
    pub arrived: usize,
    pub stage: Stage,
    pub fragments: Vec<Fragment>,
    pub partial: Option<SavedProgress>,
    /// Whether it counts against the buffer.
    pub is_charged: bool,
    pub share: Option<Share>,
    pub is_claimed: bool,
    /// For a whole request to an actor, the tag of its call, or else 0.
    pub call: u64,
    /// For so many ticks, a receive that waits for its device is not taken to have been abandoned.
    pub grace: u16,
    /// How often its request was looked at since a receive last worked on it.
    pub deferrals: u8,
    /// The sender's checksums of a message that was read from its memory.
    pub sums: Vec<u64>,
}

impl Message {
    pub fn new(len: usize, stage: Stage) -> Self {
        Self { len, is_charged: matches!(stage, Stage::Flowing), stage, ..Self::default() }
    }

    pub fn is_flowing(&self) -> bool {
        matches!(self.stage, Stage::Flowing)
    }

    pub fn is_complete(&self) -> bool {
        self.is_flowing() && self.arrived == self.len
    }

    /// Whether the rest of this frame can be part of it.
    pub fn admits(&self, arrival: &Arrival) -> bool {
        let end =
            arrival.header.offset().saturating_add((arrival.consumed + arrival.remaining) as u64);
        self.is_flowing() && arrival.remaining <= self.len - self.arrived && end <= self.len as u64
    }

    /// The first eight bytes of a whole message, which for an actor name the call.
    pub fn tag(&mut self) -> Option<u64> {
        if !self.is_complete() || self.len < 8 {
            return None;
        }
        let mut tag = self
            .partial
            .as_mut()
            .and_then(|it| it.storage.room().first_chunk().copied())
            .unwrap_or_default();
        // A socket may have cut the tag in two.
        for fragment in self.fragments.iter().filter(|fragment| fragment.offset < 8) {
            iter::zip(&mut tag[fragment.offset as usize..], &fragment.bytes)
                .for_each(|(to, from)| *to = *from);
        }
        Some(u64::from_le_bytes(tag))
    }

    /// Gives a long message memory of its own, so that its frames need no assembling.
    pub fn reserve(&mut self) {
        if self.len > WHOLE_FRAME && self.arrived == 0 && self.partial.is_none() {
            self.partial = Encoded::with_len(self.len)
                .map(|it| SavedProgress { storage: Box::new(it), written: 0 });
        }
    }

    /// The bytes of a whole message, unless memory has run out.
    pub fn into_bytes(self) -> Option<Encoded> {
        let saved = self.partial.and_then(|it| (it.storage as Box<dyn Any>).downcast().ok());
        let mut bytes = saved.map(|it| *it).or_else(|| Encoded::with_len(self.len))?;
        assemble(&self.fragments, &mut bytes);
        Some(bytes)
    }
}

/// Puts each fragment in its place in `room`.
pub(crate) fn assemble(fragments: &[Fragment], room: &mut [u8]) {
    for fragment in fragments {
        room[fragment.offset as usize..fragment.end() as usize].fill_from(&fragment.bytes);
    }
}
