//! A pair's connections as the lanes of one link.

use std::{io, task::Waker};

use rankwire_transport_api::{
    alarm::{Alarm, Watch},
    stream::Stream,
};

use super::balance::Balance;
use crate::{interfaces::device_of, lanes::Carrier, os};

struct Rail {
    stream: Stream,
    /// Set only while the link is armed, or every packet would wake the progress thread.
    alarm: Alarm,
}

pub struct Rails {
    rails: Vec<Rail>,
    balance: Balance,
}

impl Rails {
    /// The two ends must list their connections in the same order.
    pub fn new(streams: Vec<Stream>) -> Self {
        let rail = |stream: Stream| Rail { alarm: Alarm::new(stream.socket().clone()), stream };
        Self {
            balance: Balance::new(streams.len()),
            rails: streams.into_iter().map(rail).collect(),
        }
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
            let progress = os::progress(rail.stream.socket());
            self.balance.update(lane, progress, held(lane) + rail.stream.held());
        }
        self.balance.choose(len)
    }

    fn note_sent(&mut self, lane: usize, len: usize) {
        self.balance.note_sent(lane, len);
    }

    fn arm(&mut self, waker: &Waker, watch: impl Fn(usize) -> Watch) {
        for (lane, rail) in self.rails.iter_mut().enumerate() {
            match watch(lane) {
                Watch { bytes: true, .. } if rail.stream.has_buffered() => waker.wake_by_ref(),
                wanted => rail.alarm.set(waker, wanted),
            }
        }
    }

    fn disarm(&mut self) {
        self.rails.iter_mut().for_each(|rail| rail.alarm.clear());
    }

    fn rails(&self) -> Vec<String> {
        let addresses = self.rails.iter().filter_map(|rail| rail.stream.socket().local_addr().ok());
        addresses.map(|address| device_of(address.ip())).collect()
    }
}
