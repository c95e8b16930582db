//! Putting a stream's bytes in order. No I/O here.
//!
//! quinn closes a connection once a stream has over 1,024 gaps, which one overflow of a deep queue
//! can cause. So its chunks are taken as they come, and wait here.

use std::collections::{BTreeMap, VecDeque};

use bytes::{Buf, Bytes};

#[derive(Default)]
pub struct Reassembly {
    ready: VecDeque<Bytes>,
    /// The offset at which those end.
    end: u64,
    /// What lies beyond a gap, by offset.
    early: BTreeMap<u64, Bytes>,
}

impl Reassembly {
    /// No byte may be given twice.
    pub fn insert(&mut self, offset: u64, bytes: Bytes) {
        if offset != self.end {
            self.early.insert(offset, bytes);
            return;
        }
        let mut next = Some(bytes);
        while let Some(bytes) = next {
            self.end += bytes.len() as u64;
            self.ready.push_back(bytes);
            next = self.early.remove(&self.end);
        }
    }

    pub fn has_bytes(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn read(&mut self, buffer: &mut [u8]) -> usize {
        let mut filled = 0;
        while filled < buffer.len()
            && let Some(first) = self.ready.front_mut()
        {
            let len = first.len().min(buffer.len() - filled);
            first.copy_to_slice(&mut buffer[filled..filled + len]);
            filled += len;
            self.ready.pop_front_if(|first| first.is_empty());
        }
        filled
    }
}
