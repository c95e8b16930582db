//! The link to one peer, and how far the pair has come.

use std::{iter, mem, sync::Arc, task::Waker};

use rankwire_base::{
    error::{Cause, ErrorKind},
    fork,
};
use rankwire_transport_api::link::Link;

use super::PeerState;
use crate::{attempt::Attempt, protocol::Control, queue::Queue, resumable::Handle, route::Route};

pub(super) fn refusal_in_child() -> Cause {
    Cause::without_origin(ErrorKind::InvalidArgument, fork::REFUSAL.into())
}

pub(crate) enum Status {
    Idle,
    Dialing,
    /// One connection has been chosen, and its two ends are negotiating.
    Claimed,
    Up,
    Gone(Box<Cause>),
}

/// As a forked child sees it.
impl Default for Status {
    fn default() -> Self {
        Self::Gone(Box::new(refusal_in_child()))
    }
}

/// What an armed link wakes the progress thread for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Interest {
    Frames,
    FramesOrRoom,
}

/// What is known of the silence on a link.
#[derive(Default)]
pub(crate) struct Liveness {
    pub quiet_beats: u32,
    /// Whether the peer has answered on a new connection meanwhile.
    pub answers_elsewhere: bool,
}

/// How far a link that outlives its connections is with getting a new one.
#[derive(Default)]
pub(crate) struct Renewal {
    pub handle: Arc<Handle>,
    /// Whether one is to be made although the present one is not known to be broken.
    pub is_wanted: bool,
    /// Whether a task dials, and whether a connection has been chosen.
    pub is_dialing: bool,
    pub is_claimed: bool,
    /// The most rails that it has had, and the beats since it has had fewer.
    pub most_rails: usize,
    pub beats_short: u32,
}

impl Renewal {
    pub fn is_due(&self) -> bool {
        self.is_wanted || self.handle.outage().is_some()
    }
}

#[derive(Default)]
pub(crate) struct Connection {
    pub status: Status,
    /// There is none unless the pair is up, nor while it is checked out.
    pub(super) link: Option<Box<dyn Link>>,
    /// Whether a small frame passes without a system call, and so under the lock.
    pub(super) is_quick: bool,
    pub(super) peek_nanos: u32,
    /// Whether it has refused the last payload.
    pub(super) is_full: bool,
    /// Whether a task has looked for frames since the last tick.
    pub is_polled: bool,
    /// Whether the link may hold bytes that need a flush. A later frame can pass them on another lane.
    pub(super) is_holding: bool,
    pub(super) armed: Option<Interest>,
    /// What to do to the link once it is here, in this order.
    pub(super) must_disarm: bool,
    pub(super) must_arm: Option<Interest>,
    pub(super) is_watched: bool,
    /// The tasks that wait for room. Each that sends wakes the next.
    pub room_waiters: Queue<Waker>,
    /// How many of them the last tick woke, because none had sent.
    pub(super) woken_by_tick: usize,
    /// The link of a peer that has gone, until it can be dropped without the lock.
    pub(super) retired: Option<Box<dyn Link>>,
    /// Beats for which the retired link stays open, or the peer would take its end for this rank's death.
    pub lingers: u32,
    /// The reason, while it is still to be sent on the retired link.
    pub(super) last_words: Option<Control>,
    /// It stays known after the peer has left the job.
    pub route: Option<Box<Route>>,
    syncs_sent: u64,
    syncs_answered: u64,
    sync_waiters: Vec<Waker>,
    pub renewal: Option<Box<Renewal>>,
    pub liveness: Liveness,
    /// For how many more beats a long silence counts.
    pub beats_after_silence: u32,
    /// Whether the peer is lost, and known to do no more in the job.
    pub has_ended: bool,
    pub bytes_sent: u64,
    pub bytes_read: u64,
}

impl Connection {
    pub(super) fn idle() -> Self {
        Self { status: Status::Idle, ..Self::default() }
    }

    #[inline]
    pub fn is_up(&self) -> bool {
        matches!(self.status, Status::Up)
    }

    /// Whether frames from the peer may be on their way.
    pub fn is_open(&self) -> bool {
        matches!(self.status, Status::Up | Status::Claimed)
    }

    /// Whether there is a link, and nobody has checked it out.
    #[inline]
    pub fn has_link(&self) -> bool {
        self.link.is_some()
    }

    #[inline]
    pub fn gone(&self) -> Option<&Cause> {
        match &self.status {
            Status::Gone(cause) => Some(cause),
            _ => None,
        }
    }

    /// Keeps the link open for so many `beats` after the pair's end, so that a live peer hears `reason`.
    pub fn end_with(&mut self, reason: Control, beats: u32) {
        if self.is_up() {
            (self.last_words, self.lingers) = (Some(reason), beats);
        }
    }

    /// Whether the peer's end would show only as silence.
    pub fn is_blind(&self) -> bool {
        self.link.as_ref().is_some_and(|link| !link.shows_end())
    }

    pub fn transport(&self) -> Option<&'static str> {
        Some(self.route.as_ref().filter(|_| self.is_up())?.0.transport)
    }
}

impl PeerState {
    /// Asks the peer to confirm that all sent so far has arrived. Returns the number of that answer.
    pub fn sync(&mut self) -> u64 {
        self.connection.syncs_sent += 1;
        self.matching.out.tell(&Control::Sync);
        self.connection.syncs_sent
    }

    /// Whether that answer has come, or never will.
    pub fn is_synced(&mut self, number: u64, attempt: &Attempt<'_>) -> bool {
        let connection = &mut self.connection;
        let is_synced = connection.syncs_answered >= number || connection.gone().is_some();
        connection.sync_waiters.extend(attempt.waker.filter(|_| !is_synced).cloned());
        is_synced
    }

    pub fn on_synced(&mut self) {
        self.connection.syncs_answered += 1;
        self.wake_syncs();
    }

    pub fn wake_syncs(&mut self) {
        self.matching.out.wake(mem::take(&mut self.connection.sync_waiters));
    }

    /// Ends the pair, and all that waits for it.
    pub fn remove(&mut self, cause: Cause) {
        let Self { connection, matching } = self;

        connection.route.take_if(|_| cause.kind != ErrorKind::Closed);
        connection.status = Status::Gone(Box::new(cause));
        (connection.retired, connection.renewal) = (connection.link.take(), None);
        matching.on_gone();
        matching.out.wake(iter::from_fn(|| connection.room_waiters.pop()));
        matching.out.wake(mem::take(&mut connection.sync_waiters));
        matching.out.is_due = true;
    }
}
