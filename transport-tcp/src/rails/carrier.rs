//! A pair's connections as the lanes of one link.

use std::{
    io,
    net::TcpStream,
    task::{Context, Waker},
};

use rankwire_transport_api::{
    alarm::{Registration, register},
    stream::Stream,
};
use tokio::{io::Interest, runtime::Handle};

use super::balance::Balance;
use crate::{
    interfaces::device_of,
    lanes::{Carrier, Watch},
    os,
};

struct Rail {
    stream: Stream,
    /// Only while the link is armed, or every packet would wake the progress thread.
    registration: Option<(Registration<TcpStream>, Watch)>,
}

pub struct Rails {
    rails: Vec<Rail>,
    balance: Balance,
    runtime: Handle,
}

impl Rails {
    /// The two ends must list their connections in the same order.
    pub fn new(streams: Vec<Stream>) -> Self {
        Self {
            balance: Balance::new(streams.len()),
            rails: streams.into_iter().map(|stream| Rail { stream, registration: None }).collect(),
            runtime: Handle::current(),
        }
    }
}

impl Rail {
    fn arm(&mut self, waker: &Waker, wanted: Watch) {
        if wanted.bytes && self.stream.has_buffered() {
            return waker.wake_by_ref();
        }
        let set = self.registration.as_ref().map_or(Watch::default(), |(_, set)| *set);
        let watch = Watch { bytes: set.bytes || wanted.bytes, room: set.room || wanted.room };
        let interest = match watch {
            _ if watch == set => return,
            Watch { room: false, .. } => Interest::READABLE,
            Watch { bytes: false, .. } => Interest::WRITABLE,
            _ => Interest::READABLE | Interest::WRITABLE,
        };
        self.registration = None;
        // If the kernel has no room for the registration, the caller's retries stand in for it.
        let Ok(socket) = register(self.stream.socket().clone(), interest) else {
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
}

impl Carrier for Rails {
    fn lanes(&self) -> usize {
        self.rails.len()
    }

    fn read(&mut self, lane: usize, buffer: &mut [u8]) -> io::Result<usize> {
        self.rails[lane].stream.read(buffer)
    }

    fn readable(&mut self, lane: usize) -> usize {
        match &self.rails[lane].stream {
            stream if stream.is_encrypted() => 0,
            stream => crate::os::unread(stream.socket()),
        }
    }

    fn write(&mut self, lane: usize, parts: [&[u8]; 3]) -> usize {
        self.rails[lane].stream.write(parts)
    }

    fn flush(&mut self, lane: usize) -> bool {
        self.rails[lane].stream.flush()
    }

    fn choose(&mut self, len: usize, _: bool, held: impl Fn(usize) -> usize) -> usize {
        for (lane, rail) in self.rails.iter().enumerate() {
            self.balance.update(
                lane,
                os::progress(rail.stream.socket()),
                held(lane) + rail.stream.held(),
            );
        }
        self.balance.choose(len)
    }

    fn note_sent(&mut self, lane: usize, len: usize) {
        self.balance.note_sent(lane, len);
    }

    fn arm(&mut self, waker: &Waker, watch: impl Fn(usize) -> Watch) {
        let _inside = self.runtime.enter();
        self.rails.iter_mut().enumerate().for_each(|(lane, rail)| rail.arm(waker, watch(lane)));
    }

    fn disarm(&mut self) {
        self.rails.iter_mut().for_each(|rail| rail.registration = None);
    }

    fn rails(&self) -> Vec<String> {
        let addresses = self.rails.iter().filter_map(|rail| rail.stream.socket().local_addr().ok());
        addresses.map(|address| device_of(address.ip())).collect()
    }
}
