//! A connection as the engine and the windows see it.

use std::{io, sync::Arc, task::Waker};

use parking_lot::Mutex;
use rankwire_transport_api::{
    BoxFuture,
    device::NicBuffer,
    frame::Header,
    link::{Arrival, Link, Sent},
    os::spawn_thread,
    remote::{Exposed, RemoteKey, RemoteMemory, WindowMemory},
    span::Span,
};
use tokio::sync::oneshot;

use crate::{
    connection::{Connection, DeviceKey},
    remote::{OnDevice, Reach, Window},
};

/// How often an access polls, yielding in between, before it parks. That is tens of microseconds.
const POLLS_BEFORE_PARKING: u32 = 64;

pub struct RdmaLink {
    /// Windows hold it weakly, so that it ends with the link.
    connection: Arc<Mutex<Connection>>,
    /// Whether the rank competes for its core.
    is_crowded: bool,
    peek_nanos: u32,
}

impl RdmaLink {
    pub fn new(connection: Connection, is_crowded: bool) -> Self {
        let peek_nanos = if connection.is_offloaded() { 60 } else { 300 };
        Self { connection: Arc::new(Mutex::new(connection)), is_crowded, peek_nanos }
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
        self.peek_nanos
    }

    fn prepare_window(
        &mut self,
        window: &Arc<dyn WindowMemory>,
    ) -> Option<BoxFuture<'static, Box<dyn Send>>> {
        let (register, (done, registered)) =
            (self.connection.lock().registrar(window), oneshot::channel());
        spawn_thread("rankwire-rdma", move || drop(done.send(register()))).ok()?;
        Some(Box::pin(async { Box::new(registered.await) as _ }))
    }

    fn has_nics(&self) -> bool {
        true
    }

    fn expose_device(&mut self, buffer: &NicBuffer) -> io::Result<RemoteKey> {
        self.connection.lock().expose_device(buffer).map(RemoteKey::new)
    }

    /// Bytes need no key, since the frames of a `Buffer` are read in place anyway.
    fn expose(&mut self, memory: Exposed<'_>) -> Option<RemoteKey> {
        let Exposed::Window(memory) = memory else { return None };
        self.connection.lock().expose(memory).map(RemoteKey::new)
    }

    fn revoke(&mut self, key: &RemoteKey) {
        key.contents().into_iter().for_each(|key| self.connection.lock().withdraw(key));
    }

    fn open(&mut self, key: &RemoteKey, len: usize) -> io::Result<Box<dyn RemoteMemory>> {
        let reach = Reach {
            connection: Arc::downgrade(&self.connection),
            polls_before_parking: if self.is_crowded { 0 } else { POLLS_BEFORE_PARKING },
        };
        if !key.is_for_nic() {
            return Ok(Box::new(Window {
                reach,
                ticket: self.connection.lock().attach(key.contents()?)?,
            }));
        }
        let key: DeviceKey = key.contents()?;
        if key.len < len as u64 {
            return Err(io::Error::other("its memory is too short"));
        }
        Ok(Box::new(OnDevice { reach, key }))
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
