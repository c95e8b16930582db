//! One attempt to move a collective's bytes to or from one peer.

use super::{Outcome, Overflow, sink::Sink, table::closed_here};
use crate::{
    engine::{
        State,
        parked::Key,
        waiter::{Patience, Step},
    },
    error::{Cause, ErrorKind},
    frame::{Header, Kind, OVERFLOWED},
    span::Span,
};

/// The positions in the two pipes between this rank and one peer.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    /// A world rank.
    pub peer: usize,
    pub sent: u64,
    /// What the peer is known to have taken.
    pub taken: u64,
    pub received: u64,
    /// What the peer has been told of `received`.
    pub reported: u64,
}

/// What an attempt needs of a call.
pub(super) struct Pipes<'a> {
    pub group: u64,
    pub sequence: u64,
    pub window: u64,
    pub cursor: &'a mut Cursor,
    pub overflow: Option<&'a Overflow>,
}

impl Pipes<'_> {
    #[inline]
    fn key(&self) -> Key {
        Key::Call { group: self.group, sequence: self.sequence }
    }

    #[inline]
    pub fn send(
        &mut self,
        state: &mut State,
        patience: Patience,
        prefix: &mut &[u8],
        body: &mut &[u8],
    ) -> Step<Outcome> {
        if prefix.is_empty() && body.is_empty() {
            return Step::Done(Ok(()));
        }
        let Self { group, sequence, .. } = *self;
        let Cursor { peer, sent, .. } = *self.cursor;
        let Some(table) = state.groups.get(group).filter(|table| table.failure(sequence).is_none())
        else {
            return self.blocked(state, self.key());
        };
        table.greet(&mut state.links, group, peer);

        let len = (prefix.len() + body.len()) as u64;
        if sent + len > self.cursor.taken.saturating_add(self.window) {
            let taken = table.pipes.get(&(sequence, peer)).map_or(0, |pipe| pipe.taken);
            if std::mem::replace(&mut self.cursor.taken, taken) != taken {
                table.note_progress(sequence);
            }
        }
        let room = (self.cursor.taken.saturating_add(self.window)).saturating_sub(sent);
        if room < len.min(self.window / 4).max(prefix.len() as u64) {
            return if state.attend(peer, patience) {
                Step::Moved
            } else {
                self.blocked(state, self.key())
            };
        }
        let allowed = &body[..(room.min(len) as usize) - prefix.len()];
        let news = if self.overflow.is_some_and(Overflow::is_set) { OVERFLOWED } else { 0 };
        let header = Header::new(Kind::Pipe, group, sequence, sent | news);
        let Some(taken) = state.links.send(peer, header, prefix, allowed) else {
            return self.blocked(state, Key::Room { peer });
        };
        state.count_work(taken);
        self.cursor.sent += (prefix.len() + taken) as u64;
        (*prefix, *body) = (&[], &body[taken..]);
        if body.is_empty() { Step::Done(Ok(())) } else { Step::Moved }
    }

    #[inline]
    pub fn receive(
        &mut self,
        state: &mut State,
        patience: Patience,
        sink: &mut impl Sink,
    ) -> Step<Outcome> {
        if sink.wanted() == 0 {
            return Step::Done(Ok(()));
        }
        let Self { group, sequence, .. } = *self;
        let Cursor { peer, received, .. } = *self.cursor;
        let Some(table) = state.groups.get(group) else { return self.blocked(state, self.key()) };

        let len = if let Some(pipe) = table.pipes.get_mut(&(sequence, peer))
            && let Some(piece) = pipe.pieces.front().filter(|piece| piece.offset <= received)
        {
            let bytes = Span::from(&piece.bytes[..]).skip((received - piece.offset) as usize);
            let len = sink.put(bytes.take(sink.wanted()));
            pipe.pieces.pop_front_if(|piece| piece.end() <= received + len as u64);
            self.hear(pipe.has_overflowed);
            state.links.note_interest(peer);
            len
        } else {
            table.greet(&mut state.links, group, peer);
            let tries = state.links.tries;
            let Some(link) = state.links.attend(peer) else {
                return self.blocked(state, self.key());
            };
            let pulled = match link.peek_soon(tries) {
                Ok(Some(arrival))
                    if arrival.header.without(OVERFLOWED)
                        == Header::new(
                            Kind::Pipe,
                            group,
                            sequence,
                            received.wrapping_sub(arrival.consumed as u64),
                        ) =>
                {
                    self.hear(arrival.header.value & OVERFLOWED != 0);
                    let pulled = sink.pull(link);
                    // The next step, or the next call, mostly sends to the same peer.
                    link.prepare_to_send();
                    pulled
                }
                other => {
                    let moved = state.pass_on(peer, other, patience);
                    return if moved { Step::Moved } else { self.blocked(state, self.key()) };
                }
            };
            match pulled {
                Ok(0) => return self.blocked(state, self.key()),
                Ok(len) => len,
                Err(error) => {
                    state.fail_link(peer, &error);
                    return Step::Moved;
                }
            }
        };
        self.advance(state, len);
        if sink.wanted() == 0 { Step::Done(Ok(())) } else { Step::Moved }
    }

    #[inline(always)]
    fn hear(&self, has_overflowed: bool) {
        if let Some(overflow) = self.overflow {
            overflow.note(has_overflowed);
        }
    }

    #[inline]
    pub fn advance(&mut self, state: &mut State, len: usize) {
        state.count_work(len);
        let cursor = &mut *self.cursor;
        cursor.received += len as u64;
        if cursor.received - cursor.reported >= self.window / 4 {
            cursor.reported = cursor.received;
            state.links.notify(
                cursor.peer,
                Kind::Taken,
                self.group,
                self.sequence,
                cursor.received,
            );
            if let Some(table) = state.groups.get(self.group) {
                table.note_progress(self.sequence);
            }
        }
    }

    /// Waits for `key`, unless the wait can never end.
    #[inline]
    pub fn blocked<T>(&self, state: &mut State, key: Key) -> Step<Outcome<T>> {
        let (peer, links) = (self.cursor.peer, &state.links);
        let cause = match state.groups.get(self.group) {
            None => closed_here(links),
            Some(table) => match table.failure(self.sequence).or_else(|| links.gone(peer)) {
                Some(cause) => cause.clone(),
                None if table.has_left(peer, self.sequence) => {
                    let message = format!(
                        "{} closed the group without making this call. \
                         Every rank must make the same collective calls",
                        links.roster.describe(peer)
                    );
                    Cause::new(ErrorKind::Closed, peer, message)
                }
                None => {
                    if let Some(index) = table.position(self.sequence) {
                        table.unfinished[index]
                            .note_blocked(peer, self.cursor.sent + self.cursor.received);
                    }
                    return Step::Blocked(key);
                }
            },
        };
        Step::Done(Err(cause.into()))
    }
}
