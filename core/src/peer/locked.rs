//! A peer while it is locked: sending, peeking, and who reads its link.

use std::{
    io, iter, mem,
    ops::{Deref, DerefMut},
    sync::atomic::Ordering::{Relaxed, SeqCst},
    task::Waker,
};

use rankwire_codec as codec;
use rankwire_transport_api::{
    frame::{Header, WHOLE_FRAME},
    link::{Arrival, Link, Sent},
};

use super::{
    Peer, PeerState, Peers,
    connection::{Connection, Interest, Status},
};
use crate::{attempt::Attempt, chores::Chore, route::Route, sync::BriefGuard};

/// A link whose peeks cost less than this needs no system call for a small frame, except to wake its reader.
const QUICK_NANOS: u32 = 50;
/// One spin on an empty link.
const SPIN_NANOS: u32 = 25;
/// What moves in one check-out at most, so that protocol frames and other threads get a turn.
pub(crate) const BYTES_PER_CHECK_OUT: usize = 256 << 10;

/// Dropping it sends the protocol frames that were posted, and then wakes the tasks that can go on.
pub(crate) struct Locked<'a> {
    peers: &'a Peers,
    peer: &'a Peer,
    /// `None` only within a method.
    state: Option<BriefGuard<'a, PeerState>>,
    has_woken: bool,
}

/// Brings the link back, also after a panic.
struct CheckedOut<'a, 'b>(&'b mut Locked<'a>, Option<Box<dyn Link>>);

impl<'a> Locked<'a> {
    #[inline(always)]
    pub(super) fn new(peers: &'a Peers, peer: &'a Peer, state: BriefGuard<'a, PeerState>) -> Self {
        Self { peers, peer, state: Some(state), has_woken: false }
    }

    /// The peer's world rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.peer.rank
    }

    /// Runs `work` on the link without the lock. Any state but the link's may change meanwhile.
    ///
    /// No other thread handles a frame from this peer until it returns. `None` if there is no link.
    #[inline]
    pub fn unlocked<T>(&mut self, work: impl FnOnce(&mut dyn Link) -> T) -> Option<T> {
        let link = self.connection.link.take()?;
        self.unlock();
        Some(work(CheckedOut(self, Some(link)).1.as_deref_mut()?))
    }

    /// Runs `work`, which moves so many `bytes`, under the lock if it is brief.
    #[inline(always)]
    pub fn use_link<T>(
        &mut self,
        bytes: usize,
        work: impl FnOnce(&mut dyn Link) -> T,
    ) -> Option<T> {
        if bytes <= WHOLE_FRAME && self.connection.is_quick {
            Some(work(self.connection.link.as_deref_mut()?))
        } else {
            self.unlocked(work)
        }
    }

    /// Sends `prefix` and as much of `body` as there is room for. Returns how much that was.
    ///
    /// `header` makes each frame's header from the number of bytes before it.
    #[inline(always)]
    pub fn send(
        &mut self,
        header: impl Fn(usize) -> Header,
        prefix: &[u8],
        body: &[u8],
    ) -> Option<usize> {
        if !self.matching.out.frames.is_empty() && !self.flush() {
            return None;
        }
        let sent = self.use_link(
            prefix.len() + body.len(),
            #[inline(always)]
            |link| {
                let (mut len, mut is_holding) = taken(link.send(header(0), prefix, body))?;
                while len < body.len().min(BYTES_PER_CHECK_OUT)
                    && !is_holding
                    && let Some((more, holds)) =
                        taken(link.send(header(prefix.len() + len), &[], &body[len..]))
                {
                    (len, is_holding) = (len + more, holds);
                }
                Some((len, is_holding))
            },
        )?;
        self.connection.is_full = sent.is_none();
        let (len, is_holding) = sent?;
        self.connection.bytes_sent += len as u64;
        self.connection.is_holding |= is_holding;
        if is_holding {
            self.watch();
        }
        if !self.connection.room_waiters.is_empty() {
            self.wake_for_room(1);
            self.connection.woken_by_tick = 0;
        }
        Some(len)
    }

    /// Hints that a small frame will be sent in a moment.
    #[inline]
    pub fn prepare_to_send(&mut self) {
        self.connection.link.iter_mut().for_each(|link| link.prepare_to_send());
    }

    /// For a sender that has found no link, or no room in it.
    pub fn wait_for_room(&mut self, attempt: &mut Attempt<'_>) {
        self.connect();
        if let Some(waker) = attempt.waker.filter(|_| self.connection.gone().is_none()) {
            let ticket = self.matching.new_number();
            self.connection.room_waiters.push(ticket, waker.clone());
            self.connection.woken_by_tick = 0;
            attempt.room = Some((self.rank(), ticket));
            self.arm(Interest::FramesOrRoom);
        }
    }

    fn wake_for_room(&mut self, count: usize) {
        let PeerState { connection, matching } = &mut **self;
        matching.out.wake(iter::from_fn(|| connection.room_waiters.pop()).take(count));
        if !connection.room_waiters.is_empty() {
            self.watch();
        }
    }

    /// Whether something waits for a [flush](Self::flush).
    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.connection.is_holding || !self.matching.out.frames.is_empty()
    }

    /// Returns whether everything went.
    pub fn flush(&mut self) -> bool {
        while self.connection.has_link()
            && let Some((header, payload)) = self.matching.out.frames.pop_front()
        {
            let Some((_, is_holding)) = self
                .use_link(payload.len(), |link| link.send(header, &payload, &[]))
                .and_then(taken)
            else {
                if self.connection.is_up() {
                    self.matching.out.frames.push_front((header, payload));
                }
                return false;
            };
            self.connection.is_holding |= is_holding;
        }
        if self.connection.is_holding
            && let Some(is_empty) = self.unlocked(|link| link.flush())
        {
            self.connection.is_holding = !is_empty;
        }
        !self.has_backlog()
    }

    /// Leaves what the link still holds to the progress thread, because a sender is done polling.
    #[inline]
    pub fn hand_backlog_over(&mut self) {
        if self.has_backlog() && !self.flush() {
            self.arm(Interest::FramesOrRoom);
        }
    }

    /// Shows a waiter the frame at the head, of which `ours` picks what it needs. This dials if there is no link yet.
    ///
    /// The frame is not returned, since copying what was just written stalls the processor. The error is
    /// for `dispatch_polled`: whether there is a frame for somebody else, or the link's failure.
    #[inline(always)]
    pub fn poll<T>(
        &mut self,
        attempt: &mut Attempt<'_>,
        ours: impl FnOnce(&Arrival) -> Option<T>,
    ) -> Result<T, io::Result<bool>> {
        self.connect();
        if self.has_backlog() {
            self.flush();
        }
        let tries = attempt.tries;
        attempt.spent_nanos =
            attempt.spent_nanos.saturating_add(self.connection.peek_nanos.max(tries * SPIN_NANOS));
        let (mut found, mut is_empty, mut failure) = (None, true, None);
        self.use_link(
            0,
            #[inline(always)]
            |link| match link.peek_soon(tries) {
                Ok(None) => {}
                Ok(Some(ref arrival)) => (found, is_empty) = (ours(arrival), false),
                Err(error) => failure = Some(error),
            },
        );
        self.peer.note_interest();
        self.connection.is_polled = true;
        found.ok_or(failure.map_or(Ok(!is_empty), Err))
    }

    /// The frame at the head, for anybody else.
    pub fn peek(&mut self) -> io::Result<Option<Arrival>> {
        self.use_link(0, |link| link.peek()).unwrap_or(Ok(None))
    }

    #[inline]
    pub fn connect(&mut self) {
        if matches!(self.connection.status, Status::Idle) && !self.peers.is_leaving.load(SeqCst) {
            self.connection.status = Status::Dialing;
            self.peers.chores.push(Chore::Dial(self.rank()));
        }
    }

    pub fn install(&mut self, link: Box<dyn Link>, route: Route) {
        let is_verified = self.peers.roster.verify;
        let connection = &mut self.connection;
        connection.peek_nanos = link.peek_nanos();
        // A peek that checks a sum reads the whole frame.
        connection.is_quick = connection.peek_nanos < QUICK_NANOS && !is_verified;
        (connection.status, connection.link, connection.route) =
            (Status::Up, Some(link), Some(Box::new(route)));
        self.matching.top_up();
        self.arm(Interest::Frames);
    }

    /// The choice of transport, and what carries the link now.
    pub fn route(&mut self) -> Option<Route> {
        if let Some(rails) = self
            .unlocked(|link| link.rails())
            .filter(|it| !it.is_empty() || self.connection.renewal.is_none())
        {
            self.connection.route.as_mut()?.1 = rails;
        }
        self.connection.route.as_deref().cloned()
    }

    /// Has the link armed as the lock is released, or by whoever has checked it out.
    fn arm(&mut self, interest: Interest) {
        self.connection.must_arm = self.connection.must_arm.max(Some(interest));
        self.matching.out.is_due = true;
    }

    /// For a task that parks, or for the progress thread when it finds that nobody polls.
    pub fn leave_to_progress_thread(&mut self) {
        self.peer.polled_by.store(0, Relaxed);
        self.arm(if self.has_backlog() { Interest::FramesOrRoom } else { Interest::Frames });
    }

    /// Has the progress thread look in at each tick.
    pub fn watch(&mut self) {
        if !mem::replace(&mut self.connection.is_watched, true) {
            let mut watched = self.peers.watched.lock();
            watched.push(self.peer.rank);
            if watched.len() == 1 {
                self.peers.chores.push(Chore::Tick);
            }
        }
    }

    /// The link has woken the progress thread.
    pub fn on_alarm(&mut self) {
        if self.connection.armed.take() == Some(Interest::FramesOrRoom) {
            self.wake_for_room(1);
        }
        self.connection.must_disarm = self.use_link(0, |link| link.disarm()).is_none();
        if !self.flush() {
            self.arm(Interest::FramesOrRoom);
        }
    }

    /// Notes that a task which waits on this link has been woken.
    pub fn note_woken(&mut self) {
        self.has_woken = true;
    }

    /// Whether a task polls the link, or is about to.
    pub fn is_wanted(&self) -> bool {
        self.has_woken
            || !self.matching.out.woken.is_empty()
            || self.peer.polled_by.load(Relaxed) != 0
            || !self.connection.has_link()
    }

    /// Begins a tick. Returns whether a task has used the link since the last.
    pub fn begin_tick(&mut self) -> bool {
        // Those that were woken for room may have been dropped, or may not be polled.
        if !self.is_armed_for(Interest::FramesOrRoom) {
            self.connection.woken_by_tick = (2 * self.connection.woken_by_tick).clamp(1, 1 << 20);
            self.wake_for_room(self.connection.woken_by_tick);
        }
        self.flush();
        self.peer.polled_by.swap(0, Relaxed) != 0 || !self.connection.has_link()
    }

    /// Stops watching, unless something may still need a tick.
    pub fn end_tick(&mut self) {
        let needs_room = self.has_backlog() || !self.connection.room_waiters.is_empty();
        let is_covered =
            self.is_armed_for(if needs_room { Interest::FramesOrRoom } else { Interest::Frames });
        if !self.connection.is_up() || is_covered && !self.matching.has_requests() {
            (self.connection.is_watched, self.matching.out.wants_tick) = (false, false);
            self.peers.watched.lock().retain(|&rank| rank != self.peer.rank);
        }
    }

    fn is_armed_for(&self, interest: Interest) -> bool {
        self.connection.armed.max(self.connection.must_arm) >= Some(interest)
    }

    #[inline(always)]
    fn unlock(&mut self) {
        if self.matching.out.woken.is_empty() {
            self.state = None;
        } else {
            let woken = mem::take(&mut self.matching.out.woken);
            (self.state, self.has_woken) = (None, true);
            woken.into_iter().for_each(Waker::wake);
        }
    }

    /// Carries out what the changes under the lock have asked for, and releases it.
    #[inline(never)]
    fn settle(&mut self) {
        if !self.matching.out.frames.is_empty() {
            self.connect();
        }
        let mut is_full = false;
        // Each step may release the lock, and so let another thread ask for more.
        while self.connection.has_link() {
            if !is_full && !self.matching.out.frames.is_empty() {
                is_full = !self.flush();
                if is_full {
                    self.arm(Interest::FramesOrRoom);
                }
            } else if mem::take(&mut self.connection.must_disarm) {
                self.use_link(0, |link| link.disarm());
            } else if let Some(wanted) = self.connection.must_arm.take() {
                self.arm_now(wanted);
            } else {
                break;
            }
        }
        if mem::take(&mut self.matching.out.wants_tick) {
            self.watch();
        }
        let retired = self.retire();
        let has_freed_room = mem::take(&mut self.matching.out.has_freed_room);
        self.matching.out.is_due = false;
        self.unlock();
        drop(retired);
        if has_freed_room {
            self.peers.share_room();
        }
    }

    fn arm_now(&mut self, mut interest: Interest) {
        // Senders that only found the link missing would get no word from it.
        if interest == Interest::FramesOrRoom && !self.connection.is_full && !self.has_backlog() {
            self.wake_for_room(1);
            interest = Interest::Frames;
        }
        if Some(interest) > self.connection.armed {
            self.connection.armed = Some(interest);
            let waker = &self.peer.waker;
            self.unlocked(|link| link.arm(waker, interest == Interest::FramesOrRoom));
        }
    }

    /// The link of a peer that has gone, once it may be closed.
    fn retire(&mut self) -> Option<Box<dyn Link>> {
        let Connection { retired, last_words, lingers, .. } = &mut self.connection;
        if let Some(link) = retired.as_mut().filter(|_| *lingers > 0) {
            link.disarm();
            last_words.take_if(|words| {
                link.send(words.header(), &codec::to_bytes(words), &[]) != Sent::Full
            });
            link.flush();
        }
        retired.take_if(|_| *lingers == 0)
    }
}

/// How much of the body a link has taken, and whether it holds some.
#[inline(always)]
fn taken(sent: Sent) -> Option<(usize, bool)> {
    match sent {
        Sent::Full => None,
        Sent::Accepted(len) => Some((len, false)),
        Sent::Held(len) => Some((len, true)),
    }
}

impl Drop for CheckedOut<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        self.0.state = Some(self.0.peer.lock());
        let PeerState { connection, matching } = &mut **self.0;
        if connection.is_up() {
            connection.link = self.1.take();
        } else {
            connection.retired = self.1.take();
        }
        // Other threads have left that to whoever has the link.
        matching.out.is_due |= !matching.out.frames.is_empty()
            || connection.must_arm.is_some()
            || connection.must_disarm
            || connection.retired.is_some();
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.state.as_ref().is_some_and(|state| state.matching.out.is_due) {
            self.settle();
        }
    }
}

impl Deref for Locked<'_> {
    type Target = PeerState;

    #[inline(always)]
    fn deref(&self) -> &PeerState {
        self.state.as_ref().expect("it is locked")
    }
}

impl DerefMut for Locked<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut PeerState {
        self.state.as_mut().expect("it is locked")
    }
}
