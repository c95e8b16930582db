//! A connection as the engine and the windows see it.

use std::{
    future::poll_fn,
    io,
    sync::Arc,
    task::{Poll, Waker},
};

use parking_lot::Mutex;
use rankwire_transport_api::{
    BoxFuture,
    frame::Header,
    link::{Arrival, Link, Sent},
    remote::{Exposed, RemoteKey, RemoteMemory},
    span::Span,
};

use crate::connection::{Connection, Request};

/// How often an access polls, yielding in between, before it parks. That is tens of microseconds.
const POLLS_BEFORE_PARKING: u32 = 64;

pub struct RdmaLink {
    /// Windows hold it weakly, so that it ends with the link.
    connection: Arc<Mutex<Connection>>,
    /// Whether the rank competes for its core.
    is_crowded: bool,
}

impl RdmaLink {
    pub fn new(connection: Connection, is_crowded: bool) -> Self {
        Self { connection: Arc::new(Mutex::new(connection)), is_crowded }
    }
}

impl Link for RdmaLink {
    fn send(&mut self, header: Header, prefix: &[u8], body: &[u8]) -> Sent {
        self.connection.lock().send(header, prefix, body)
    }

    fn flush(&mut self) -> bool {
        self.connection.lock().flush()
    }

    fn peek(&mut self) -> io::Result<Option<Arrival>> {
        self.connection.lock().peek()
    }

    fn payload(&mut self) -> io::Result<Span<'_>> {
        let connection = self.connection.lock();
        let payload = connection.payload();
        // SAFETY: the ring and the pool are mapped for as long as the link lives, and have no
        // references. Only `consume` gives the bytes up, and it cannot run during this borrow.
        Ok(unsafe { Span::from_raw(payload.as_ptr(), payload.len()) })
    }

    fn consume(&mut self, len: usize) {
        self.connection.lock().consume(len);
    }

    fn arm(&mut self, waker: &Waker, room: bool) {
        self.connection.lock().arm(waker, room);
    }

    fn disarm(&mut self) {
        self.connection.lock().disarm();
    }

    fn peek_nanos(&self) -> u32 {
        60
    }

    /// Bytes need no key, since the frames of a `Buffer` are read in place anyway.
    fn expose(&mut self, memory: Exposed<'_>) -> Option<RemoteKey> {
        let Exposed::Window(memory) = memory else { return None };
        self.connection.lock().expose(memory).map(RemoteKey::new)
    }

    fn revoke(&mut self, key: &RemoteKey) {
        key.contents().into_iter().for_each(|key| self.connection.lock().withdraw(key));
    }

    fn open(&mut self, key: &RemoteKey, _len: usize) -> io::Result<Box<dyn RemoteMemory>> {
        Ok(Box::new(Window {
            connection: Arc::downgrade(&self.connection),
            ticket: self.connection.lock().attach(key.contents()?)?,
            polls_before_parking: if self.is_crowded { 0 } else { POLLS_BEFORE_PARKING },
        }))
    }

    fn shows_end(&self) -> bool {
        self.connection.try_lock().is_none_or(|it| it.has_socket())
    }

    fn rails(&self) -> Vec<String> {
        self.connection.lock().rail_names()
    }
}

impl Drop for RdmaLink {
    fn drop(&mut self) {
        self.connection.lock().hang_up();
    }
}

struct Window {
    connection: std::sync::Weak<Mutex<Connection>>,
    ticket: u64,
    polls_before_parking: u32,
}

/// Gives up an access's chunks when its future is dropped.
struct Abandon<'a>(&'a Window, u64);

impl Window {
    fn with<T>(&self, action: impl FnOnce(&mut Connection) -> T) -> io::Result<T> {
        let closed = || io::Error::new(io::ErrorKind::NotConnected, "the link is closed");
        Ok(action(&mut self.connection.upgrade().ok_or_else(closed)?.lock()))
    }

    async fn access(&self, offset: usize, len: usize, mut request: Request<'_>) -> io::Result<()> {
        let mut progress =
            self.with(|connection| connection.begin_access(self.ticket, offset, len))?;
        let (_abandon, mut polls) = (Abandon(self, progress.ticket), 0);
        poll_fn(|context| {
            let waker = (polls >= self.polls_before_parking).then(|| context.waker());
            polls = if waker.is_some() { 0 } else { polls + 1 };
            let outcome =
                self.with(|connection| connection.pursue(&mut progress, &mut request, waker))?;
            if outcome.is_none() && waker.is_none() {
                context.waker().wake_by_ref();
            }
            outcome.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

impl RemoteMemory for Window {
    fn put<'a>(&'a self, offset: usize, bytes: &'a [u8]) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(self.access(offset, bytes.len(), Request::Put(bytes)))
    }

    fn get<'a>(
        &'a self,
        offset: usize,
        destination: &'a mut [u8],
    ) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(self.access(offset, destination.len(), Request::Get(destination)))
    }

    fn settle(&self) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(self.access(0, 0, Request::Settle))
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let _ = self.with(|connection| connection.detach(self.ticket));
    }
}

impl Drop for Abandon<'_> {
    fn drop(&mut self) {
        let _ = self.0.with(|connection| connection.drop_access(self.1));
    }
}
