//! What a receive into device memory tells the sender of an offered message.

use std::ops::Range;

use super::Arriving;
use crate::{
    channel::{
        fetching::{CHUNK, Note, SLOTS},
        state::{Message, Stage},
    },
    engine::{State, links::Links},
    frame::{Header, Kind},
};

impl Arriving<'_> {
    /// The claimed message and the links, if the message is still only offered.
    fn offered<'s>(&self, state: &'s mut State) -> Option<(&'s mut Message, &'s mut Links)> {
        let lane = state.channels.lane(self.receiving.endpoint.route, self.peer)?;
        let message = lane.message(self.receiving.claim.as_ref()?.sequence)?;
        matches!(message.stage, Stage::Offered(_)).then_some((message, &mut state.links))
    }

    fn fetch(&self, links: &mut Links, message: &Message, offset: usize) {
        if let (Some(fetching), Some((_, in_place))) = (&message.fetching, self.progress.mapped)
            && offset < message.len
        {
            let note = Note { attempt: fetching.attempt, in_place: in_place.into(), sum: 0 };
            let route = self.receiving.endpoint.route;
            let header = Header::new(Kind::Fetch, route, message.sequence, offset as u64);
            links.post(self.peer, header, bytemuck::bytes_of(&note));
        }
    }

    pub(super) fn start_fetching(&self, state: &mut State) {
        let Some((message, links)) = self.offered(state) else { return };
        match &mut message.fetching {
            Some(fetching) if self.progress.mapped.is_some() => {
                fetching.attempt = fetching.attempt.wrapping_add(1);
                fetching.placed.clear();
                (0..SLOTS).for_each(|slot| self.fetch(links, message, slot * CHUNK));
            }
            _ => grant(links, message, self.peer, self.receiving.endpoint.route),
        }
    }

    pub(super) fn after_chunk(&mut self, state: &mut State, chunk: Range<usize>) {
        let Some((message, links)) = self.offered(state) else { return };
        self.fetch(links, message, chunk.start + SLOTS * CHUNK);
        links.count_read(self.peer, chunk.len());
        if chunk.end == message.len {
            (message.stage, message.arrived) = (Stage::Unconfirmed, message.len);
            links.notify(
                self.peer,
                Kind::Pulled,
                self.receiving.endpoint.route,
                message.sequence,
                0,
            );
            self.receiving.claim.iter_mut().for_each(|claim| claim.written = chunk.end);
        }
    }

    /// Throws away the claimed message, whose bytes cannot be had any more, and lets its sender finish.
    pub(super) fn discard(&mut self, state: &mut State) {
        let route = self.receiving.endpoint.route;
        if let Some((message, links)) = self.offered(state) {
            grant(links, message, self.peer, route);
        }
        let (claim, lane) = (self.receiving.claim.take(), state.channels.lane(route, self.peer));
        let message = claim
            .zip(lane)
            .and_then(|(claim, lane)| lane.queue.remove(lane.position(claim.sequence)?));
        state.channels.release(&mut state.links, self.peer, message);
    }
}

pub(super) fn grant(links: &mut Links, message: &mut Message, peer: usize, route: u64) {
    message.stage = Stage::Flowing;
    links.notify(peer, Kind::Grant, route, message.sequence, 0);
}
