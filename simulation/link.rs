//! A link in memory that delays frames, holds few of them, and delivers long ones in pieces.

use std::{collections::VecDeque, io, sync::Arc, task::Waker};

use parking_lot::Mutex;
use rankwire_transport_api::{
    frame::{Header, WHOLE_FRAME},
    link::{Arrival, Link, Sent},
    span::Span,
};
use tokio::{sync::Notify, time::Instant};

use crate::cluster::Cluster;

/// A longer payload may be cut by the sender, and arrives in pieces.
const LONGEST_WHOLE: usize = 2 * WHOLE_FRAME;

#[derive(Clone, Debug, Hash)]
pub struct Frame {
    pub header: [u64; 3],
    pub payload: Vec<u8>,
}

/// One direction of a link.
#[derive(Default)]
pub struct Wire {
    state: Mutex<WireState>,
    has_work: Notify,
}

#[derive(Default)]
struct WireState {
    /// Each with its time of arrival, and its number.
    travelling: VecDeque<(Instant, Frame, i32)>,
    arrived: VecDeque<Frame>,
    /// How many have been sent and have arrived, and the lead of each that waits to be read.
    sent: i32,
    delivered: i32,
    leads: VecDeque<i32>,
    /// How many bytes of the last arrived frame are still travelling.
    missing: usize,
    closed: bool,
    /// Whether the reader can tell that it is closed.
    ended: bool,
    /// Whether the missing bytes are lost.
    torn: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

impl Wire {
    /// The reader gets all that was sent, and then an error.
    pub fn close(&self) {
        self.state.lock().closed = true;
        self.has_work.notify_one();
    }

    /// Closes the wire, and delivers only as many of the travelling frames as `keep` says.
    pub fn tear(&self, keep: impl FnOnce(usize) -> usize) {
        let mut state = self.state.lock();
        if !state.closed {
            let kept = keep(state.travelling.len());
            state.travelling.truncate(kept);
            state.torn = kept == 0;
        }
        drop(state);
        self.close();
    }

    async fn carry(self: Arc<Self>, cluster: Arc<Cluster>, from: usize, to: usize) {
        while !self.state.lock().ended {
            let next = self.state.lock().next_arrival(&cluster);
            match next {
                Some(due) => {
                    cluster.travel(from, to, due).await;
                    self.state.lock().deliver(&cluster);
                }
                None => self.has_work.notified().await,
            }
        }
    }
}

impl WireState {
    fn next_arrival(&self, cluster: &Cluster) -> Option<Instant> {
        match self.travelling.front() {
            Some((due, ..)) if self.missing == 0 => Some(*due),
            _ => (self.missing > 0 || self.closed).then(|| cluster.arrival_time()),
        }
    }

    fn deliver(&mut self, cluster: &Cluster) {
        if self.missing > 0 && !self.torn {
            self.missing = cluster.draw(|random| random.usize(..self.missing) * random.usize(..2));
        } else if let Some((_, frame, number)) =
            self.travelling.remove(self.next_to_arrive(cluster))
        {
            self.leads.push_back(number - self.delivered);
            self.delivered += 1;
            if frame.payload.len() > LONGEST_WHOLE && !cluster.scenario.is_steady {
                self.missing = cluster.draw(|random| random.usize(..frame.payload.len()));
            }
            self.arrived.push_back(frame);
        } else {
            self.ended = true;
        }
        self.reader.take().into_iter().for_each(Waker::wake);
    }

    /// A frame may pass those that allow it, as on a link with several lanes.
    fn next_to_arrive(&self, cluster: &Cluster) -> usize {
        let header = |(_, frame, _): &(_, Frame, _)| bytemuck::cast::<_, Header>(frame.header);
        let loose = self.travelling.iter().take_while(|it| header(it).may_be_overtaken()).count();
        if loose == 0 || cluster.scenario.is_steady {
            return 0;
        }
        let place = cluster.draw(|random| random.usize(..=loose) * random.usize(..2));
        if self.travelling.get(place).is_some_and(|it| !header(it).is_fence()) { place } else { 0 }
    }

    fn is_full(&self, cluster: &Cluster) -> bool {
        self.closed || self.travelling.len() + self.arrived.len() >= cluster.scenario.link_capacity
    }

    /// What has arrived of the first frame's payload.
    fn head(&self) -> Option<&[u8]> {
        let payload = &self.arrived.front()?.payload;
        let missing = if self.arrived.len() == 1 { self.missing } else { 0 };
        Some(&payload[..payload.len() - missing])
    }
}

pub struct SimulatedLink {
    cluster: Arc<Cluster>,
    rank: usize,
    outgoing: Arc<Wire>,
    incoming: Arc<Wire>,
    consumed: usize,
    /// A copy of what `payload` last showed, since the wire stays behind its lock.
    shown: Vec<u8>,
}

impl SimulatedLink {
    /// The ends of the two ranks, in their order.
    pub fn pair(cluster: &Arc<Cluster>, ranks: [usize; 2]) -> [Self; 2] {
        let wires = [0, 1].map(|end| {
            let wire = Arc::<Wire>::default();
            cluster.attach(ranks[end], ranks[1 - end], wire.clone());
            tokio::spawn(wire.clone().carry(cluster.clone(), ranks[end], ranks[1 - end]));
            wire
        });
        [0, 1].map(|end| Self {
            cluster: cluster.clone(),
            rank: ranks[end],
            outgoing: wires[end].clone(),
            incoming: wires[1 - end].clone(),
            consumed: 0,
            shown: Vec::new(),
        })
    }
}

impl Link for SimulatedLink {
    fn send(&mut self, header: Header, prefix: &[u8], mut body: &[u8]) -> Sent {
        let cluster = &*self.cluster;
        if self.outgoing.state.lock().is_full(cluster) {
            return Sent::Full;
        }
        if prefix.len() + body.len() > LONGEST_WHOLE && !cluster.scenario.is_steady {
            body = &body[..cluster.draw(|random| random.usize(1..2 * body.len())).min(body.len())];
        }
        let frame = Frame { header: bytemuck::cast(header), payload: [prefix, body].concat() };
        let frames = cluster.on_send(self.rank, frame);
        let mut wire = self.outgoing.state.lock();
        if wire.closed {
            return Sent::Full;
        }
        for frame in frames {
            let number = wire.sent;
            wire.travelling.push_back((cluster.arrival_time(), frame, number));
            wire.sent += 1;
        }
        self.outgoing.has_work.notify_one();
        Sent::Accepted(body.len())
    }

    fn peek(&mut self) -> io::Result<Option<Arrival>> {
        let wire = self.incoming.state.lock();
        match wire.arrived.front() {
            Some(frame) => Ok(Some(Arrival {
                header: bytemuck::cast(frame.header),
                consumed: self.consumed,
                remaining: frame.payload.len() - self.consumed,
            })),
            None if wire.ended => Err(io::ErrorKind::UnexpectedEof.into()),
            None => Ok(None),
        }
    }

    fn lead(&self) -> i32 {
        self.incoming.state.lock().leads.front().copied().unwrap_or(0)
    }

    fn payload(&mut self) -> io::Result<Span<'_>> {
        let wire = self.incoming.state.lock();
        self.shown = wire.head().map_or(Vec::new(), |head| head[self.consumed..].to_vec());
        if self.shown.is_empty() && wire.ended && wire.missing > 0 && wire.arrived.len() == 1 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(self.shown[..].into())
    }

    fn consume(&mut self, len: usize) {
        let mut wire = self.incoming.state.lock();
        self.consumed += len;
        if wire.arrived.pop_front_if(|frame| frame.payload.len() == self.consumed).is_some() {
            self.consumed = 0;
            wire.leads.pop_front();
            wire.writer.take().into_iter().for_each(Waker::wake);
        }
    }

    fn arm(&mut self, waker: &Waker, room: bool) {
        let (mut incoming, mut outgoing) = (self.incoming.state.lock(), self.outgoing.state.lock());
        let has_news = |head: &[u8]| head.is_empty() || head.len() > self.consumed;
        if incoming.ended
            || incoming.head().is_some_and(has_news)
            || room && !outgoing.is_full(&self.cluster)
        {
            return waker.wake_by_ref();
        }
        incoming.reader = Some(waker.clone());
        if room {
            outgoing.writer = Some(waker.clone());
        }
    }

    fn disarm(&mut self) {
        self.incoming.state.lock().reader = None;
        self.outgoing.state.lock().writer = None;
    }

    fn peek_nanos(&self) -> u32 {
        100
    }
}

impl Drop for SimulatedLink {
    fn drop(&mut self) {
        self.outgoing.close();
    }
}
