//! Handling the frame at the head of a link, when it is not for the future that found it.

use std::io;

use smallvec::SmallVec;

use super::{State, ledger::Break, parked::Key, waiter::Patience};
use crate::{
    codec,
    error::{Cause, ErrorKind},
    frame::{Control, Kind, WHOLE_FRAME},
    group::table::closed_here,
    link::{Arrival, Link},
};

/// Bounds how long one link holds the lock.
const FRAMES_PER_DRAIN: usize = 64;

/// The error for a frame that breaks the protocol.
pub(crate) fn malformed(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

/// Whether to leave a frame's payload in the link, for its owner to take without a copy.
pub(crate) fn worth_leaving(arrival: &Arrival, patience: Patience) -> bool {
    patience == Patience::Patient && arrival.remaining > WHOLE_FRAME
}

/// Drops what has arrived of the head frame. Returns whether anything moved.
pub(crate) fn discard(link: &mut dyn Link, arrival: &Arrival) -> io::Result<bool> {
    let len = link.payload()?.len();
    link.consume(len);
    Ok(len > 0 || arrival.remaining == 0)
}

impl State {
    /// Handles the frame at the head of the link from `peer`. Returns whether anything moved.
    pub fn dispatch(&mut self, peer: usize, arrival: Arrival, patience: Patience) -> bool {
        let moved = self.handle(peer, arrival, patience).unwrap_or_else(|error| {
            self.fail_link(peer, &error);
            true
        });
        // A frame that is left in the link is no work: yields for it would keep waiters patient.
        if moved {
            self.count_work(arrival.remaining);
            self.links.pulse(peer).into_iter().for_each(|pulse| *pulse = Default::default());
        }
        moved
    }

    /// Handles what has arrived from `peer`. Returns whether anything moved.
    pub fn drain(&mut self, peer: usize, patience: Patience) -> bool {
        let mut frames = 0;
        while frames < FRAMES_PER_DRAIN
            && let Some(link) = self.links.link(peer)
        {
            match link.peek() {
                Ok(Some(arrival)) if self.dispatch(peer, arrival, patience) => {}
                Ok(_) => break,
                Err(error) => self.fail_link(peer, &error),
            }
            frames += 1;
        }
        frames > 0
    }

    /// What a waiter does with a link on which it expects a protocol frame.
    pub fn attend(&mut self, peer: usize, patience: Patience) -> bool {
        let peeked = self.links.attend(peer).map_or(Ok(None), Link::peek);
        self.pass_on(peer, peeked, patience)
    }

    /// What a waiter does when a peek showed nothing of its own. Returns whether anything moved.
    #[inline]
    pub fn pass_on(
        &mut self,
        peer: usize,
        peeked: io::Result<Option<Arrival>>,
        patience: Patience,
    ) -> bool {
        match peeked {
            Ok(Some(arrival)) => self.dispatch(peer, arrival, patience),
            Ok(None) if patience == Patience::Patient => false,
            Ok(None) => self.channels.accept_offers(&mut self.links, Some(peer), false),
            Err(error) => {
                self.fail_link(peer, &error);
                true
            }
        }
    }

    /// Drains the links that the library's thread has left to the waiters.
    pub fn sweep(&mut self) -> bool {
        let (mut index, mut moved) = (0, false);
        while let Some(&peer) = self.links.unarmed.get(index) {
            moved |= self.drain(peer, Patience::Impatient);
            index += 1;
        }
        moved | self.channels.accept_offers(&mut self.links, None, false)
    }

    fn handle(&mut self, peer: usize, arrival: Arrival, patience: Patience) -> io::Result<bool> {
        let header = arrival.header;
        let kind = header.kind().ok_or_else(|| malformed("a frame of an unknown kind"))?;
        let Self { links, groups, channels, parked, .. } = self;
        match kind {
            Kind::Pipe => return groups.on_pipe(links, parked, peer, &arrival, patience),
            Kind::Message | Kind::More | Kind::Granted => {
                return channels.on_payload(links, parked, peer, &arrival, patience);
            }
            _ if arrival.remaining > WHOLE_FRAME => return Err(malformed("an oversized frame")),
            _ => {}
        }
        let Some(link) = links.link(peer) else { return Ok(false) };
        let mut payload = SmallVec::<[u8; 128]>::from_elem(0, arrival.remaining);
        if link.read_into(&mut payload)? != payload.len() {
            return Err(malformed("a frame that was cut short"));
        }
        match kind {
            Kind::Taken => groups.on_taken(parked, peer, header),
            Kind::Control => {
                let control =
                    codec::from_bytes(&payload).map_err(|error| malformed(&error.to_string()))?;
                self.on_control(peer, control);
            }
            _ => channels.on_notice(links, parked, peer, kind, header, &payload)?,
        }
        Ok(true)
    }

    fn on_control(&mut self, peer: usize, control: Control) {
        let Self { links, groups, channels, parked, .. } = self;
        match control {
            Control::Open { label, signature } => {
                channels.on_open(links, groups, peer, &label, signature);
            }
            Control::Watch { label } => channels.on_watch(links, groups, peer, &label),
            Control::End { route, cause } => channels.on_end(links, parked, peer, route, cause),
            Control::Reject { route, cause } => {
                channels.on_reject(links, parked, peer, route, cause)
            }
            Control::Panic(panic) => self.hear_of_panic(panic),
            Control::Withdraw { route, tag, replies } => {
                if channels.withdraw(links, route, peer, tag) {
                    links.tell(peer, &Control::Withdrawn { route: replies, tag });
                }
            }
            Control::Withdrawn { route, tag } => channels.on_withdrawn(parked, route, peer, tag),
            Control::Hello { group } => self.on_hello(peer, group),
            Control::Leave { group, from } => self.on_leave(peer, group, from),
            Control::Broken { group, from, cause } => {
                self.break_group(Break { group, from, cause })
            }
            Control::Void { group, sequence, cause } => self.on_void(group, sequence, cause),
            Control::Agree { group, round, note } => self.on_agree(peer, group, round, note),
            Control::Revoke { group, cause } => self.revoke(group, cause),
            // A rank that has been given up may think the same of everyone else.
            Control::Lost { .. } if self.ledger.lost.contains_key(&peer) => {}
            Control::Lost { cause } => self.hear_of_loss(cause),
            Control::Severed { cause } => self.on_gone(peer, Cause { origin: Some(peer), ..cause }),
            Control::Ping => links.tell(peer, &Control::Pong),
            Control::Pong => {}
            Control::Sync => links.tell(peer, &Control::Synced),
            Control::Synced => {
                links.on_synced(peer);
                parked.wake(Key::Delivery);
                channels.wake_sealed(parked);
            }
            Control::Farewell => self.on_left(peer),
        }
    }

    pub fn on_left(&mut self, peer: usize) {
        self.ledger.left.insert(peer);
        let who = self.links.roster.describe(peer);
        let message = format!(
            "{who} has left the job: it closed or dropped its last `Comm`. \
             If it should have stayed, look at its own output for an error"
        );
        self.on_gone(peer, Cause::new(ErrorKind::Closed, peer, message));
    }

    /// `evidence` says how the loss showed.
    pub fn on_ended(&mut self, peer: usize, evidence: &str) {
        let who = self.links.roster.describe(peer);
        let message = format!(
            "{who} ended without leaving the job ({evidence}). \
             Look at its output and exit status for the reason"
        );
        self.on_lost(Cause::new(ErrorKind::PeerLost, peer, message));
    }

    #[cold]
    pub fn fail_link(&mut self, peer: usize, error: &io::Error) {
        let transport = self.links.transport_to(peer).unwrap_or_default();
        // A peer answers a farewell by closing the link. The ledger must not spread that as a loss.
        if self.links.leaving {
            return self.on_gone(peer, closed_here(&self.links));
        }
        if error.kind() != io::ErrorKind::InvalidData {
            return self.on_ended(peer, &format!("its {transport} link closed: {error}"));
        }
        let who = self.links.roster.describe(peer);
        let here = self.links.roster.describe(self.links.rank);
        let message = format!(
            "{who} sent {here} {error} over {transport}, so the link was closed. \
             Check the memory of both hosts, and the network between them"
        );
        self.sever(peer, Cause::new(ErrorKind::Transport, peer, message));
    }

    pub fn on_gone(&mut self, peer: usize, cause: Cause) {
        if self.links.gone(peer).is_none() {
            self.links.remove(peer, cause);
            self.channels.on_gone(&mut self.links, peer);
            for group in self.groups.iter().map(|(group, _)| group).collect::<Vec<_>>() {
                self.advance_rounds(group);
            }
            self.parked.wake_all();
        }
    }
}
