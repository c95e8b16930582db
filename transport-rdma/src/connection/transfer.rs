//! Moving chunks to and from the peer's memory, striped over the rails.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use smallvec::SmallVec;

use super::{Connection, DEPTH};
use crate::{
    nic::{Hold, Verb, Work},
    pairing::MOST_RAILS,
    pool::{Chunk, Use},
    port_pair::PortPair,
    rail::Rail,
    ring::RemoteAddress,
    side::Note,
};

/// Reading ahead leaves so many chunks for the head frames of other links.
const RESERVE: usize = 4;
/// Places in a send queue that transfers leave to records.
const LEFT_TO_RECORDS: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Waiting,
    /// Its work has the numbers from `first` to `last`.
    Posted {
        rail: usize,
        first: u64,
        last: u64,
    },
    /// A write whose rail has been closed since then, and that might still land.
    Lost(Instant),
    /// No rail can do it.
    Stranded,
    /// The peer has been asked to send it over the socket.
    Asked,
    Done,
}

/// Where on a device a read lands, with the local key on each rail.
pub struct Landing {
    pub address: u64,
    pub keys: [u64; MOST_RAILS],
    pub _lease: Arc<dyn Send + Sync>,
    pub is_abandoned: AtomicBool,
}

impl Hold for Landing {
    fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }
}

pub struct Transfer {
    pub verb: Verb,
    pub place: RemoteAddress,
    /// The rails that it may take, as a mask.
    pub rails: u8,
    pub len: usize,
    /// Its local memory is one of these two.
    pub chunk: Option<Arc<Chunk>>,
    pub landing: Option<Arc<Landing>>,
    pub stage: Stage,
}

impl Transfer {
    pub fn new(verb: Verb, place: RemoteAddress, len: usize) -> Self {
        Self { verb, place, rails: u8::MAX, len, chunk: None, landing: None, stage: Stage::Waiting }
    }

    fn work(&self, rail: usize, PortPair { adapter, .. }: &PortPair) -> io::Result<Work> {
        let (address, local_key, hold): (_, _, Arc<dyn Hold>) = match (&self.chunk, &self.landing) {
            (Some(chunk), _) => {
                (chunk.address(), chunk.key(&*adapter.nic, &adapter.pool)?, chunk.clone())
            }
            (_, Some(landing)) => (landing.address, landing.keys[rail], landing.clone()),
            _ => unreachable!("it has its memory"),
        };
        let (remote_address, remote_key) = (self.place.address, self.place.keys[rail]);
        Ok(Work {
            verb: self.verb,
            address,
            len: self.len,
            local_key,
            remote_address,
            remote_key,
            signal: None,
            hold: Some(hold),
        })
    }
}

impl Connection {
    pub(super) fn note_completions(&mut self) {
        for transfer in self.fetches.iter_mut().take(DEPTH).chain(self.windows.transfers()) {
            if let Stage::Posted { rail, last, .. } = transfer.stage
                && self.rails[rail].as_ref().is_some_and(|rail| rail.tally.completed >= last)
            {
                transfer.stage = Stage::Done;
            }
        }
        let done = self.fetches.iter().take_while(|fetch| fetch.stage == Stage::Done).count();
        self.reads.done = self.reads.consumed + done as u64;
    }

    /// The rail `index` has been dropped. The peer has denied the work that is `refused`.
    pub(super) fn take_transfers_back(&mut self, index: usize, refused: Option<u64>) {
        let mut has_lost_writes = false;
        for transfer in self.fetches.iter_mut().take(DEPTH).chain(self.windows.transfers()) {
            let Stage::Posted { rail, first, last } = transfer.stage else { continue };
            if rail != index {
                continue;
            }
            // The one would break every other rail too, and the other's memory cannot be replaced here.
            if refused.is_some_and(|refused| (first..=last).contains(&refused))
                || transfer.landing.as_ref().is_some_and(|it| it.is_abandoned.load(Relaxed))
            {
                transfer.rails = 0;
            }
            transfer.stage = Stage::Waiting;
            match transfer.verb {
                Verb::Write
                    if transfer.chunk.as_ref().is_some_and(|chunk| chunk.is_abandoned()) =>
                {
                    (transfer.stage, has_lost_writes) = (Stage::Lost(Instant::now()), true);
                }
                _ => drop(transfer.chunk.take_if(|chunk| chunk.is_abandoned())),
            }
        }
        if has_lost_writes {
            self.stir_after(self.peer_timeout);
        }
    }

    /// A lost write is repeated only once the NIC has let go of it, or it could land on top of a later one.
    pub(super) fn check_lost_writes(&mut self) -> io::Result<()> {
        for transfer in self.windows.transfers() {
            let Stage::Lost(since) = transfer.stage else { continue };
            if transfer.chunk.as_ref().is_none_or(|chunk| Arc::strong_count(chunk) == 1) {
                transfer.stage = Stage::Waiting;
            } else if since.elapsed() >= self.peer_timeout {
                let text = "a NIC has failed during a write to a window, and libfabric does not say what became of that";
                return Err(io::Error::new(io::ErrorKind::NetworkDown, text));
            }
        }
        Ok(())
    }

    pub(super) fn move_transfers(&mut self) {
        self.note_completions();
        let fetches = self
            .fetches
            .iter_mut()
            .take(DEPTH)
            .enumerate()
            .filter(|(_, fetch)| fetch.chunk.is_none());
        for (index, fetch) in fetches {
            // Later frames get their turn when the head is consumed.
            let (reserve, bell) =
                if index == 0 { (0, Some(&self.seat.bell)) } else { (RESERVE, None) };
            fetch.chunk = self.pool.take(Use::Receiving, reserve, bell).map(Arc::new);
            if fetch.chunk.is_none() {
                break;
            }
        }
        for get in self
            .windows
            .transfers()
            .filter(|it| it.stage == Stage::Waiting && it.chunk.is_none() && it.landing.is_none())
        {
            get.chunk = self.pool.take(Use::Windows, 0, Some(&self.seat.bell)).map(Arc::new);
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
        let mut batches: [SmallVec<[Work; 2]>; MOST_RAILS] = Default::default();
        let transfers = self.fetches.iter_mut().take(DEPTH).chain(self.windows.transfers());
        for transfer in transfers
            .filter(|it| it.stage == Stage::Waiting && (it.chunk.is_some() || it.landing.is_some()))
        {
            let open = self
                .rails
                .iter_mut()
                .enumerate()
                .filter_map(|(index, rail)| Some((index, rail.as_mut()?)));
            let usable =
                open.filter(|(index, rail)| rail.is_usable && transfer.rails & 1 << index != 0);
            let chosen = usable.min_by_key(|(_, rail)| rail.tally.busy);
            let Some((index, rail, work)) = chosen.and_then(|(index, rail)| {
                Some((index, rail, transfer.work(index, &self.ports[index]).ok()?))
            }) else {
                transfer.stage = Stage::Stranded;
                continue;
            };
            let batch = &mut batches[index];
            if rail.room() <= batch.len() + LEFT_TO_RECORDS {
                break;
            }
            rail.tally.busy +=
                ((transfer.len as u64) << 20) / u64::from(self.ports[index].megabits());
            let first = rail.tally.posted + batch.len() as u64 + 1;
            // A read cannot overtake the write before it, and so shows that the peer's memory has that.
            let flush = (matches!(work.verb, Verb::Write) && rail.queue.is_offloaded())
                .then(|| Work { verb: Verb::Read, len: 1, ..work.clone() });
            batch.extend([work].into_iter().chain(flush));
            transfer.stage =
                Stage::Posted { rail: index, first, last: rail.tally.posted + batch.len() as u64 };
        }
        let mut failures = Vec::new();
        for (index, mut batch) in
            batches.into_iter().enumerate().filter(|(_, batch)| !batch.is_empty())
        {
            // SAFETY: each work's hold is its memory, which is reached only through raw pointers.
            let post = |rail: &mut Rail| unsafe { rail.post(&mut batch, &self.seat.host.counters) };
            if let Some(Err(error)) = self.rails[index].as_mut().map(post) {
                failures.push((index, error));
            }
        }
        for (index, error) in failures {
            self.close_rail(index, Some(error.into()));
        }
    }
}
