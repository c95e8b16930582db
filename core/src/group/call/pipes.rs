//! A call's ordered *pipe* of bytes to and from each member.

use std::{
    io,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use rankwire_transport_api::{
    frame::{Header, Kind, OVERFLOWED},
    link::{Arrival, Link},
    span::Span,
};
use smallvec::SmallVec;

use super::{Call, Overflow};
use crate::{
    attempt::{Attempt, Step, count_work},
    communicator::pipes::Pipe,
    group::{
        Group, Outcome,
        sink::{Fill, Prefixed, Sink, Visit},
    },
    matching::message::Fragment,
    peer::locked::{BYTES_PER_CHECK_OUT, Locked},
};

/// Up to this length, a frame is copied out under its peer's lock, and worked on after that.
const COPIED_OUT: usize = 96;

/// How far a sender may run ahead, until the algorithm [sets](Call::set_max_in_flight) another bound.
pub const DEFAULT_WINDOW: usize = 1 << 20;

pub(super) struct Pipes {
    pub sequence: u64,
    pub window: u64,
    /// In order of member.
    pub cursors: SmallVec<[Cursor; 2]>,
    /// The peers whose links hold some of what was sent.
    pub held: Vec<usize>,
    pub overflow: Option<Arc<Overflow>>,
    /// Whether it may send without asking how far it runs ahead of its peers.
    pub skips_run_ahead_check: bool,
    pub runs_users_code: bool,
}

/// The positions in the two pipes between this rank and one member.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    pub member: usize,
    pub sent: u64,
    /// What the member is known to have taken.
    pub acked: u64,
    pub received: u64,
    /// What it has been told of `received`.
    pub reported: u64,
}

impl Call {
    /// Bounds what may wait in each pipe. Every member must set the same at the same point.
    pub fn set_max_in_flight(&mut self, bytes: usize) {
        self.pipes.window = bytes as u64;
        // Under a smaller window, a sender may already need the report that was not yet due.
        (0..self.pipes.cursors.len()).for_each(|index| self.pipes.advance(&self.group, index, 0));
    }

    /// Appends `bytes` to the pipe to `rank`.
    #[inline]
    pub fn send<'a>(&'a mut self, rank: usize, bytes: &'a [u8]) -> impl Future<Output = Outcome> {
        self.send_parts(rank, &[], bytes)
    }

    /// Appends a short `prefix` and `body` to the pipe to `rank`, in one frame if they fit.
    #[inline(always)]
    pub fn send_parts<'a>(
        &'a mut self,
        rank: usize,
        mut prefix: &'a [u8],
        mut body: &'a [u8],
    ) -> impl Future<Output = Outcome> {
        let (index, group, pipes) = (self.pipes.index_of(rank), &*self.group, &mut self.pipes);
        group.engine.wait(move |attempt| pipes.send(group, index, attempt, &mut prefix, &mut body))
    }

    /// Fills `destination` from the pipe from `rank`.
    #[inline]
    pub fn receive<'a>(
        &'a mut self,
        rank: usize,
        destination: &'a mut [u8],
    ) -> impl Future<Output = Outcome> {
        self.receive_to(rank, Fill { destination, filled: 0 })
    }

    /// Shows the next `len` bytes from `rank` to `visit` where they lie, each run with its offset.
    ///
    /// Runs hold whole elements of `element` bytes, and need not be aligned.
    #[inline]
    pub fn visit(
        &mut self,
        rank: usize,
        len: usize,
        element: usize,
        visit: impl FnMut(usize, Span<'_>),
    ) -> impl Future<Output = Outcome> {
        self.receive_to(rank, Visit { visit, len, element, visited: 0, partial: Vec::new() })
    }

    /// Like [`visit`](Self::visit), after a prefix. If that is not accepted, nothing more is taken.
    #[inline(always)]
    pub fn visit_after<const N: usize>(
        &mut self,
        rank: usize,
        accept: impl FnMut([u8; N]) -> bool,
        (len, element): (usize, usize),
        visit: impl FnMut(usize, Span<'_>),
    ) -> impl Future<Output = Outcome> {
        let body = Some(Visit { visit, len, element, visited: 0, partial: Vec::new() });
        self.receive_to(rank, Prefixed { prefix: [0; N], filled: 0, accept, body })
    }

    #[inline(always)]
    fn receive_to(&mut self, rank: usize, mut sink: impl Sink) -> impl Future<Output = Outcome> {
        let (index, group, pipes) = (self.pipes.index_of(rank), &*self.group, &mut self.pipes);
        group.engine.wait(move |attempt| pipes.receive(group, index, attempt, &mut sink))
    }
}

impl Pipes {
    #[inline(always)]
    pub fn index_of(&mut self, member: usize) -> usize {
        self.cursors.binary_search_by_key(&member, |cursor| cursor.member).unwrap_or_else(|index| {
            self.cursors.insert(index, Cursor { member, ..Cursor::default() });
            index
        })
    }

    #[inline]
    pub fn has_overflowed(&self) -> bool {
        self.overflow.as_deref().is_some_and(Overflow::is_set)
    }

    #[inline(always)]
    fn hear(&self, has_overflowed: bool) {
        self.overflow.iter().for_each(|overflow| overflow.note(has_overflowed));
    }

    /// The member's world rank, once it is a contact.
    #[inline(always)]
    pub fn contact(&self, group: &Group, index: usize) -> usize {
        #[cold]
        fn greet(group: &Group, member: usize) {
            group.communicator.with(|state| group.communicator.greet(state, group.members[member]));
            group.contacts[member / 64].fetch_or(1 << (member % 64), SeqCst);
        }
        let member = self.cursors[index].member;
        if group.contacts[member / 64].load(SeqCst) & 1 << (member % 64) == 0 {
            greet(group, member);
        }
        group.members[member]
    }

    #[inline]
    fn send(
        &mut self,
        group: &Group,
        index: usize,
        attempt: &mut Attempt<'_>,
        prefix: &mut &[u8],
        body: &mut &[u8],
    ) -> Step<Outcome> {
        let (len, sequence, communicator) =
            ((prefix.len() + body.len()) as u64, self.sequence, &*group.communicator);
        if len == 0 {
            return Step::Done(Ok(()));
        }
        if communicator.is_broken(sequence) {
            return self.block(group, index, attempt, |_| false);
        }
        let (rank, cursor) = (self.contact(group, index), &mut self.cursors[index]);
        if cursor.sent + len > cursor.acked.saturating_add(self.window) {
            cursor.acked = communicator.taken(sequence, rank);
        }
        let Cursor { sent, acked, received, .. } = *cursor;
        let room = acked.saturating_add(self.window).saturating_sub(sent);
        let may_send = room >= len.min(self.window / 4).max(prefix.len() as u64)
            && (self.skips_run_ahead_check
                || sent + received > 0
                || communicator.admit(sequence, rank, len as usize, attempt));
        let mut peer = group.engine.peers.lock(rank);
        if may_send {
            let news = if self.has_overflowed() { OVERFLOWED } else { 0 };
            let header = |more: usize| {
                Header::new(Kind::Pipe, group.id(), sequence, (sent + more as u64) | news)
            };
            if let Some(written) =
                peer.send(header, prefix, &body[..room.min(len) as usize - prefix.len()])
            {
                if peer.has_backlog() && !self.held.contains(&rank) {
                    self.held.push(rank);
                }
                count_work(written);
                self.cursors[index].sent += (prefix.len() + written) as u64;
                (*prefix, *body) = (&[], &body[written..]);
                return if body.is_empty() { Step::Done(Ok(())) } else { Step::Moved };
            }
            peer.wait_for_room(attempt);
        } else if group.engine.poll_and_dispatch(&mut peer, attempt) {
            return Step::Moved;
        }
        self.stall(group, index, peer, attempt, |pipe| !may_send && pipe.taken != acked)
    }

    #[inline]
    fn receive(
        &mut self,
        group: &Group,
        index: usize,
        attempt: &mut Attempt<'_>,
        sink: &mut impl Sink,
    ) -> Step<Outcome> {
        if sink.wanted() == 0 {
            return Step::Done(Ok(()));
        }
        let (rank, received, engine) =
            (self.contact(group, index), self.cursors[index].received, &*group.engine);
        let len = if group.communicator.has_unexpected_fragments()
            && let Some((fragment, has_overflowed)) =
                group.communicator.take_fragment(self.sequence, rank, received)
        {
            self.hear(has_overflowed);
            engine.peers.get(rank).note_interest();
            self.put_fragment(group, index, fragment, sink)
        } else {
            let (context, sequence) = (group.id(), self.sequence);
            let is_next = |it: &Arrival, received: u64| {
                (it.header.kind(), it.header.context, it.header.sequence())
                    == (Some(Kind::Pipe), context, sequence)
                    && it.header.offset().wrapping_add(it.consumed as u64) == received
            };
            let mut peer = engine.peers.lock(rank);
            let next =
                |it: &Arrival| is_next(it, received).then_some((it.remaining, it.header.value));
            let (remaining, value) = match peer.poll(attempt, next) {
                Ok(found) => found,
                Err(other) => return self.dispatch_polled(group, index, peer, other, attempt),
            };
            self.hear(value & OVERFLOWED != 0);
            // The next step, or the next call, mostly sends to the same peer.
            peer.prepare_to_send();
            let (wanted, mut small, mut fragment) = (sink.wanted(), [0; COPIED_OUT], None);
            let is_small = remaining.min(wanted) <= COPIED_OUT;
            let pulled = if is_small {
                peer.use_link(0, |link| link.read_into(&mut small[..remaining.min(wanted)]))
            } else if self.runs_users_code && !sink.only_copies() {
                peer.unlocked(|link| {
                    let Some(arrival) = link.peek()? else { return Ok(0) };
                    Fragment::take(link, &arrival).map(|it| fragment.insert(it).bytes.len())
                })
            } else {
                peer.unlocked(|link| self.pull(link, received, sink, is_next))
            };
            let len = match pulled.unwrap_or(Ok(0)) {
                Ok(len @ 1..) => len,
                other => {
                    return self.dispatch_polled(group, index, peer, other.map(|_| false), attempt);
                }
            };
            drop(peer);
            match fragment {
                Some(fragment) => self.put_fragment(group, index, fragment, sink),
                None if is_small => self.put_small(group, index, &small[..len], sink),
                None => len,
            }
        };
        self.advance(group, index, len);
        if sink.wanted() == 0 { Step::Done(Ok(())) } else { Step::Moved }
    }

    /// For a receive whose poll has shown nothing of its own.
    #[inline]
    fn dispatch_polled(
        &mut self,
        group: &Group,
        index: usize,
        mut peer: Locked<'_>,
        polled: io::Result<bool>,
        attempt: &Attempt<'_>,
    ) -> Step<Outcome> {
        if group.engine.dispatch_polled(&mut peer, polled, attempt) {
            return Step::Moved;
        }
        let received = self.cursors[index].received;
        self.stall(group, index, peer, attempt, |pipe| pipe.has(received))
    }

    /// Gives `sink` the frames at the head of the link, as long as they follow one another.
    #[inline]
    fn pull(
        &self,
        link: &mut dyn Link,
        received: u64,
        sink: &mut impl Sink,
        is_next: impl Fn(&Arrival, u64) -> bool,
    ) -> io::Result<usize> {
        let mut len = 0;
        loop {
            let more = sink.pull(link)?;
            len += more;
            if more == 0
                || sink.wanted() == 0
                || len >= BYTES_PER_CHECK_OUT.min(self.window as usize / 4)
            {
                return Ok(len);
            }
            match link.peek()? {
                Some(next) if is_next(&next, received + len as u64) => {
                    self.hear(next.header.value & OVERFLOWED != 0)
                }
                _ => return Ok(len),
            }
        }
    }

    /// Returns how much `sink` has taken. The rest waits among the unexpected fragments.
    #[inline(always)]
    fn put_small(&self, group: &Group, index: usize, bytes: &[u8], sink: &mut impl Sink) -> usize {
        let len = sink.put(bytes.into());
        if len < bytes.len() {
            let offset = self.cursors[index].received;
            self.keep(group, index, Fragment { offset, bytes: bytes.to_vec() });
        }
        len
    }

    fn put_fragment(
        &self,
        group: &Group,
        index: usize,
        fragment: Fragment,
        sink: &mut impl Sink,
    ) -> usize {
        let received = self.cursors[index].received;
        let unread = Span::from(&fragment.bytes[..]).skip((received - fragment.offset) as usize);
        let len = sink.put(unread.take(sink.wanted()));
        if fragment.end() > received + len as u64 {
            self.keep(group, index, fragment);
        } else {
            group.communicator.recycle(fragment.bytes);
        }
        len
    }

    #[cold]
    fn keep(&self, group: &Group, index: usize, fragment: Fragment) {
        let peer = group.members[self.cursors[index].member];
        group.communicator.store_fragment(self.sequence, peer, fragment, false);
    }

    #[inline]
    fn advance(&mut self, group: &Group, index: usize, len: usize) {
        count_work(len);
        let cursor = &mut self.cursors[index];
        cursor.received += len as u64;
        if cursor.received - cursor.reported >= self.window / 4 {
            cursor.reported = cursor.received;
            let mut peer = group.engine.peers.lock(group.members[cursor.member]);
            peer.matching.out.notify(Kind::Taken, group.id(), self.sequence, cursor.received);
            drop(peer);
            group.communicator.note_progress(self.sequence);
        }
    }

    /// Nothing has moved. A wait that has only just begun needs no lock of the group.
    #[inline]
    pub fn stall(
        &mut self,
        group: &Group,
        index: usize,
        peer: Locked<'_>,
        attempt: &Attempt<'_>,
        can_go_on: impl FnOnce(&Pipe) -> bool,
    ) -> Step<Outcome> {
        let is_brief = !attempt.is_impatient() && peer.connection.gone().is_none();
        drop(peer);
        if !self.held.is_empty() {
            self.held.retain(|&rank| !group.engine.peers.lock(rank).flush());
        }
        if is_brief && !group.communicator.is_broken(self.sequence) {
            Step::Blocked
        } else {
            self.block(group, index, attempt, can_go_on)
        }
    }

    #[inline(never)]
    fn block(
        &mut self,
        group: &Group,
        index: usize,
        attempt: &Attempt<'_>,
        can_go_on: impl FnOnce(&Pipe) -> bool,
    ) -> Step<Outcome> {
        if attempt.waker.is_some() {
            self.hand_backlogs_over(group);
        }
        let Cursor { member, sent, received, .. } = self.cursors[index];
        let blocked_on = (group.members[member], sent + received);
        match group.communicator.block(self.sequence, blocked_on, attempt, can_go_on) {
            Ok(step) => step.or_fail(|| None),
            Err(cause) => Step::Done(Err(cause.into())),
        }
    }

    pub fn hand_backlogs_over(&mut self, group: &Group) {
        self.held.drain(..).for_each(|rank| group.engine.peers.lock(rank).hand_backlog_over());
    }
}
