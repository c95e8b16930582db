//! What a transport implements: moving frames between two ranks.

use std::{io, net::SocketAddr, pin::Pin, sync::Arc, task::Waker};

use crate::{
    exposure::{Exposed, PeerWindow},
    finding::Finding,
    frame::{Header, Loan, WHOLE_FRAME},
    roster::Roster,
    settings::Settings,
    span::Span,
    stream::Stream,
};

/// A boxed future that may move between threads.
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// A way to move bytes that a pair of ranks may turn out to share.
pub trait Transport: Send + Sync {
    /// Its name in `RANKWIRE_TRANSPORTS`.
    fn name(&self) -> &'static str;

    /// A small message's rough one-way time. Each pair tries the cheapest transport first.
    fn cost_nanos(&self) -> u32;

    /// Starts an attempt to link with one peer. Runs on the library's thread.
    fn setup(&self, pair: &Pair) -> Box<dyn Setup>;

    /// Whether nothing that it carries for `pair` leaves the host in the clear.
    fn is_confidential(&self, _pair: &Pair) -> bool {
        false
    }

    /// Whether it can only ever link ranks of one host, so that failing between hosts is no news.
    fn is_host_local(&self) -> bool {
        false
    }

    /// What it finds on this host, for `rankwire doctor`. This may block for a moment.
    fn inspect(&self, _settings: &Settings) -> Vec<Finding> {
        Vec::new()
    }
}

/// What a transport is told of the two ranks that it may link.
#[derive(Clone)]
pub struct Pair {
    /// This rank's settings, with its number.
    pub settings: Arc<Settings>,
    /// The job's ranks.
    pub roster: Arc<Roster>,
    /// The other end's world rank.
    pub peer: usize,
    /// Whether this end takes the even turns.
    pub is_dialer: bool,
    /// This end of the connection on which the two met.
    pub local: SocketAddr,
    /// Its other end.
    pub remote: SocketAddr,
    /// Whether what goes over sockets is to be encrypted. The two ends agree on it.
    pub encrypts: bool,
    /// Random, and known to the two ends alone.
    pub key: [u8; 32],
}

/// One end of an attempt to prove that a transport works between two ranks.
pub trait Setup: Send {
    /// How many turns the two ends take in all. The end that dialled takes the even ones.
    fn turns(&self) -> usize;

    /// Takes a turn, given what the other end said in the one before.
    ///
    /// An error rejects the transport for this pair, and both ends learn its text.
    fn turn(&mut self, turn: usize, heard: Vec<u8>) -> BoxFuture<'_, io::Result<Vec<u8>>>;

    /// Makes the link. `stream` is the authenticated connection that carried the turns.
    fn finish(self: Box<Self>, stream: Stream) -> io::Result<Box<dyn Link>>;
}

/// What became of a frame given to [`Link::send`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// Nothing was taken.
    Full,
    /// The prefix and this many bytes of the body are on their way.
    Taken(usize),
    /// Likewise, but some of it waits in the link for [`Link::flush`].
    Held(usize),
}

/// The frame at the head of a link.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// Its header.
    pub header: Header,
    /// Payload bytes that were consumed already.
    pub consumed: usize,
    /// Payload bytes still to consume. They need not all have arrived.
    pub remaining: usize,
}

/// A two-way connection to one rank. No method blocks, and none keeps a pointer to borrowed memory.
///
/// A link that cannot send any more reports [`Sent::Full`]. Its failure is reported by the
/// receiving methods, after the last frame that arrived.
pub trait Link: Send {
    /// Sends one frame, whose payload is `prefix` and a leading part of `body`.
    ///
    /// A payload of up to [`whole_frame`](Self::whole_frame) bytes is taken whole or not at all.
    /// `prefix` is never longer than that.
    ///
    /// If `body` lies in an [`Allocation`](crate::registry::Allocation), a device may go on reading
    /// what was taken. The link then takes the last byte only once those reads are over, which
    /// vouches for them. So no result may rest on a part of a body without resting on its end.
    fn send(&mut self, header: Header, prefix: &[u8], body: &[u8]) -> Sent;

    /// Hints that a small frame will be sent in a moment.
    fn prepare_to_send(&mut self) {}

    /// Sends on what was held. Returns whether nothing is held any more.
    fn flush(&mut self) -> bool {
        true
    }

    /// The frame at the head, if there is one.
    fn peek(&mut self) -> io::Result<Option<Arrival>>;

    /// Like [`peek`](Self::peek), but looks up to `tries` more times if that is very cheap.
    fn peek_soon(&mut self, _tries: u32) -> io::Result<Option<Arrival>> {
        self.peek()
    }

    /// The unconsumed payload of the head frame, as far as it has arrived.
    fn payload(&mut self) -> io::Result<Span<'_>>;

    /// Consumes bytes that [`payload`](Self::payload) showed. The frame ends when none remain.
    fn consume(&mut self, len: usize);

    /// Consumes payload of the head frame into `destination`, and returns how much.
    fn read_into(&mut self, destination: &mut [u8]) -> io::Result<usize> {
        let payload = self.payload()?.take(destination.len());
        let len = payload.len();
        payload.copy_to(destination);
        self.consume(len);
        Ok(len)
    }

    /// Wakes `waker` once there is something to receive, or a failure, or with `room`, room to send.
    ///
    /// If that is so already, it wakes at once. An armed link may cost the peer a system call.
    fn arm(&mut self, waker: &Waker, room: bool);

    /// Takes back [`arm`](Self::arm), because somebody polls the link anyway.
    fn disarm(&mut self);

    /// What one fruitless [`peek`](Self::peek) costs, roughly. Waiters size their bursts by it.
    fn peek_nanos(&self) -> u32;

    /// The longest payload, prefix included, that is always taken whole or not at all.
    ///
    /// A link must take a few bytes more than `WHOLE_FRAME` so, which leaves room for a checksum.
    fn whole_frame(&self) -> usize {
        2 * WHOLE_FRAME
    }

    /// Tells how the peer can read `bytes` in place, if this link can do that.
    fn lend(&mut self, _bytes: &[u8]) -> Loan {
        Loan::NONE
    }

    /// Whether the peer would read a message of these bytes in place faster than they are sent.
    fn prefers_to_lend(&self, _bytes: &[u8]) -> bool {
        false
    }

    /// Opens `len` bytes that the peer lent.
    fn borrow(&mut self, _loan: Loan, _len: usize) -> io::Result<Box<dyn PeerMemory>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Lets the peer read and write `memory` in place, if this link can do that.
    ///
    /// The link keeps the memory alive until it is [withdrawn](Self::withdraw), or the link dropped.
    fn expose(&mut self, _memory: &Arc<dyn Exposed>) -> Loan {
        Loan::NONE
    }

    /// Revokes what [`expose`](Self::expose) gave.
    fn withdraw(&mut self, _loan: Loan) {}

    /// Opens `len` bytes that the peer exposed.
    fn attach(&mut self, _loan: Loan, _len: usize) -> io::Result<Box<dyn PeerWindow>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// The interfaces or ports of this host that carry the link now.
    fn rails(&self) -> Vec<String> {
        Vec::new()
    }
}

/// Bytes in a peer's memory.
///
/// The peer may have freed them already. What is read counts only once it has confirmed otherwise.
pub trait PeerMemory: Send + Sync {
    /// The bytes themselves, if they are mapped into this process.
    fn mapped(&self) -> Option<Span<'_>>;

    /// Copies from `offset` on. After an error the caller has the bytes sent instead.
    fn read(&self, offset: usize, destination: &mut [u8]) -> io::Result<()>;
}
