//! Turning the frames of a sound rank into those of a faulty one.

use std::{ops::Range, sync::Arc};

use fastrand::Rng;
use rankwire_transport_api::frame::WHOLE_FRAME;

use crate::link::Frame;

/// The kind is the low byte of a header.
pub const CONTROL: u8 = 11;
const KINDS: u8 = 16;
const VARIANTS: &str = "Open Accepted Refused Subscribe End Reject Panic Withdraw Withdrawn Hello Leave Broken Void \
    Agree Revoke Lost Severed Ping Pong Sync Synced Farewell";

/// Where a control payload names its variant: after the form, a tag and the name's length.
pub fn variant_name(payload: &[u8]) -> Range<usize> {
    3..3 + usize::from(payload[2] >> 2)
}

pub struct Garbler {
    random: Rng,
    /// Real frames, by what they are, so that the rare ones are drawn as often as the rest.
    samples: Arc<Vec<Vec<Frame>>>,
    /// One frame in this many is tampered with.
    rarity: u32,
    /// This run's frames, whose routes and sequences the receiver is waiting for.
    seen: Vec<Frame>,
}

impl Garbler {
    pub fn new(seed: u64, samples: Arc<Vec<Vec<Frame>>>) -> Self {
        let mut random = Rng::with_seed(seed);
        Self { rarity: 2 << random.u8(..5), random, samples, seen: Vec::new() }
    }

    pub fn garble(&mut self, frame: Frame) -> Vec<Frame> {
        self.seen.push(frame.clone());
        if self.random.u32(..self.rarity) != 0 {
            return vec![frame];
        }
        match self.random.u8(..8) {
            0 => Vec::new(),
            1 => vec![self.mutate(frame)],
            2 => vec![self.arbitrary(), frame],
            3 | 4 => {
                let again = self.recent();
                vec![self.mutate(again), frame]
            }
            5 => vec![self.sample(), frame],
            _ => {
                let sample = self.sample();
                vec![self.mutate(sample), frame]
            }
        }
    }

    fn recent(&mut self) -> Frame {
        self.seen[self.random.usize(self.seen.len().saturating_sub(4)..self.seen.len())].clone()
    }

    fn sample(&mut self) -> Frame {
        let alike = &self.samples[self.random.usize(..self.samples.len())];
        alike[self.random.usize(..alike.len())].clone()
    }

    fn arbitrary(&mut self) -> Frame {
        let tag = self.random.u64(..4) << 8 | u64::from(self.random.u8(..=KINDS));
        let len = [0, 0, 4, 24, 100, WHOLE_FRAME, WHOLE_FRAME + 1, 20_000][self.random.usize(..8)];
        let mut payload = vec![0; len];
        self.random.fill(&mut payload);
        Frame { header: [tag, self.recent().header[1], self.number()], payload }
    }

    /// Mostly one at which arithmetic or indexing goes wrong.
    fn number(&mut self) -> u64 {
        match self.random.u8(..4) {
            0 => self.random.u64(..10),
            1 => u64::MAX - self.random.u64(..3),
            2 => (1 << self.random.u8(..64)) - self.random.u64(..2),
            _ => self.random.u64(..),
        }
    }

    fn mutate(&mut self, Frame { mut header, mut payload }: Frame) -> Frame {
        let is_control = header[0] as u8 == CONTROL;
        // A control frame's header says next to nothing.
        match self.random.u8(if is_control { 3..9 } else { 0..6 }) {
            0 => header[0] = self.number() << 8 | header[0] & 0xff,
            1 | 2 => header[2] = self.number(),
            3 => header[0] = header[0] & !0xff | u64::from(self.random.u8(..KINDS)),
            4 => payload.resize(self.random.usize(..payload.len() + 9), 0),
            // Several variants share a layout, so this makes those that sound ranks rarely send.
            6 if payload.len() > 2 && variant_name(&payload).end <= payload.len() => {
                let name = self.random.choice(Vec::from_iter(VARIANTS.split(' '))).unwrap();
                payload.splice(variant_name(&payload), name.bytes());
                payload[2] = (name.len() as u8) << 2 | payload[2] & 3;
            }
            _ => {
                // Mostly the value of a `u64` field, whose tag this is.
                let mut starts: Vec<_> =
                    (1..payload.len()).filter(|&at| payload[at - 1] == 8).collect();
                starts.push(self.random.usize(..=payload.len()));
                let start = self.random.choice(starts).unwrap();
                let bytes = self.number().to_le_bytes();
                payload.iter_mut().skip(start).zip(bytes).for_each(|(old, new)| *old = new);
            }
        }
        Frame { header, payload }
    }
}
