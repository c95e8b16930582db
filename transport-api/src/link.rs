//! What a transport implements: moving frames between two ranks.

use std::{io, net::SocketAddr, sync::Arc, task::Waker};

use rankwire_base::settings::Settings;

use crate::{
    BoxFuture,
    device::NicBuffer,
    finding::Finding,
    frame::{Header, WHOLE_FRAME},
    remote::{Exposed, RemoteKey, RemoteMemory, WindowMemory},
    roster::Roster,
    span::Span,
    stream::Stream,
};

/// The most connections that a listener keeps before they have proved themselves.
pub const MOST_STRANGERS: usize = 128;

/// A way to move bytes that a pair of ranks may turn out to share.
pub trait Transport: Send + Sync {
    /// Its name in `RANKWIRE_TRANSPORTS`.
    fn name(&self) -> &'static str;

    /// A small message's rough one-way time. Each pair tries the cheapest transport first.
    fn cost_nanos(&self) -> u32;

    /// Work that is done before the rank joins, since in a setup it would look like silence. It may block.
    fn preparation(&self, _settings: &Settings) -> Option<Box<dyn FnOnce() + Send>> {
        None
    }

    /// Starts an attempt to link with one peer. Runs on the progress thread.
    fn setup(&self, pair: &Pair) -> Box<dyn Setup>;

    /// Whether nothing that it carries for `pair` leaves the host in the clear.
    fn is_confidential(&self, _pair: &Pair) -> bool {
        false
    }

    /// Whether it can only ever link ranks of one host, so that failing between hosts is no news.
    fn is_host_local(&self) -> bool {
        false
    }

    /// Whether its links move all bytes in frames, over connections that a network can break. The
    /// engine then keeps each frame until it is confirmed, and connects again if need be.
    fn is_resumable(&self) -> bool {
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

    /// Takes a turn on the progress thread, given what the other end said in the one before.
    ///
    /// An error rejects the transport for this pair, and both ends learn its text.
    fn turn(&mut self, turn: usize, heard: Vec<u8>) -> BoxFuture<'_, io::Result<Vec<u8>>>;

    /// Yields the link. `stream` is the authenticated connection that carried the turns.
    fn finish(self: Box<Self>, stream: Stream) -> io::Result<Box<dyn Link>>;
}

/// What became of a frame given to [`Link::send`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// Nothing was taken.
    Full,
    /// The prefix and this many bytes of the body are on their way.
    Accepted(usize),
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
    /// A NIC may go on reading a `body` that lies in an [`Allocation`](crate::registry::Allocation)
    /// after this returns. The link then holds the body's last byte back until all those reads are
    /// over. So a receiver may trust a body only once it has the last byte.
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

    /// How many places before its turn the head frame has come. It is negative if that was overtaken.
    fn lead(&self) -> i32 {
        0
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

    /// Wakes `waker` once there is something to receive, or a failure.
    ///
    /// With `room`, a send has been refused or held, and more room for it wakes too.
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

    /// What takes long about exposing `window`, done apart from the link. Keep the result until it is exposed.
    fn prepare_window(
        &mut self,
        _window: &Arc<dyn WindowMemory>,
    ) -> Option<BoxFuture<'static, Box<dyn Send>>> {
        None
    }

    /// Lets the peer reach `memory` in place, if this link can do that.
    fn expose(&mut self, _memory: Exposed<'_>) -> Option<RemoteKey> {
        None
    }

    /// Whether it goes through NICs, which might read and write a device's memory.
    fn has_nics(&self) -> bool {
        false
    }

    /// Lets the peer's NICs read `buffer`, or says why they cannot. The key is [for a NIC](RemoteKey::is_for_nic).
    fn expose_device(&mut self, _buffer: &NicBuffer) -> io::Result<RemoteKey> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Whether the peer would read a message of these bytes in place faster than they are sent.
    fn prefers_remote_read(&self, _bytes: &[u8]) -> bool {
        false
    }

    /// Takes back the key to a window.
    fn revoke(&mut self, _key: &RemoteKey) {}

    /// Opens `len` bytes that the peer has exposed.
    fn open(&mut self, _key: &RemoteKey, _len: usize) -> io::Result<Box<dyn RemoteMemory>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Says that the link is idle, or about to be closed, so that it may settle up and free memory.
    fn rest(&mut self) {}

    /// Whether the end of the peer's process would end the link. If not, the engine looks out for that.
    fn shows_end(&self) -> bool {
        true
    }

    /// The interfaces or ports of this host that carry the link now.
    fn rails(&self) -> Vec<String> {
        Vec::new()
    }
}
