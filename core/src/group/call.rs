//! One collective in progress: a pipe to and from each member, and their memory.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use smallvec::SmallVec;

use super::{
    Group, Site,
    cursor::{Cursor, Pipes},
    sink::{Fill, Prefixed, Sink, Visit},
};
use crate::{
    engine::{ledger::Break, parked::Key, survey::Activity, waiter::Step},
    error::{Cause, Error, ErrorKind, Result},
    frame::Loan,
    link::PeerMemory,
    span::Span,
    verified,
};

/// How a step of a collective ends. The box keeps success in registers.
pub type Outcome<T = ()> = Result<T, Box<Cause>>;

/// How far a sender may run ahead, until the algorithm [sets](Call::set_window) another bound.
pub const DEFAULT_WINDOW: usize = 1 << 20;

/// Whether a reduction has overflowed, as far as this rank knows.
///
/// Every frame of the call tells it. A result comes to a rank behind a frame that was sent after it
/// was computed, so whoever gets a wrong one knows, at the cost of no message.
#[derive(Default)]
pub struct Overflow(AtomicBool);

impl Overflow {
    /// Sets it, if the reduction `has_overflowed`.
    #[inline]
    pub fn note(&self, has_overflowed: bool) {
        if has_overflowed {
            self.0.store(true, Relaxed);
        }
    }

    #[inline]
    pub(super) fn is_set(&self) -> bool {
        self.0.load(Relaxed)
    }
}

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
    overflow: Option<Arc<Overflow>>,
    ended: bool,
    start: Option<Instant>,
}

impl Call {
    /// Takes the next place in the group's order.
    #[inline(always)]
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
            overflow: None,
            ended: false,
            start,
        })
    }

    /// Finishes the call with the algorithm's outcome. A failure breaks the group, and an overflow
    /// does not.
    #[inline(always)]
    pub fn end<T>(&mut self, outcome: Outcome<T>) -> Result<T> {
        self.ended = true;
        if let Err(cause) = &outcome {
            self.break_group(Cause::clone(cause));
        }
        self.group.engine.lock().end_call(self.group.route, self.sequence);
        self.group.engine.record(self.start, self.group.route, self.operation, self.site);
        match outcome {
            Ok(_) if self.overflow.as_deref().is_some_and(Overflow::is_set) => {
                Err(self.overflowed())
            }
            outcome => {
                outcome.map_err(|cause| failure(&self.group, self.operation, self.site, *cause))
            }
        }
    }

    #[cold]
    fn overflowed(&self) -> Error {
        let message = "a result, or a partial result, does not fit the integer type. \
            Use a wider type, or `WrappingSum` or `WrappingProd` for modular arithmetic";
        let cause = Cause { kind: ErrorKind::Overflow, origin: None, message: message.into() };
        failure(&self.group, self.operation, self.site, cause)
    }

    /// Where to note an overflow. Every member must ask before it sends or receives.
    #[inline]
    pub fn overflow(&mut self) -> Arc<Overflow> {
        self.overflow.get_or_insert_default().clone()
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
                overflow: None,
            };
            pipes.advance(&mut self.group.engine.lock(), 0);
        }
    }

    #[inline(always)]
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
            Pipes {
                group: self.group.route,
                sequence,
                window,
                cursor: &mut self.cursors[index],
                overflow: self.overflow.as_deref(),
            },
        )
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
    pub async fn lend(&mut self, rank: usize, bytes: &[u8]) -> Outcome<Loan> {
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
    pub fn misread_by(&self, rank: usize, offset: usize) -> Box<Cause> {
        let (engine, reader) = (&self.group.engine, self.group.members[rank]);
        verified::misread(&engine.lock().links, reader, engine.rank(), offset).into()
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
        self.break_group(cause);
        group.engine.lock().end_call(group.route, self.sequence);
    }

    #[cold]
    fn break_group(&self, cause: Cause) {
        self.group.engine.lock().break_group(Break {
            group: self.group.route,
            from: self.sequence,
            cause,
        });
    }
}

#[cold]
pub(super) fn failure(group: &Group, operation: &str, site: Site, mut cause: Cause) -> Error {
    let rank = group.engine.rank();
    cause.message = format!("{operation} at {site} failed on rank {rank}: {}", cause.message);
    group.error(cause)
}
