//! A connection's streams as the lanes of a link.

use std::{
    io,
    net::{IpAddr, Shutdown, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Waker,
    time::Instant,
};

use parking_lot::Mutex;
use quinn_proto::ConnectionHandle;
use rankwire_transport_api::{
    alarm::{Watch, register},
    frame::WHOLE_FRAME,
};
use tokio::io::Interest;

use super::{
    connection::{BULK, LANES, URGENT},
    endpoint::Endpoint,
};
use crate::{interfaces::device_of, lanes::Carrier, task::Task};

/// Bounds the search for a dead peer's last packets, which others may keep coming behind.
const LAST_PUMPS: usize = 64;

pub struct Streams {
    endpoint: Arc<Mutex<Endpoint>>,
    handle: ConnectionHandle,
    local: IpAddr,
    /// Carries nothing. Unlike QUIC, it is closed by the kernel of a peer that is killed.
    lifeline: Arc<TcpStream>,
    /// Says whether the watcher may still use the handle, which is reused after this link.
    is_open: Arc<AtomicBool>,
    _watcher: Task,
}

impl Streams {
    /// Call this on the progress thread. On success, the connection is removed with the link.
    pub fn new(
        endpoint: Arc<Mutex<Endpoint>>,
        handle: ConnectionHandle,
        lifeline: Arc<TcpStream>,
    ) -> io::Result<Self> {
        let local = lifeline.local_addr()?.ip();
        let watched = register(lifeline.clone(), Interest::READABLE)?;
        let is_open = Arc::new(AtomicBool::new(true));
        let (shared, is_still_open) = (endpoint.clone(), is_open.clone());
        let watcher = Task::spawn(async move {
            let reason =
                match watched.async_io(Interest::READABLE, |socket| socket.peek(&mut [0])).await {
                    Ok(0) => io::Error::new(io::ErrorKind::UnexpectedEof, "end of stream"),
                    Ok(_) => crate::wire::no_frame(),
                    Err(error) => error,
                };
            let mut endpoint = shared.lock();
            (0..LAST_PUMPS).all(|_| endpoint.pump());
            if let Some(connection) =
                endpoint.connection(handle).filter(|_| is_still_open.load(Relaxed))
            {
                connection.end(reason);
            }
        });
        Ok(Self { endpoint, handle, local, lifeline, is_open, _watcher: watcher })
    }
}

impl Carrier for Streams {
    fn lanes(&self) -> usize {
        LANES
    }

    fn refresh(&mut self) -> bool {
        let mut endpoint = self.endpoint.lock();
        endpoint.was_polled = true;
        endpoint.pump();
        true
    }

    fn read(&mut self, lane: usize, buffer: &mut [u8]) -> io::Result<usize> {
        let mut endpoint = self.endpoint.lock();
        let connection = endpoint.connection(self.handle).ok_or(io::ErrorKind::NotConnected)?;
        connection.read(lane, buffer)
    }

    fn write(&mut self, lane: usize, parts: [&[u8]; 3]) -> usize {
        let mut endpoint = self.endpoint.lock();
        let len: usize = parts.iter().map(|part| part.len()).sum();
        let connection = endpoint.connection(self.handle);
        let written = connection.map_or(0, |connection| connection.write(lane, parts));
        if written > 0 {
            endpoint.advance(self.handle, Instant::now());
        }
        // A task that only sends must see the acknowledgements too.
        if written < len || len > WHOLE_FRAME {
            endpoint.was_polled = true;
            endpoint.pump();
        }
        written
    }

    fn choose(&mut self, _: usize, is_loose: bool, _: impl Fn(usize) -> usize) -> usize {
        // What cannot be overtaken would drag the small frames behind it into the bulk's queue.
        if is_loose { BULK } else { URGENT }
    }

    fn arm(&mut self, waker: &Waker, watch: impl Fn(usize) -> Watch) {
        let mut endpoint = self.endpoint.lock();
        let Some(connection) = endpoint.connection(self.handle) else { return waker.wake_by_ref() };
        connection.armed = Some((waker.clone(), std::array::from_fn(watch)));
        connection.is_polled = false;
        connection.wake_if_ready();
        if endpoint.is_unwatched {
            endpoint.wake_driver();
        }
    }

    fn disarm(&mut self) {
        if let Some(connection) = self.endpoint.lock().connection(self.handle) {
            (connection.armed, connection.is_polled) = (None, true);
        }
    }

    fn rails(&self) -> Vec<String> {
        vec![device_of(self.local)]
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        self.is_open.store(false, Relaxed);
        self.endpoint.lock().remove(self.handle);
        let _ = self.lifeline.shutdown(Shutdown::Both);
    }
}
