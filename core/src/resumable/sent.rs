//! The frames that the peer has yet to confirm. No I/O here.

use std::{collections::VecDeque, mem};

use rankwire_transport_api::frame::Header;

use super::received::{Position, weight};

/// The number of a frame that has not been sent on the present connection.
const UNSENT: u64 = u64::MAX;
/// Short payloads share a block, up to this many bytes.
const SHARED_BLOCK: usize = 32 << 10;

/// About what one confirmation frees. The rest of a burst goes back, for other peers.
const MOST_SPARE: usize = 6;

#[derive(Clone, Copy)]
struct Kept {
    header: Header,
    number: u64,
    /// Where its payload lies.
    block: usize,
    start: usize,
    len: usize,
}

#[derive(Default)]
pub(super) struct Unconfirmed {
    frames: VecDeque<Kept>,
    blocks: VecDeque<Vec<u8>>,
    /// How many blocks have gone from the front.
    first_block: usize,
    /// The last one to be freed is used first, since it is likeliest to be in the cache.
    spare: Vec<Vec<u8>>,
    weight: usize,
    /// How many frames at the back are still to be sent again.
    unsent: usize,
    /// Counts the connections by which frames have been numbered.
    pub generation: u64,
}

impl Unconfirmed {
    #[inline]
    pub fn weight(&self) -> usize {
        self.weight
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.unsent > 0
    }

    #[inline]
    pub fn keep(&mut self, number: u64, header: Header, parts: [&[u8]; 2]) {
        let len = parts[0].len() + parts[1].len();
        if self
            .blocks
            .back()
            .is_none_or(|last| last.len() + len > SHARED_BLOCK.max(last.capacity()))
        {
            self.blocks.push_back(self.spare.pop().unwrap_or_default());
        }
        let last = self.blocks.len() - 1;
        let bytes = &mut self.blocks[last];
        let (block, start) = (self.first_block + last, bytes.len());
        self.frames.push_back(Kept { header, number, block, start, len });
        if len > SHARED_BLOCK {
            bytes.reserve_exact(len);
        }
        parts.into_iter().for_each(|part| bytes.extend_from_slice(part));
        self.weight += weight(len);
    }

    /// Forgets the frames before `number`.
    pub fn confirm(&mut self, number: u64) {
        while let Some(frame) = self.frames.pop_front_if(|frame| frame.number < number) {
            self.weight -= weight(frame.len);
        }
        let unused =
            self.frames.front().map_or(self.blocks.len(), |it| it.block - self.first_block);
        self.first_block += unused;
        for mut block in self.blocks.drain(..unused) {
            block.clear();
            self.spare.extend((self.spare.len() < MOST_SPARE).then_some(block));
        }
    }

    /// Forgets what the peer has, and makes the rest unsent.
    pub fn rewind(&mut self, position: &Position) {
        let lacked = |frame: Kept| {
            // Otherwise nothing of this generation has arrived.
            let consumed = if position.generation == self.generation {
                position.lacks(frame.number)?
            } else {
                0
            };
            Some(frame.after(consumed.min(frame.len)))
        };
        self.frames = mem::take(&mut self.frames).into_iter().filter_map(lacked).collect();
        self.weight = self.frames.iter().map(|frame| weight(frame.len)).sum();
        self.unsent = self.frames.len();
        self.generation += 1;
    }

    pub fn next_unsent(&self) -> Option<(Header, &[u8])> {
        let &Kept { header, block, start, len, .. } =
            self.frames.get(self.frames.len() - self.unsent)?;
        Some((header, &self.blocks[block - self.first_block][start..][..len]))
    }

    /// The first `len` bytes of that frame have been sent, under `number`.
    pub fn note_resent(&mut self, number: u64, len: usize) {
        let index = self.frames.len() - self.unsent;
        let whole = self.frames[index];
        self.frames[index] = Kept { len, number, ..whole };
        if len == whole.len {
            return self.unsent -= 1;
        }
        self.frames.insert(index + 1, whole.after(len));
        self.weight += weight(0);
    }

    pub fn shrink(&mut self) {
        self.frames.shrink_to(2 * self.frames.len() + 16);
        self.spare = Vec::new();
        self.blocks.back_mut().into_iter().for_each(Vec::shrink_to_fit);
    }
}

impl Kept {
    /// The unsent rest, after so many bytes.
    fn after(self, len: usize) -> Self {
        Self {
            header: self.header.after(len),
            number: UNSENT,
            start: self.start + len,
            len: self.len - len,
            ..self
        }
    }
}
