//! The socket on which the two ranks met.
//!
//! While all rails work, it only tells of the peer's end. It repeats the news of a rail's failure, reopens rails,
//! and carries everything once no rail is left.

use std::{
    collections::VecDeque,
    io::{
        self,
        ErrorKind::{
            ConnectionAborted, ConnectionReset, HostUnreachable, NetworkUnreachable, TimedOut,
        },
    },
    net::Shutdown,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use bytemuck::{Pod, Zeroable};
use rankwire_transport_api::{alarm, span::Span, stream::Stream};
use tokio::{io::Interest, task::AbortHandle};

use crate::{bell::Bell, ring::malformed};

const LONGEST_NOTE: usize = 256 << 10;
const NOTE: usize = size_of::<Note>();

/// What precedes `len` bytes on the socket.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Note {
    pub kind: u64,
    pub position: u64,
    pub number: u32,
    len: u32,
}

impl Note {
    /// How often each rail has been closed, in a byte each, and that the stream has arrived up to `position`.
    pub const CLOSED: u64 = 1;
    /// Records from `position` on, with the credit in `number`.
    pub const RECORDS: u64 = 2;
    /// Records from `position` on, which may have arrived before. The link was dropped.
    pub const LAST: u64 = 3;
    /// Asks for the remote payload with the count `position`.
    pub const ASK: u64 = 4;
    /// That payload.
    pub const PAYLOAD: u64 = 5;
    /// The window at the address `position`, whose keys have the fingerprint `number`, is withdrawn.
    pub const WITHDRAWN: u64 = 6;
    /// Nothing reaches for that window any more.
    pub const RELEASED: u64 = 7;

    /// The address of a new end for the rail `number`, in the attempt `position`.
    pub const OFFER: u64 = 8;
    /// The other end's, which is connected to it. It is empty if that has failed.
    pub const ANSWER: u64 = 9;
    /// The new end is in place, and no records follow on the socket.
    pub const READY: u64 = 10;
    /// Answers that: all records on the socket have been taken, so the rail may carry the next.
    pub const GO: u64 = 11;

    pub fn new(kind: u64, position: u64, number: u32) -> Self {
        Self { kind, position, number, len: 0 }
    }
}

pub struct Side {
    stream: Stream,
    /// Set when the socket becomes ready, so that a peek need not ask the kernel.
    stirred: Arc<AtomicBool>,
    watcher: AbortHandle,
    outgoing: VecDeque<Vec<u8>>,
    /// How much of the first note has gone.
    written: usize,
    incoming: Vec<u8>,
    taken: usize,
    pub cut_off: Option<io::ErrorKind>,
}

impl Side {
    /// Call this on the progress thread.
    pub fn new(stream: Stream, bell: Arc<Bell>) -> io::Result<Self> {
        let stirred = Arc::new(AtomicBool::new(false));
        let interest = Interest::READABLE | Interest::WRITABLE;
        let (events, flag) = (alarm::register(stream.socket().clone(), interest)?, stirred.clone());
        let watcher = tokio::spawn(async move {
            while let Ok(mut ready) = events.ready(interest).await {
                // That readiness is never cleared.
                let is_closed = ready.ready().is_read_closed() || ready.ready().is_write_closed();
                ready.clear_ready();
                flag.store(true, Ordering::SeqCst);
                bell.ring();
                if is_closed {
                    break;
                }
            }
        });
        Ok(Self {
            stream,
            stirred,
            watcher: watcher.abort_handle(),
            outgoing: VecDeque::new(),
            written: 0,
            incoming: Vec::new(),
            taken: 0,
            cut_off: None,
        })
    }

    /// Makes a function that has the link look at the socket and at its own timers.
    pub fn stirrer(&self, bell: &Arc<Bell>) -> impl FnOnce() + Send + use<> {
        let (stirred, bell) = (self.stirred.clone(), bell.clone());
        move || {
            stirred.store(true, Ordering::SeqCst);
            bell.ring();
        }
    }

    /// Whether the socket has become ready since the last call.
    #[inline]
    pub fn was_stirred(&self) -> bool {
        self.stirred.load(Ordering::SeqCst) && self.stirred.swap(false, Ordering::SeqCst)
    }

    pub fn say(&mut self, note: Note, bytes: Span<'_>) {
        let mut piece = bytemuck::bytes_of(&Note { len: bytes.len() as u32, ..note }).to_vec();
        bytes.append_to(&mut piece);
        self.outgoing.push_back(piece);
        self.flush();
    }

    pub fn is_cut_off(&self) -> bool {
        self.cut_off.is_some()
    }

    #[inline]
    pub fn is_flushed(&self) -> bool {
        self.outgoing.is_empty() && (self.stream.held() == 0 || self.is_cut_off())
    }

    /// Why a socket fails is for [`next`](Self::next) to report, after what has arrived.
    pub fn flush(&mut self) {
        // A write would take the error, and leave the next read what looks like the peer's end.
        if let Ok(Some(error)) = self.stream.socket().take_error()
            && is_of_the_network(&error)
        {
            self.cut_off = Some(error.kind());
        }
        if self.cut_off.is_some() {
            return self.outgoing.clear();
        }
        while self.stream.flush()
            && let Some(bytes) = self.outgoing.front()
        {
            let sent = self.stream.write([&bytes[self.written..], &[], &[]]);
            self.written += sent;
            if self.written == bytes.len() {
                self.outgoing.pop_front();
                self.written = 0;
            } else if sent == 0 {
                return;
            }
        }
    }

    /// The next note, once all of it is there. A socket that is reset, or whose route is gone, says
    /// nothing of the peer, so that is no error.
    pub fn next(&mut self) -> io::Result<Option<(Note, Vec<u8>)>> {
        if self.is_cut_off() {
            return Ok(None);
        }
        loop {
            if let Some((note, rest)) = self.incoming[self.taken..].split_at_checked(NOTE) {
                let note: Note = bytemuck::pod_read_unaligned(note);
                if note.len as usize > LONGEST_NOTE {
                    return Err(malformed("bytes that are no frame"));
                }
                if let Some(bytes) = rest.get(..note.len as usize) {
                    self.taken += NOTE + bytes.len();
                    return Ok(Some((note, bytes.to_vec())));
                }
            }
            self.incoming.drain(..std::mem::take(&mut self.taken));
            let end = self.incoming.len();
            self.incoming.resize(end + end.clamp(256, 64 << 10), 0);
            let read = self.stream.read(&mut self.incoming[end..]);
            self.incoming.truncate(end + read.as_ref().map_or(0, |&len| len));
            match read {
                Ok(0) => return Ok(None),
                Ok(_) => {}
                Err(error) if is_of_the_network(&error) => {
                    self.cut_off = Some(error.kind());
                    self.outgoing.clear();
                    return Ok(None);
                }
                Err(error) => return Err(error),
            }
        }
    }
}

fn is_of_the_network(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        TimedOut | HostUnreachable | NetworkUnreachable | ConnectionReset | ConnectionAborted
    )
}

impl Drop for Side {
    fn drop(&mut self) {
        // The watcher holds the descriptor until its runtime next runs.
        let _ = self.stream.socket().shutdown(Shutdown::Write);
        self.watcher.abort();
    }
}
