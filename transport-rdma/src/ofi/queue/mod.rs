//! A NIC and its rails, as the rest of the transport sees them.

mod progress;

use std::{
    io,
    mem::{self, ManuallyDrop},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    domain::{Domain, permissions},
    endpoint::Endpoint,
    info::Info,
    multiplexer::Multiplexer,
    stream::{Entry, HEADER, Peer, Stream},
};
use crate::{
    bell::Bell,
    nic::{self, Access, Completion, Memory, Nic, Path, Queue, Registration, Verb, Work},
    pages::Pages,
    ports::Port,
    ring::malformed,
};

pub struct Shared {
    pub multiplexer: Mutex<ManuallyDrop<Multiplexer>>,
    domain: Arc<Domain>,
    id: usize,
    /// Whether a task has polled a rail that is not armed. The progress task then stands back.
    pub is_polled: AtomicBool,
    /// Whether the progress task would wake at the next completion, and how to make it.
    pub is_watched: AtomicBool,
    pub call: Arc<Notify>,
}

impl nic::Device for Info {
    fn open(self: Arc<Self>) -> io::Result<Box<dyn Nic>> {
        let domain = Arc::new(Domain::open(self)?);
        let multiplexer =
            Mutex::new(ManuallyDrop::new(Multiplexer::new(Endpoint::new(domain.clone())?)?));
        let shared = Arc::new(Shared {
            multiplexer,
            domain,
            id: nic::fresh_domain(),
            is_polled: false.into(),
            is_watched: false.into(),
            call: Arc::default(),
        });
        progress::start(&shared);
        Ok(Box::new(shared))
    }
}

impl Shared {
    #[inline]
    pub fn with<T>(&self, action: impl FnOnce(&mut Multiplexer) -> T) -> T {
        let mut multiplexer = self.multiplexer.lock();
        let outcome = action(&mut multiplexer);
        if !multiplexer.due.is_empty() {
            let due = mem::take(&mut multiplexer.due);
            drop(multiplexer);
            due.iter().for_each(|bell| bell.ring());
        }
        outcome
    }

    /// Has the progress task take over from whoever was polling.
    fn hand_over(&self) {
        self.is_polled.store(false, Relaxed);
        if !self.is_watched.load(Relaxed) {
            self.call.notify_one();
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        unsafe { ManuallyDrop::take(self.multiplexer.get_mut()) }.close();
        self.call.notify_one();
    }
}

impl Nic for Arc<Shared> {
    fn domain(&self) -> usize {
        self.id
    }

    unsafe fn register(&self, memory: Memory<'_>, access: Access) -> io::Result<Registration> {
        // SAFETY: the caller vouches for the memory, and the endpoint is open while this lives.
        unsafe { self.domain.register(memory, permissions(access)) }
    }

    fn queue(&self, _: &Port, bell: &Arc<Bell>, rings: &Arc<Pages>) -> io::Result<Box<dyn Queue>> {
        let tag = getrandom::u64().map_err(io::Error::other)?;
        self.with(|all| all.streams.insert(tag, Stream::new(rings.clone(), bell.clone())));
        self.hand_over();
        Ok(Box::new(RailEnd { shared: self.clone(), tag, is_armed: true, news: Vec::new() }))
    }

    fn retain(&self, memory: Box<dyn Send>) {
        self.with(|all| all.retained.push(memory));
    }
}

struct RailEnd {
    shared: Arc<Shared>,
    tag: u64,
    is_armed: bool,
    /// Is swapped with the stream's, so that they are shown without the lock.
    news: Vec<Completion>,
}

#[inline]
fn stream_of(all: &mut Multiplexer, tag: u64) -> &mut Stream {
    all.streams.get_mut(&tag).expect("it is there until its end is dropped")
}

impl Queue for RailEnd {
    fn address(&self) -> Vec<u8> {
        self.shared.with(|all| [&self.tag.to_le_bytes()[..], &all.outlet.endpoint.name].concat())
    }

    fn connect(&mut self, path: &Path<'_>) -> io::Result<()> {
        let (tag, name) = path
            .address
            .split_first_chunk()
            .ok_or_else(|| malformed("an address that is too short"))?;
        self.shared.with(|all| {
            let peer = Peer {
                address: all.outlet.endpoint.peer(name)?,
                tag: u64::from_le_bytes(*tag),
                patience: nic::patience(path.settings),
            };
            stream_of(all, self.tag).peer = Some(peer);
            Ok(())
        })
    }

    fn is_offloaded(&self) -> bool {
        false
    }

    fn is_inline(&self, work: &Work) -> bool {
        matches!(work.verb, Verb::WriteAndTell { .. })
            && HEADER + work.len <= self.shared.domain.info.limits.inject
    }

    unsafe fn post(&mut self, batch: &[Work]) -> io::Result<()> {
        self.shared.with(|all| {
            stream_of(all, self.tag).work.extend(batch.iter().map(|work| Entry {
                work: work.clone(),
                issued: 0,
                under_way: 0,
            }));
            all.issue(self.tag);
        });
        Ok(())
    }

    fn poll(&mut self, take: &mut dyn FnMut(Completion)) {
        if !self.is_armed {
            self.shared.is_polled.store(true, Relaxed);
        }
        self.shared.with(|all| {
            all.drive();
            mem::swap(&mut stream_of(all, self.tag).news, &mut self.news);
        });
        self.news.drain(..).for_each(take);
    }

    fn arm(&mut self) -> io::Result<()> {
        self.shared.with(|all| stream_of(all, self.tag).wants_bell = true);
        self.is_armed = true;
        self.shared.hand_over();
        Ok(())
    }

    fn disarm(&mut self) {
        self.is_armed = false;
    }
}

impl Drop for RailEnd {
    fn drop(&mut self) {
        self.shared.with(|all| all.remove(self.tag));
        self.shared.hand_over();
    }
}
