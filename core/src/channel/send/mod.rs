//! Sending one message: at once against the allowance, or after an offer.

mod device;
mod dropped;

use std::{ops::Deref, panic::Location, time::Instant};

use super::{Endpoint, RawSender, fetching::DeviceOffer, state::Outgoing};
use crate::{
    engine::{
        State,
        links::Links,
        parked::Key,
        survey::Activity,
        waiter::{Patience, Step},
    },
    error::{Cause, Error, ErrorKind, Result},
    frame::{Control, Header, Kind, Loan, WHOLE_FRAME},
    group::{Site, table::closed_here},
    link::Link,
    verified,
};

impl RawSender {
    /// Sends `bytes` to the member `to`. If it is dropped, all of the message arrives or none.
    #[inline(always)]
    #[track_caller]
    pub fn send<'a>(
        &'a self,
        to: usize,
        bytes: impl AsRef<[u8]> + Send + 'a,
    ) -> impl Future<Output = Result<()>> + Send + 'a {
        let mut sending = Sending::queue(&*self.0, to);
        // By reference, since moving it would cost as much as the rest.
        async move {
            let sending = sending.as_mut().map_err(|error| error.clone())?;
            if sending.at_once(bytes.as_ref()).is_some() {
                Ok(())
            } else {
                sending.run(bytes.as_ref()).await
            }
        }
    }

    /// Like [`send`](Self::send), for a task of its own, which keeps the `owner` of the bytes.
    #[track_caller]
    pub fn send_owned<B: Send + Sync>(
        &self,
        to: usize,
        owner: B,
        bytes: fn(&B) -> &[u8],
    ) -> impl Future<Output = Result<()>> + Send + use<B> {
        let sending = Sending::queue(self.0.clone(), to);
        async move { sending?.run(bytes(&owner)).await }
    }
}

#[derive(Clone, Copy)]
enum Phase {
    Unannounced,
    /// If it `is_lent`, the receiver may be reading it.
    Offered {
        sequence: u64,
        is_lent: bool,
    },
    Flowing {
        kind: Kind,
        sequence: u64,
        sent: usize,
    },
    /// It was dropped, and waits to hear whether the receiver needs it after all.
    Aborted,
}

/// What an attempt may send of a message of `len` bytes.
#[derive(Clone, Copy)]
enum Ready<'a> {
    Whole(&'a [u8]),
    /// A device's bytes from offset `start` on, in host memory.
    Staged {
        bytes: &'a [u8],
        start: usize,
        len: usize,
    },
    OnDevice {
        offer: &'a DeviceOffer,
        len: usize,
    },
}

impl<'a> Ready<'a> {
    /// The bytes, their offset, and the message's length.
    #[inline(always)]
    fn parts(self) -> (&'a [u8], usize, usize) {
        match self {
            Self::Whole(bytes) => (bytes, 0, bytes.len()),
            Self::Staged { bytes, start, len } => (bytes, start, len),
            Self::OnDevice { len, .. } => (&[], 0, len),
        }
    }
}

struct Sending<E: Deref<Target = Endpoint>> {
    endpoint: E,
    peer: usize,
    /// Its place among the sends to this peer, until it is done.
    ticket: Option<u64>,
    phase: Phase,
    site: Site,
    start: Option<Instant>,
}

type Attempt = Step<Result<(), Cause>>;

impl<E: Deref<Target = Endpoint> + Clone> Sending<E> {
    #[inline(always)]
    #[track_caller]
    fn queue(endpoint: E, to: usize) -> Result<Self> {
        let peer = endpoint.group.check_rank(to)?;
        let (site, start) = (Location::caller(), endpoint.group.engine.stopwatch());
        let mut state = endpoint.group.engine.lock();
        let (State { channels, last_call, links, .. }, activity) =
            (&mut *state, Activity::new("send", site));
        links.link(peer).into_iter().for_each(Link::prepare_to_send);
        let mut ticket = None;
        if let Some(channel) = channels.by_route.get_mut(&endpoint.route) {
            if peer == links.rank && !channel.is_service() {
                if channel.receiver_gone || channel.has_ended {
                    drop(state);
                    return Err(endpoint.too_late());
                }
                channel.sends_to_itself = true;
            }
            if !channel.holds_replies {
                *last_call = Some(activity);
            }
            let ticket = *ticket.insert(channel.new_ticket());
            channel.outgoing.or_default(peer).sends.push_back((ticket, activity));
        }
        drop(state);
        Ok(Self { endpoint, peer, ticket, phase: Phase::Unannounced, site, start })
    }

    /// The usual small send, with nothing in its way. `None` leaves it to [`run`](Self::run).
    #[inline(always)]
    fn at_once(&mut self, bytes: &[u8]) -> Option<()> {
        let (route, peer, len) = (self.endpoint.route, self.peer, bytes.len());
        if len > WHOLE_FRAME || self.start.is_some() {
            return None;
        }
        let state = &mut *self.endpoint.group.engine.lock();
        if state.is_due_to_yield() || !state.channels.credit.can_spend(peer, len) {
            return None;
        }
        let lane = state.channels.by_route.get_mut(&route)?.outgoing.get_mut(&peer)?;
        if !lane.opened || lane.rejected.is_some() || Some(lane.sends.front()?.0) != self.ticket {
            return None;
        }
        let header = Header::new(Kind::Message, route, lane.next_sequence, len as u64);
        state.links.send(peer, header, &[], bytes)?;
        lane.next_sequence += 1;
        lane.sends.pop_front();
        self.ticket = None;
        state.channels.credit.spend(peer, len);
        state.streak += 1;
        state.parked.wake(Key::Outbox { route, peer });
        state.links.settle();
        Some(())
    }

    #[inline]
    async fn run(&mut self, bytes: &[u8]) -> Result<()> {
        let endpoint = self.endpoint.clone();
        let running = dropped::Guard { sending: self, bytes };
        let outcome = endpoint.group.engine.wait(|state, patience| {
            let step = running.sending.attempt(state, patience, Ready::Whole(bytes));
            let step = endpoint.unless_revoked(state, step);
            if let Step::Done(outcome) = &step {
                running.sending.leave_queue(state, outcome.is_ok());
            }
            step
        });
        let outcome = outcome.await.map_err(|cause| endpoint.failure("send", cause));
        drop(running);
        endpoint.group.engine.record(self.start, endpoint.group.route, "send", self.site);
        outcome
    }
}

impl<E: Deref<Target = Endpoint>> Sending<E> {
    #[inline(always)]
    fn attempt(&mut self, state: &mut State, patience: Patience, ready: Ready<'_>) -> Attempt {
        let (endpoint, peer) = (&*self.endpoint, self.peer);
        let (route, (bytes, start, len)) = (endpoint.route, ready.parts());
        let State { links, channels, .. } = state;
        let Some(channel) = channels.by_route.get_mut(&route) else {
            return Step::Done(Err(closed_here(links)));
        };
        let lane = channel.outgoing.or_default(peer);
        if let Some(cause) = links.gone(peer) {
            return Step::Done(Err(cause.clone()));
        }
        if let Some(cause) = &lane.rejected {
            return Step::Done(Err(Cause::clone(cause)));
        }
        if lane.sends.front().is_some_and(|first| Some(first.0) != self.ticket) {
            return Step::Blocked(Key::Outbox { route, peer });
        }
        let no_room = Step::Blocked(Key::Room { peer });
        let (kind, sequence, sent) = match self.phase {
            Phase::Unannounced => {
                endpoint.introduce(lane, links, peer);
                let Some(link) = links.link(peer) else { return no_room };
                let sequence = lane.next_sequence;
                if let Ready::OnDevice { offer, .. } = ready {
                    return self.offer(state, len, bytemuck::bytes_of(offer), sequence, false);
                }
                let lend = len > WHOLE_FRAME
                    && matches!(ready, Ready::Whole(_))
                    && link.prefers_to_lend(bytes);
                if lend || !channels.credit.can_spend(peer, len) {
                    let loan = if lend { link.lend(bytes) } else { Loan::NONE };
                    // Credit may be waiting in the link.
                    if loan == Loan::NONE && state.attend(peer, Patience::Patient) {
                        return Step::Moved;
                    }
                    return self.offer(
                        state,
                        len,
                        bytemuck::bytes_of(&loan),
                        sequence,
                        loan != Loan::NONE,
                    );
                }
                let header = Header::new(Kind::Message, route, sequence, len as u64);
                let Some(sent) = links.send(peer, header, &[], bytes) else { return no_room };
                channels.credit.spend(peer, len);
                lane.next_sequence += 1;
                (Kind::More, sequence, sent)
            }
            Phase::Aborted => {
                return match lane.is_needed.take() {
                    Some(false) => Step::Done(Ok(())),
                    Some(true) => {
                        (lane.in_flight, lane.answer, self.phase) =
                            (None, None, Phase::Unannounced);
                        lane.fetches.clear();
                        Step::Moved
                    }
                    None if state.attend(peer, patience) => Step::Moved,
                    None => Step::Blocked(Key::Outbox { route, peer }),
                };
            }
            Phase::Offered { sequence, .. } => match lane.answer.take() {
                Some(Kind::Pulled) => {
                    let sums = if links.roster.verify {
                        verified::sums_of_chunks(bytes)
                    } else {
                        Vec::new()
                    };
                    links.post(
                        peer,
                        Header::new(Kind::Confirm, route, sequence, 0),
                        bytemuck::cast_slice(&sums),
                    );
                    return Step::Done(Ok(()));
                }
                Some(_) => (Kind::Granted, sequence, 0),
                None if state.attend(peer, patience) => return Step::Moved,
                None => return Step::Blocked(Key::Outbox { route, peer }),
            },
            Phase::Flowing { kind, sequence, sent } => {
                let header = Header::new(kind, route, sequence, sent as u64);
                let Some(more) = links.send(peer, header, &[], &bytes[sent - start..]) else {
                    return no_room;
                };
                state.streak += more >> 12;
                (kind, sequence, sent + more)
            }
        };
        if sent == len {
            return Step::Done(Ok(()));
        }
        lane.sends.iter_mut().take(1).for_each(|(_, activity)| activity.idle_beats = 0);
        lane.in_flight = Some(sequence);
        self.phase = Phase::Flowing { kind, sequence, sent };
        Step::Moved
    }

    fn offer(
        &mut self,
        state: &mut State,
        len: usize,
        terms: &[u8],
        sequence: u64,
        is_lent: bool,
    ) -> Attempt {
        let (endpoint, peer) = (&*self.endpoint, self.peer);
        let header = Header::new(Kind::Offer, endpoint.route, sequence, len as u64);
        if state.links.send(peer, header, terms, &[]).is_none() {
            return Step::Blocked(Key::Room { peer });
        }
        if let Some(lane) = self.lane(state) {
            lane.next_sequence += 1;
            lane.in_flight = Some(sequence);
        }
        self.phase = Phase::Offered { sequence, is_lent };
        Step::Moved
    }

    #[inline(always)]
    fn lane<'s>(&self, state: &'s mut State) -> Option<&'s mut Outgoing> {
        state.channels.by_route.get_mut(&self.endpoint.route)?.outgoing.get_mut(&self.peer)
    }

    #[inline(always)]
    fn leave_queue(&mut self, state: &mut State, delivered: bool) {
        let (route, peer, ticket) = (self.endpoint.route, self.peer, self.ticket.take());
        let Some(lane) = self.lane(state) else { return };
        if lane.sends.pop_front_if(|first| Some(first.0) == ticket).is_none() {
            lane.sends.retain(|known| Some(known.0) != ticket);
        }
        if !matches!(self.phase, Phase::Unannounced) {
            (lane.answer, lane.is_needed) = (None, None);
            lane.fetches.clear();
            if let Some(sequence) = lane.in_flight.take().filter(|_| !delivered) {
                state.links.notify(peer, Kind::Abort, route, sequence, 0);
            }
        }
        state.parked.wake(Key::Outbox { route, peer });
        state.links.settle();
    }
}

impl<E: Deref<Target = Endpoint>> Drop for Sending<E> {
    #[inline]
    fn drop(&mut self) {
        if self.ticket.is_some() {
            let engine = self.endpoint.group.engine.clone();
            self.leave_queue(&mut engine.lock(), false);
        }
    }
}

impl Endpoint {
    #[cold]
    fn too_late(&self) -> Error {
        let message = "this rank's own receiver has ended, or is gone. \
            A rank counts among its senders only from its first send to itself";
        self.failure(
            "send",
            Cause::new(ErrorKind::Closed, self.group.engine.rank(), message.into()),
        )
    }

    /// Tells the peer the channel's name and type, before the first message.
    #[inline]
    pub(super) fn introduce(&self, lane: &mut Outgoing, links: &mut Links, peer: usize) {
        if !lane.opened {
            lane.opened = true;
            links.tell(
                peer,
                &Control::Open { label: self.label.clone(), signature: self.signature.clone() },
            );
        }
    }
}
