//! One collective in progress: a pipe to and from each member, and their memory.

use std::{io, sync::Arc, time::Instant};

use smallvec::SmallVec;

use super::{
    Group, Site,
    sink::{Fill, Sink, Visit},
    table::closed_here,
};
use crate::{
    engine::{
        State,
        parked::Key,
        survey::Activity,
        waiter::{Patience, Step},
    },
    error::{Cause, Error, ErrorKind, Result},
    frame::{Header, Kind, Loan},
    link::PeerMemory,
    span::Span,
    verified,
};

/// How far a sender may run ahead, until the algorithm [sets](Call::set_window) another bound.
pub const DEFAULT_WINDOW: usize = 1 << 20;

/// A collective that has its place in its group's order.
///
/// Sends complete once the link has the bytes. So an algorithm is straight-line code, and is free
/// of deadlock if no pipe ever needs to hold more than half the window. Dropping a call that has
/// not [ended](Self::end) breaks the group.
pub struct Call {
    group: Arc<Group>,
    operation: &'static str,
    site: Site,
    sequence: u64,
    window: u64,
    /// In order of peer.
    cursors: SmallVec<[Cursor; 2]>,
    ended: bool,
    start: Option<Instant>,
}

/// The positions in the two pipes between this rank and one peer.
#[derive(Clone, Copy, Default)]
struct Cursor {
    /// A world rank.
    peer: usize,
    sent: u64,
    /// What the peer is known to have taken.
    taken: u64,
    received: u64,
    /// What the peer has been told of `received`.
    reported: u64,
}

/// What an attempt needs of a call.
struct Pipes<'a> {
    group: u64,
    sequence: u64,
    window: u64,
    cursor: &'a mut Cursor,
}

impl Call {
    /// Takes the next place in the group's order.
    #[inline]
    pub fn begin(group: &Arc<Group>, operation: &'static str, site: Site) -> Result<Self> {
        let start = group.engine.stopwatch();
        let begun = group.engine.lock().begin_call(group.route, Activity::new(operation, site));
        let sequence = begun.map_err(|cause| failure(group, operation, site, cause))?;
        let (window, cursors) = (DEFAULT_WINDOW as u64, SmallVec::new());
        Ok(Self {
            group: group.clone(),
            operation,
            site,
            sequence,
            window,
            cursors,
            ended: false,
            start,
        })
    }

    /// Finishes the call with the algorithm's outcome. A failure breaks the group.
    #[inline]
    pub fn end<T>(&mut self, outcome: Result<T, Cause>) -> Result<T> {
        self.ended = true;
        let cause = outcome.as_ref().err().cloned();
        self.group.engine.lock().end_call(self.group.route, self.sequence, cause);
        self.group.engine.record(self.start, self.group.route, self.operation, self.site);
        outcome.map_err(|cause| failure(&self.group, self.operation, self.site, cause))
    }

    /// The group.
    #[inline]
    pub fn group(&self) -> &Arc<Group> {
        &self.group
    }

    /// This rank's number in the group.
    #[inline]
    pub fn rank(&self) -> usize {
        self.group.rank()
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.group.size()
    }

    /// Where the program made the call.
    pub fn site(&self) -> Site {
        self.site
    }

    /// The call's place in the group's order, from 0.
    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    /// Bounds what may wait in each pipe. Every member must set the same at the same point.
    pub fn set_window(&mut self, bytes: usize) {
        self.window = bytes as u64;
        // Under a smaller window, a sender may already need the report that was not yet due.
        for cursor in &mut self.cursors {
            let mut pipes = Pipes {
                group: self.group.route,
                sequence: self.sequence,
                window: self.window,
                cursor,
            };
            pipes.advance(&mut self.group.engine.lock(), 0);
        }
    }

    #[inline]
    fn pipes(&mut self, rank: usize) -> (&Group, Pipes<'_>) {
        let peer = self.group.members[rank];
        let found = self.cursors.binary_search_by_key(&peer, |cursor| cursor.peer);
        let index = found.unwrap_or_else(|index| {
            self.cursors.insert(index, Cursor { peer, ..Cursor::default() });
            index
        });
        let Self { sequence, window, .. } = *self;
        (
            &self.group,
            Pipes { group: self.group.route, sequence, window, cursor: &mut self.cursors[index] },
        )
    }

    /// Appends `bytes` to the pipe to `rank`.
    #[inline]
    pub fn send<'a>(
        &'a mut self,
        rank: usize,
        bytes: &'a [u8],
    ) -> impl Future<Output = Result<(), Cause>> {
        self.send_parts(rank, &[], bytes)
    }

    /// Appends a short `prefix` and `body` to the pipe to `rank`, in one frame if they fit.
    #[inline]
    pub fn send_parts<'a>(
        &'a mut self,
        rank: usize,
        mut prefix: &'a [u8],
        mut body: &'a [u8],
    ) -> impl Future<Output = Result<(), Cause>> {
        let (group, mut pipes) = self.pipes(rank);
        group
            .engine
            .wait(move |state, patience| pipes.send(state, patience, &mut prefix, &mut body))
    }

    /// Fills `destination` from the pipe from `rank`.
    #[inline]
    pub fn receive<'a>(
        &'a mut self,
        rank: usize,
        destination: &'a mut [u8],
    ) -> impl Future<Output = Result<(), Cause>> {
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
    ) -> impl Future<Output = Result<(), Cause>> {
        self.receive_to(rank, Visit { visit, len, element, visited: 0, partial: Vec::new() })
    }

    #[inline]
    fn receive_to(
        &mut self,
        rank: usize,
        mut sink: impl Sink,
    ) -> impl Future<Output = Result<(), Cause>> {
        let (group, mut pipes) = self.pipes(rank);
        group.engine.wait(move |state, patience| pipes.receive(state, patience, &mut sink))
    }

    /// Counts `bytes` of work done outside the pipes, and lets other tasks run if that is due.
    pub fn pause(&self, bytes: usize) -> impl Future<Output = ()> {
        let mut state = self.group.engine.lock();
        state.count_work(bytes);
        if let Some(table) = state.groups.get(self.group.route) {
            table.note_progress(self.sequence);
        }
        drop(state);
        self.group.engine.wait(|_, _| Step::Done(()))
    }

    /// Tells how `rank` can read `bytes` in place. The loan is [`Loan::NONE`] if it cannot.
    pub async fn lend(&mut self, rank: usize, bytes: &[u8]) -> Result<Loan, Cause> {
        let (group, pipes) = self.pipes(rank);
        let peer = pipes.cursor.peer;
        let lending = group.engine.wait(|state, _| {
            state.links.connect(peer);
            match state.links.link(peer) {
                Some(link) => Step::Done(Ok(link.lend(bytes))),
                None => pipes.blocked(state, Key::Room { peer }),
            }
        });
        lending.await
    }

    /// Counts bytes that were read from the memory of `rank`.
    pub fn count_read(&self, rank: usize, len: usize) {
        self.group.engine.lock().links.count_read(self.group.members[rank], len);
    }

    /// Says that the chunk at `offset` of a loan to `rank` did not have its checksum there.
    pub fn misread_by(&self, rank: usize, offset: usize) -> Cause {
        let (engine, reader) = (&self.group.engine, self.group.members[rank]);
        verified::misread(&engine.lock().links, reader, engine.rank(), offset)
    }

    /// Opens the `len` bytes that `rank` lent.
    ///
    /// What is read counts only once `rank` has sent something that it sends after the reads.
    pub fn borrow(&self, rank: usize, loan: Loan, len: usize) -> io::Result<Box<dyn PeerMemory>> {
        match self.group.engine.lock().links.link(self.group.members[rank]) {
            Some(link) if loan != Loan::NONE => link.borrow(loan, len),
            _ => Err(io::ErrorKind::Unsupported.into()),
        }
    }
}

impl Drop for Call {
    #[inline]
    fn drop(&mut self) {
        if !self.ended {
            self.cancel();
        }
    }
}

impl Call {
    #[cold]
    fn cancel(&mut self) {
        let Self { group, operation, site, .. } = &*self;
        let who = group.describe(group.rank());
        let message = format!(
            "{who} dropped its {operation} at {site} before it finished, which breaks the group. \
             Await every collective to its end"
        );
        let cause = Cause::new(ErrorKind::Cancelled, group.engine.rank(), message);
        group.engine.lock().end_call(group.route, self.sequence, Some(cause));
    }
}

#[cold]
pub(super) fn failure(group: &Group, operation: &str, site: Site, mut cause: Cause) -> Error {
    let rank = group.engine.rank();
    cause.message = format!("{operation} at {site} failed on rank {rank}: {}", cause.message);
    group.error(cause)
}

impl Pipes<'_> {
    #[inline]
    fn key(&self) -> Key {
        Key::Call { group: self.group, sequence: self.sequence }
    }

    #[inline]
    fn send(
        &mut self,
        state: &mut State,
        patience: Patience,
        prefix: &mut &[u8],
        body: &mut &[u8],
    ) -> Step<Result<(), Cause>> {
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
        if sent + len > self.cursor.taken + self.window {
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
        let header = Header::new(Kind::Pipe, group, sequence, sent);
        let Some(taken) = state.links.send(peer, header, prefix, allowed) else {
            return self.blocked(state, Key::Room { peer });
        };
        state.count_work(taken);
        self.cursor.sent += (prefix.len() + taken) as u64;
        (*prefix, *body) = (&[], &body[taken..]);
        if body.is_empty() { Step::Done(Ok(())) } else { Step::Moved }
    }

    #[inline]
    fn receive(
        &mut self,
        state: &mut State,
        patience: Patience,
        sink: &mut impl Sink,
    ) -> Step<Result<(), Cause>> {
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
            let bytes = bytes.take(sink.wanted());
            let len = bytes.len();
            sink.put(bytes);
            pipe.pieces.pop_front_if(|piece| piece.end() <= received + len as u64);
            len
        } else {
            table.greet(&mut state.links, group, peer);
            let Some(link) = state.links.attend(peer) else {
                return self.blocked(state, self.key());
            };
            let pulled = match link.peek() {
                Ok(Some(arrival))
                    if arrival.header
                        == Header::new(
                            Kind::Pipe,
                            group,
                            sequence,
                            received.wrapping_sub(arrival.consumed as u64),
                        ) =>
                {
                    sink.pull(link)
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

    #[inline]
    fn advance(&mut self, state: &mut State, len: usize) {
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
    fn blocked<T>(&self, state: &mut State, key: Key) -> Step<Result<T, Cause>> {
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
        Step::Done(Err(cause))
    }
}
