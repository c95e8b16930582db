//! What a change of state asks for. The peer's lock carries it out as it is released.

use std::{collections::VecDeque, task::Waker};

use rankwire_codec as codec;
use rankwire_transport_api::frame::{Header, Kind};

use crate::protocol::Control;

#[derive(Default)]
pub(crate) struct Output {
    /// Protocol frames, until the link has taken them. Payload never waits here.
    pub frames: VecDeque<(Header, Vec<u8>)>,
    pub woken: Vec<Waker>,
    /// False once the peer has gone, or has been told farewell.
    pub is_open: bool,
    /// Whether other peers' messages may fit in the buffer now.
    pub has_freed_room: bool,
    /// Whether a request to send needs looking after, in case no task does.
    pub wants_tick: bool,
    /// Whether any of that is new.
    pub is_due: bool,
}

impl Output {
    pub fn post(&mut self, header: Header, payload: Vec<u8>) {
        if self.is_open {
            self.frames.push_back((header, payload));
            self.is_due = true;
        }
    }

    /// Posts a frame that is only a header.
    pub fn notify(&mut self, kind: Kind, context: u64, sequence: u64, value: u64) {
        self.post(Header::new(kind, context, sequence, value), Vec::new());
    }

    pub fn tell(&mut self, control: &Control) {
        self.post(control.header(), codec::to_bytes(control));
    }

    #[inline]
    pub fn wake(&mut self, wakers: impl IntoIterator<Item = Waker>) {
        for waker in wakers {
            self.woken.push(waker);
            self.is_due = true;
        }
    }
}
