//! Waking on a socket without being registered with it all the time.

use std::{
    net::TcpStream,
    sync::Arc,
    task::{Context, Waker},
};

use tokio::{io::Interest, runtime::Handle};

pub use crate::os::{Registration, register};

/// What to be woken for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Watch {
    /// Something to read.
    pub bytes: bool,
    /// Room to write.
    pub room: bool,
}

/// Watches a socket from the progress thread, but only while it is set.
///
/// A standing registration would wake the progress thread for every packet, also while the
/// caller's task is polling the socket itself.
pub struct Alarm {
    runtime: Handle,
    socket: Arc<TcpStream>,
    registration: Option<(Registration<TcpStream>, Watch)>,
}

impl Alarm {
    /// An alarm that is not set. Call this on the progress thread.
    pub fn new(socket: Arc<TcpStream>) -> Self {
        Self { runtime: Handle::current(), socket, registration: None }
    }

    /// Wakes `waker` once the socket has what is `wanted`, or what it was set for before.
    pub fn set(&mut self, waker: &Waker, wanted: Watch) {
        let set = self.registration.as_ref().map_or(Watch::default(), |(_, set)| *set);
        let watch = Watch { bytes: set.bytes || wanted.bytes, room: set.room || wanted.room };
        let interest = match watch {
            _ if watch == set => return,
            Watch { room: false, .. } => Interest::READABLE,
            Watch { bytes: false, .. } => Interest::WRITABLE,
            _ => Interest::READABLE | Interest::WRITABLE,
        };
        self.clear();
        let _inside = self.runtime.enter();
        // If the kernel has no room for the registration, the caller's retries stand in for it.
        let Ok(socket) = register(self.socket.clone(), interest) else {
            return waker.wake_by_ref();
        };
        let context = &mut Context::from_waker(waker);
        if watch.bytes && socket.poll_read_ready(context).is_ready()
            || watch.room && socket.poll_write_ready(context).is_ready()
        {
            waker.wake_by_ref();
        }
        self.registration = Some((socket, watch));
    }

    /// Stops watching. After a wake-up, the alarm must be cleared before it is set again.
    pub fn clear(&mut self) {
        self.registration = None;
    }
}
