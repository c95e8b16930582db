//! One collective in progress, from its place in its group's order to its outcome.

mod announce;
mod persistent;
mod pipes;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use rankwire_base::error::{Cause, Error, ErrorKind, Result};
use smallvec::SmallVec;

pub use self::pipes::DEFAULT_WINDOW;
use self::pipes::Pipes;
use super::{Group, Outcome};
use crate::{
    activity::{Activity, Deadline, Name, Site},
    communicator::Refusal,
    protocol::ledger::Break,
};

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

    /// Whether it is set.
    #[inline]
    pub fn is_set(&self) -> bool {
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
    pipes: Pipes,
    activity: Activity,
    has_ended: bool,
    start: Option<Instant>,
}

impl Call {
    /// Takes the next place in the group's order.
    #[inline(always)]
    pub fn begin(
        group: &Arc<Group>,
        operation: Name,
        site: Site,
        deadline: Deadline,
    ) -> Result<Self> {
        let (activity, start) =
            (group.engine.activity(operation, site, deadline), group.engine.stopwatch());
        group.engine.last_call.set(activity);
        let (sequence, skips_run_ahead_check) = group
            .communicator
            .begin_call(activity)
            .map_err(|refusal| refuse(group, activity, *refusal))?;
        let pipes = Pipes {
            sequence,
            window: DEFAULT_WINDOW as u64,
            cursors: SmallVec::new(),
            held: Vec::new(),
            overflow: None,
            skips_run_ahead_check,
            runs_users_code: false,
        };
        Ok(Self { group: group.clone(), pipes, activity, has_ended: false, start })
    }

    /// Finishes the call with the algorithm's outcome. A failure breaks the group, and an overflow
    /// does not.
    #[inline(always)]
    pub fn end<T>(&mut self, outcome: Outcome<T>) -> Result<T> {
        self.leave(outcome.as_ref().err().map(|cause| &**cause));
        self.group.engine.record(self.start, self.group.id(), self.activity);
        match outcome {
            Ok(_) if self.pipes.has_overflowed() => Err(self.overflowed()),
            outcome => outcome.map_err(|cause| self.group.failure(self.activity, *cause)),
        }
    }

    #[inline]
    fn leave(&mut self, failure: Option<&Cause>) {
        let (group, from) = (&*self.group, self.pipes.sequence);
        self.has_ended = true;
        if let Some(cause) = failure {
            group.engine.break_group(Break { group: group.id(), from, cause: cause.clone() });
        }
        group.communicator.end_call(from);
        if !self.pipes.held.is_empty() {
            self.pipes.hand_backlogs_over(group);
        }
    }

    #[cold]
    fn overflowed(&self) -> Error {
        let message = "a result, or a partial result, does not fit the integer type. \
                       Use a wider type, or `WrappingSum` or `WrappingProd` for modular arithmetic";
        self.group
            .failure(self.activity, Cause::without_origin(ErrorKind::Overflow, message.into()))
    }

    /// Where to note an overflow. Every member must ask before it sends or receives.
    #[inline]
    pub fn overflow(&mut self) -> Arc<Overflow> {
        self.pipes.overflow.get_or_insert_default().clone()
    }

    /// Says that every member has made the call, so that none is sent more than it expects.
    #[inline]
    pub fn note_all_have_called(&mut self) {
        self.pipes.skips_run_ahead_check = true;
    }

    /// Says that visits run the program's code. They are then shown a copy, and hold no link.
    #[inline]
    pub fn note_users_code(&mut self) {
        self.pipes.runs_users_code = true;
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
        self.activity.site
    }

    /// The call's place in the group's order, from 0.
    pub fn sequence(&self) -> u64 {
        self.pipes.sequence
    }

    /// For a wait outside the pipes: fails once the call cannot finish, since its group is broken or a member has gone.
    pub fn check(&self) -> Outcome {
        let Group { communicator, engine, members, .. } = &*self.group;
        let broken = communicator.is_broken(self.pipes.sequence).then(|| {
            communicator.failure(self.pipes.sequence).unwrap_or_else(|| engine.peers.closed_here())
        });
        broken
            .or_else(|| members.iter().find_map(|&member| engine.peers.gone(member)))
            .map_or(Ok(()), |cause| Err(cause.into()))
    }

    /// Counts `bytes` of work done outside the pipes, and lets other tasks run if that is due.
    pub fn pause(&self, bytes: usize) -> impl Future<Output = ()> {
        self.group.communicator.note_progress(self.pipes.sequence);
        self.group.engine.pause(bytes)
    }
}

#[cold]
fn refuse(group: &Group, activity: Activity, (cause, breaks_from): Refusal) -> Error {
    if let Some(from) = breaks_from {
        group.engine.break_group(Break { group: group.id(), from, cause: cause.clone() });
    }
    group.failure(activity, cause)
}

impl Drop for Call {
    #[inline]
    fn drop(&mut self) {
        #[cold]
        fn cancel(call: &mut Call) {
            let (Activity { operation, site, .. }, who) =
                (call.activity, call.group.describe(call.rank()));
            let message = format!(
                "{who} dropped its {operation} at {site} before it finished, which breaks the group. \
                 Await every collective to its end"
            );
            call.leave(Some(&Cause::new(ErrorKind::Cancelled, call.group.engine.rank(), message)));
        }
        if !self.has_ended {
            cancel(self);
        }
    }
}
