//! Moving chunks to and from the peer's memory, striped over the rails.

use smallvec::SmallVec;

use super::{Connection, DEPTH};
use crate::{
    pairing::MOST_RAILS,
    pool::{Chunk, Use},
    rail::Rail,
    ring::RemoteAddress,
    side::Note,
    verbs::{Verb, Work},
};

/// Reading ahead leaves so many chunks for the head frames of other links.
const RESERVE: usize = 4;
/// Places in a send queue that transfers leave to records.
const LEFT_TO_RECORDS: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Waiting,
    Posted {
        rail: usize,
        number: u64,
    },
    /// No rail can do it.
    Stranded,
    /// The peer has been asked to send it over the socket.
    Asked,
    Done,
}

pub struct Transfer {
    pub verb: Verb,
    pub place: RemoteAddress,
    /// How many of the first rails it has keys for.
    pub rails: usize,
    pub len: usize,
    pub chunk: Option<Chunk>,
    pub stage: Stage,
}

impl Transfer {
    pub fn new(verb: Verb, place: RemoteAddress, len: usize) -> Self {
        Self { verb, place, rails: MOST_RAILS, len, chunk: None, stage: Stage::Waiting }
    }

    /// A write completes when the peer's NIC has it, which may be before its memory does. So a read
    /// follows it, which cannot overtake it.
    pub fn posts(&self) -> u64 {
        if matches!(self.verb, Verb::Write) { 2 } else { 1 }
    }
}

impl Connection {
    pub(super) fn transfers(&mut self) -> impl Iterator<Item = &mut Transfer> {
        self.fetches.iter_mut().take(DEPTH).chain(self.windows.transfers())
    }

    pub(super) fn note_completions(&mut self) {
        for transfer in self.fetches.iter_mut().take(DEPTH).chain(self.windows.transfers()) {
            if let Stage::Posted { rail, number } = transfer.stage
                && self.rails[rail].as_ref().is_some_and(|rail| rail.tally.completed >= number)
            {
                transfer.stage = Stage::Done;
            }
        }
        let done = self.fetches.iter().take_while(|fetch| fetch.stage == Stage::Done).count();
        self.reads.done = self.reads.consumed + done as u64;
    }

    pub(super) fn move_transfers(&mut self) {
        self.note_completions();
        for (index, fetch) in self.fetches.iter_mut().take(DEPTH).enumerate() {
            if fetch.chunk.is_none() {
                // Later frames get their turn when the head is consumed.
                let (reserve, bell) =
                    if index == 0 { (0, Some(&self.seat.bell)) } else { (RESERVE, None) };
                fetch.chunk = self.pool.take(Use::Receiving, reserve, bell);
                if fetch.chunk.is_none() {
                    break;
                }
            }
        }
        if self.failures.are_agreed() {
            self.post_transfers();
        }
        for (fetch, count) in self.fetches.iter_mut().take(DEPTH).zip(self.reads.consumed..) {
            if fetch.stage == Stage::Stranded {
                fetch.stage = Stage::Asked;
                self.side.say(Note::new(Note::ASK, count, 0), [][..].into());
            }
        }
        self.tidy_windows();
    }

    /// Gives each waiting transfer to the rail that has had the least for its rate, in one batch per rail.
    fn post_transfers(&mut self) {
        let mut batches: [SmallVec<[Work<'_>; 2]>; MOST_RAILS] = Default::default();
        for transfer in self.fetches.iter_mut().take(DEPTH).chain(self.windows.transfers()) {
            let (Stage::Waiting, Some(chunk)) = (transfer.stage, &transfer.chunk) else { continue };
            let open = self.rails.iter_mut().enumerate().take(transfer.rails);
            let open = open.filter_map(|(index, rail)| Some((index, rail.as_mut()?)));
            let Some((index, rail)) = open.min_by_key(|(_, rail)| rail.tally.busy) else {
                transfer.stage = Stage::Stranded;
                continue;
            };
            let batch = &mut batches[index];
            if rail.room() <= batch.len() + LEFT_TO_RECORDS {
                break;
            }
            rail.tally.busy += ((transfer.len as u64) << 20) / u64::from(rail.megabits.max(1));
            let steps = [(transfer.verb, transfer.len), (Verb::Read, 1)];
            batch.extend(steps[..transfer.posts() as usize].iter().map(|&(verb, len)| Work {
                verb,
                pages: &self.pool.pages,
                offset: chunk.offset,
                len,
                local_key: rail.adapter.pool.local_key,
                remote_address: transfer.place.address,
                remote_key: transfer.place.keys[index],
                signal: None,
            }));
            transfer.stage =
                Stage::Posted { rail: index, number: rail.tally.posted + batch.len() as u64 };
        }
        let mut failures = Vec::new();
        for (index, mut batch) in
            batches.into_iter().enumerate().filter(|(_, batch)| !batch.is_empty())
        {
            let post = |rail: &mut Rail| rail.post(&mut batch, &self.seat.host.counters);
            if let Some(Err(error)) = self.rails[index].as_mut().map(post) {
                failures.push((index, error));
            }
        }
        for (index, error) in failures {
            self.close_rail(index, Some(error.into()));
        }
    }
}
