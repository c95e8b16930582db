//! What verbs and libfabric each provide. Everything above this is common to the two.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use rankwire_transport_api::{device::DeviceBlock, settings::Settings};

use crate::{
    bell::Bell,
    pages::Pages,
    ports::{Gid, Port},
};

/// How much work a queue takes before some of it has completed, and how many of the peer's writes.
pub const SEND_DEPTH: u32 = 128;
pub const RECEIVE_DEPTH: u32 = 128;

/// A NIC that has been found.
pub trait Device: Send + Sync {
    /// Call this inside the progress thread's runtime, which then watches for its events. It may block.
    fn open(self: Arc<Self>) -> io::Result<Box<dyn Nic>>;
}

/// A NIC as one rank uses it.
pub trait Nic: Send + Sync {
    /// Registrations serve every `Nic` with the same number, and no other ever has it.
    fn domain(&self) -> usize;

    /// It may block for long, and holds up no queue meanwhile.
    ///
    /// # Safety
    /// Unless `access` is read-only, the memory's owner expects writes until the result is dropped.
    unsafe fn register(&self, memory: Memory<'_>, access: Access) -> io::Result<Registration>;

    /// One end of a rail, whose events ring `bell`. The peer's writes land in `rings`.
    fn queue(
        &self,
        port: &Port,
        bell: &Arc<Bell>,
        rings: &Arc<Pages>,
    ) -> io::Result<Box<dyn Queue>>;

    /// Is given memory that a peer may still be reaching when its link ends.
    fn retain(&self, _memory: Box<dyn Send>) {}
}

pub fn fresh_domain() -> usize {
    static LAST: AtomicUsize = AtomicUsize::new(0);
    LAST.fetch_add(1, Relaxed)
}

#[derive(Clone, Copy)]
pub enum Memory<'a> {
    /// An address and a length.
    Host(u64, usize),
    Device(&'a DeviceBlock),
}

impl Memory<'_> {
    pub fn of(pages: &Pages) -> Self {
        Self::Host(pages.address(0, 0), pages.len())
    }

    pub fn range(self) -> (u64, usize) {
        match self {
            Self::Host(start, len) => (start, len),
            Self::Device(block) => (block.range.address(), block.range.len()),
        }
    }
}

/// What may be done to registered memory, beyond reading it from either end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    ReadOnly,
    LocalWrite,
    /// The peer writes no place again before it has credit.
    Ring,
    /// The peer's writes must land in order.
    Window,
}

/// Pinned memory, and the keys to it.
pub struct Registration {
    pub local_key: u64,
    pub remote_key: u64,
    /// Peers know a byte by its address less this.
    pub origin: u64,
    pub _region: Box<dyn Send + Sync>,
}

/// The way to the other end of a rail.
pub struct Path<'a> {
    /// This end's, and the other's.
    pub ports: [&'a Port; 2],
    pub gids: [Gid; 2],
    /// What the other end's [`Queue::address`] gave.
    pub address: &'a [u8],
    /// The same at both ends, and another for each attempt.
    pub nonce: u32,
    pub settings: &'a Settings,
}

/// After about so long without an answer, a rail is closed. Its traffic then moves long before anybody is given up.
pub fn patience(settings: &Settings) -> Duration {
    (settings.peer_timeout / 4).clamp(Duration::from_millis(500), Duration::from_secs(30))
}

#[derive(Clone, Copy)]
pub enum Verb {
    Read,
    Write,
    /// A write to that offset of the peer's rings, which tells the peer this word.
    WriteAndTell {
        word: u32,
        offset: u32,
    },
}

/// Keeps the memory of a read or a write from other uses.
pub trait Hold: Send + Sync {
    /// Says that the work goes on although its queue has been dropped. It keeps a clone until it ends, if ever.
    fn abandon(&self) {}
}

/// One transfer between local memory and the peer's.
#[derive(Clone)]
pub struct Work {
    pub verb: Verb,
    pub address: u64,
    pub len: usize,
    pub local_key: u64,
    pub remote_address: u64,
    pub remote_key: u64,
    /// Asks for a completion with this number. Without, only a failure makes one.
    pub signal: Option<u64>,
    /// `None` for a write from the rings.
    pub hold: Option<Arc<dyn Hold>>,
}

pub enum Completion {
    /// The work with this signal is done, and all before it.
    Done(u64),
    /// The peer wrote `len` bytes. These come in the order of its writes.
    Told {
        word: u32,
        len: usize,
    },
    Failed(Breakdown),
}

/// Why a rail stopped.
pub struct Breakdown {
    pub reason: String,
    /// The signal of the work that the peer denied, if it did.
    pub refused: Option<u64>,
}

impl From<io::Error> for Breakdown {
    fn from(error: io::Error) -> Self {
        Self { reason: error.to_string(), refused: None }
    }
}

/// One end of a rail. Once it is dropped, nothing more is written to the rings.
pub trait Queue: Send {
    fn address(&self) -> Vec<u8>;

    /// It blocks while an address is resolved, and gives `TimedOut` if another try might succeed.
    fn connect(&mut self, path: &Path<'_>) -> io::Result<()>;

    /// Whether the NIC does all by itself. A write is then complete once the peer's NIC has it, which may be
    /// before its memory does. Otherwise the peer's reads may advance only while this end is polled.
    fn is_offloaded(&self) -> bool;

    /// Whether the work's bytes travel in its request.
    fn is_inline(&self, work: &Work) -> bool;

    /// # Safety
    /// The local memory of each is registered under its key, has no references, and lies in the rings or in what
    /// its hold keeps.
    unsafe fn post(&mut self, batch: &[Work]) -> io::Result<()>;

    /// Lets the peer tell `count` more times.
    fn expect(&mut self, _count: usize) -> io::Result<()> {
        Ok(())
    }

    /// Takes every completion that is there.
    fn poll(&mut self, take: &mut dyn FnMut(Completion));

    /// Has the bell ring at the next completion.
    fn arm(&mut self) -> io::Result<()>;

    /// Says that somebody polls it anyway.
    fn disarm(&mut self) {}
}
