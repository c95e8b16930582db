//! Chunks that go back and forth between the two ends of a link.
//!
//! A chunk that was just read lies in the reader's cache, so the reader fills it without a miss. When
//! traffic flows both ways, each cache line then moves between cores once per message and not twice.
//! A bounce buffer belongs to the end that received it last. An end that has none uses its pool.

use std::{ops::Range, sync::Arc};

use rankwire_transport_api::span::Span;

use crate::{mapping::Mapping, pool::CHUNK};

const MOST_PER_LINK: usize = 16;
/// For all the links of one rank.
const MOST_PER_RANK: usize = 64;

/// How many a link has, on a host of so many ranks.
pub fn count_for(ranks: usize) -> usize {
    (MOST_PER_RANK / ranks.max(1)).min(MOST_PER_LINK) & !1
}

pub struct BounceBuffers {
    mapping: Arc<Mapping>,
    area: Range<usize>,
    /// The offsets of those at this end. The last came last.
    here: Vec<usize>,
}

impl BounceBuffers {
    /// They fill `mapping` from `start` on, and each end begins with half.
    pub fn new(mapping: Arc<Mapping>, start: usize, takes_first_half: bool) -> Self {
        let area = start..mapping.len();
        let half = area.len() / 2;
        let first = if takes_first_half { start } else { start + half };
        let mut here = Vec::with_capacity(MOST_PER_LINK);
        here.extend((first..first + half).step_by(CHUNK));
        Self { mapping, area, here }
    }

    /// Fills one with at most a chunk of bytes, and returns its offset. It is the peer's from now on.
    #[inline]
    pub fn load(&mut self, prefix: &[u8], body: &[u8]) -> Option<usize> {
        let offset = self.here.pop()?;
        self.mapping.write(offset, prefix);
        self.mapping.write(offset + prefix.len(), body);
        Some(offset)
    }

    /// Whether the peer can have sent one there, with so many bytes.
    #[inline]
    pub fn admits(&self, offset: usize, len: usize) -> bool {
        self.area.contains(&offset)
            && (offset - self.area.start).is_multiple_of(CHUNK)
            && len <= CHUNK
            && self.here.len() < self.area.len() / CHUNK
    }

    #[inline]
    pub fn bytes(&self, offset: usize) -> Span<'_> {
        self.mapping.span().skip(offset)
    }

    /// Keeps one that has been read.
    #[inline]
    pub fn keep(&mut self, offset: usize) {
        self.here.push(offset);
    }
}
