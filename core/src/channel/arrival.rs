//! Channel frames that no receive took straight from the link.

use std::io;

use super::{
    fetching::Fetching,
    state::{Incoming, Message, Stage},
    table::{Channels, Offer},
};
use crate::{
    engine::{
        dispatch::{discard, malformed, worth_leaving},
        links::Links,
        parked::{Key, Parked},
        stash::Piece,
        waiter::Patience,
    },
    frame::{Header, Kind, Loan},
    link::Arrival,
};

fn length_of(header: Header) -> io::Result<usize> {
    let len =
        isize::try_from(header.value).map_err(|_| malformed("a message of impossible length"));
    len.map(isize::cast_unsigned)
}

fn offered(header: Header, payload: &[u8]) -> io::Result<Message> {
    let mut message =
        Message::new(header.sequence(), length_of(header)?, Stage::Offered(Loan::NONE));
    if let Ok(loan) = bytemuck::try_pod_read_unaligned(payload) {
        message.stage = Stage::Offered(loan);
    } else {
        let offer =
            bytemuck::try_pod_read_unaligned(payload).map_err(|_| malformed("a bad offer"))?;
        let fetching = Fetching { offer, attempt: 0, placed: Default::default(), grace: 0 };
        message.fetching = Some(Box::new(fetching));
    }
    Ok(message)
}

impl Incoming {
    /// Messages are looked up by sequence, so one out of order could never be received.
    fn enqueue(&mut self, message: Message) -> io::Result<()> {
        if self.queue.back().is_some_and(|last| last.sequence >= message.sequence) {
            return Err(malformed("a message out of order"));
        }
        self.queue.push_back(message);
        Ok(())
    }
}

impl Channels {
    /// The messages from `peer`, if the channel has a receiver or may yet get one.
    pub(super) fn lane(&mut self, route: u64, peer: usize) -> Option<&mut Incoming> {
        self.by_route
            .get_mut(&route)?
            .incoming
            .get_mut(&peer)
            .filter(|lane| lane.signature.is_some())
    }

    /// Queues the message that a `Message` frame starts.
    fn begin(&mut self, links: &mut Links, peer: usize, header: Header) -> io::Result<()> {
        let len = length_of(header)?;
        if !self.credit.redeem(peer, len) {
            return Err(malformed("a message for which it had no credit"));
        }
        if let Some(lane) = self.lane(header.route, peer) {
            lane.enqueue(Message::new(header.sequence(), len, Stage::Flowing))?;
            self.credit.charge(len);
        }
        self.top_up(links, peer);
        Ok(())
    }

    pub fn on_payload(
        &mut self,
        links: &mut Links,
        parked: &mut Parked,
        peer: usize,
        arrival: &Arrival,
        patience: Patience,
    ) -> io::Result<bool> {
        let header = arrival.header;
        let (route, sequence) = (header.route, header.sequence());
        let begins = header.kind() == Some(Kind::Message)
            && self.last_begun[peer].replace((route, sequence)) != Some((route, sequence));
        if begins {
            self.begin(links, peer, header)?;
        }
        let Some(link) = links.link(peer) else { return Ok(false) };
        let Some(message) = self.lane(route, peer).and_then(|lane| lane.message(sequence)) else {
            return discard(link, arrival);
        };
        let offset = header.offset();
        if !message.admits(offset.saturating_add(arrival.consumed as u64), arrival.remaining) {
            return Err(malformed("bytes beyond the end of a message"));
        }
        parked.wake(Key::Inbox { route });
        // A receive that has just found its message gets the chance to take the first frame too.
        if worth_leaving(arrival, if begins { Patience::Patient } else { patience }) {
            return Ok(begins);
        }
        let piece = Piece::take(link, arrival, offset)?;
        if piece.bytes.is_empty() {
            return Ok(begins || arrival.remaining == 0);
        }
        message.arrived += piece.bytes.len();
        if message.arrived == message.len {
            message.pieces.reserve_exact(1);
        }
        message.pieces.push_back(piece);
        if message.is_complete()
            && self.lane(route, peer).is_some_and(|lane| !lane.forgone.is_empty())
        {
            self.drop_forgone(links, route, peer);
        }
        Ok(true)
    }

    pub fn on_notice(
        &mut self,
        links: &mut Links,
        parked: &mut Parked,
        peer: usize,
        kind: Kind,
        header: Header,
        payload: &[u8],
    ) -> io::Result<()> {
        let (route, sequence) = (header.route, header.sequence());
        match kind {
            Kind::Credit => self.credit.earn(peer, header.value as usize),
            Kind::Offer => {
                let message = offered(header, payload)?;
                if let Some(lane) = self.lane(route, peer) {
                    lane.enqueue(message)?;
                    self.offers.push(Offer { peer, route, sequence });
                    links.want_tick();
                    parked.wake(Key::Inbox { route });
                }
                self.top_up(links, peer);
            }
            Kind::Grant | Kind::Pulled | Kind::Aborted => {
                let lane = self
                    .by_route
                    .get_mut(&route)
                    .and_then(|channel| channel.outgoing.get_mut(&peer));
                if let Some(lane) = lane.filter(|lane| lane.in_flight == Some(sequence)) {
                    if kind == Kind::Aborted {
                        lane.is_needed = Some(header.value == 1);
                        parked.wake(Key::Outbox { route, peer });
                    } else if header.value == 0 {
                        lane.answer = Some(kind);
                        parked.wake(Key::Outbox { route, peer });
                    } else if let Some((_, activity)) = lane.sends.front_mut() {
                        activity.idle_beats = 0;
                    }
                }
            }
            Kind::Fetch => self.on_fetch(parked, peer, header, payload)?,
            Kind::Placed => self.on_placed(parked, peer, header, payload)?,
            Kind::Confirm => {
                let message = self.lane(route, peer).and_then(|lane| lane.message(sequence));
                if let Some(message) = message.filter(|message| message.stage == Stage::Unconfirmed)
                {
                    (message.stage, message.sums) =
                        (Stage::Flowing, bytemuck::pod_collect_to_vec(payload));
                    parked.wake(Key::Inbox { route });
                }
            }
            Kind::Abort => {
                let message = self
                    .lane(route, peer)
                    .and_then(|lane| lane.queue.remove(lane.position(sequence)?));
                if header.value == 1 {
                    let is_needed = message.as_ref().is_some_and(|message| message.claimed);
                    links.notify(peer, Kind::Aborted, route, sequence, is_needed.into());
                }
                self.release(links, peer, message);
                parked.wake(Key::Inbox { route });
            }
            _ => return Err(malformed("a frame out of place")),
        }
        Ok(())
    }
}
