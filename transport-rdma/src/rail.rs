//! One of a link's connections, and the accounts of its two queues.

use std::io;

use crate::{
    counters::{Count, Counters},
    nic::{Breakdown, Completion, Queue, RECEIVE_DEPTH, SEND_DEPTH, Verb, Work},
    pairing::MOST_RAILS,
};

/// Writes to the ring ask for a completion only this often, to free their places in the queue.
const SIGNAL_EVERY: u64 = 16;
const REPOST_EVERY: usize = 16;
/// The peer is told once it has used this many receives.
const REPORT_EVERY: u8 = 32;

/// What a write is for. Each may use receives that are denied to the ones before, so that the two
/// ends never both wait for credit.
#[derive(Clone, Copy)]
pub enum Errand {
    Records = 64,
    Credit = 80,
    Receives = 96,
}

// The news of each other rail's failure needs no credit, and always has room.
const _: () =
    assert!(Errand::Receives as usize + REPOST_EVERY + MOST_RAILS <= RECEIVE_DEPTH as usize);

pub struct Rail {
    pub queue: Box<dyn Queue>,
    /// Whether the other end is known to have its own in place. Until then, this one only listens.
    pub is_usable: bool,
    pub tally: Tally,
}

#[derive(Default)]
pub struct Tally {
    /// Work is numbered from 1.
    pub posted: u64,
    pub completed: u64,
    signalled: u64,
    /// The time that its share of the stripes has taken at its rate.
    pub busy: u64,
    writes_sent: u8,
    /// How many of those the peer has replaced the receives of.
    pub writes_credited: u8,
    writes_seen: u8,
    writes_reported: u8,
    to_repost: usize,
}

impl Rail {
    pub fn new(queue: Box<dyn Queue>) -> Self {
        Self { queue, is_usable: false, tally: Tally::default() }
    }

    /// Whether its completion queue is worth a look, if it carries no records.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.tally.completed < self.tally.signalled
    }

    #[inline]
    pub fn room(&self) -> usize {
        SEND_DEPTH as usize - (self.tally.posted - self.tally.completed) as usize
    }

    #[inline]
    pub fn may_write(&self, errand: Errand) -> bool {
        let Tally { writes_sent, writes_credited, .. } = self.tally;
        writes_sent.wrapping_sub(writes_credited) < errand as u8 && self.room() > MOST_RAILS
    }

    #[inline]
    pub fn owes_receives(&self) -> bool {
        self.tally.writes_seen.wrapping_sub(self.tally.writes_reported) >= REPORT_EVERY
    }

    /// The count of the peer's writes, for a write that is about to be posted.
    #[inline]
    pub fn report_writes(&mut self) -> u8 {
        self.tally.writes_reported = self.tally.writes_seen;
        self.tally.writes_seen
    }

    /// Numbers the work, decides which of it is signalled, and posts it.
    ///
    /// # Safety
    /// As for [`Queue::post`].
    #[inline]
    pub unsafe fn post(&mut self, batch: &mut [Work], counters: &Counters) -> io::Result<()> {
        let tally = &mut self.tally;
        for work in &mut *batch {
            let is_to_ring = matches!(work.verb, Verb::WriteAndTell { .. });
            tally.posted += 1;
            tally.writes_sent = tally.writes_sent.wrapping_add(is_to_ring.into());
            if !is_to_ring || tally.posted - tally.signalled >= SIGNAL_EVERY {
                (work.signal, tally.signalled) = (Some(tally.posted), tally.posted);
            }
            if self.queue.is_inline(work) {
                counters.add(Count::InlinePosts, 1);
            }
        }
        counters.add(Count::Posts, batch.len());
        counters.add(Count::Doorbells, 1);
        // SAFETY: the caller vouches for it.
        unsafe { self.queue.post(batch) }
    }

    /// Takes the completions, and shows each of the peer's writes to `told` with its length.
    /// Returns whether there were any.
    #[inline]
    pub fn poll(
        &mut self,
        counters: &Counters,
        mut told: impl FnMut(u32, usize),
    ) -> Result<bool, Breakdown> {
        let (tally, mut moved, mut breakdown) = (&mut self.tally, false, None);
        self.queue.poll(&mut |completion| match completion {
            _ if breakdown.is_some() => {}
            Completion::Done(number) => {
                (tally.completed, moved) = (number, true);
                counters.add(Count::SendCompletions, 1);
            }
            Completion::Told { word, len } => {
                (tally.writes_seen, moved) = (tally.writes_seen.wrapping_add(1), true);
                tally.to_repost += 1;
                counters.add(Count::ReceiveCompletions, 1);
                told(word, len);
            }
            Completion::Failed(failure) => breakdown = Some(failure),
        });
        if let Some(breakdown) = breakdown {
            return Err(breakdown);
        }
        if tally.to_repost >= REPOST_EVERY {
            self.queue.expect(std::mem::take(&mut tally.to_repost))?;
        }
        Ok(moved)
    }
}
