//! Calls that are made over and over among the same members, as MPI's persistent requests are.

use std::{
    pin::pin,
    task::{Context, Poll, Waker},
};

use rankwire_base::error::Result;

use super::{
    Call,
    pipes::{Cursor, Pipes},
};
use crate::{
    activity::{Deadline, Name, Site},
    attempt::{self, Hurry},
    group::{Group, Outcome},
};

impl Group {
    /// Keeps the memory into which early frames are copied, for later ones.
    pub fn keep_buffers(&self) {
        self.communicator.keep_buffers();
    }
}

impl Call {
    /// Takes the next place in the order with the memory of this call, which has ended.
    #[inline]
    pub fn begin_again(&mut self, operation: Name, site: Site, deadline: Deadline) -> Result<()> {
        let mut next = Self::begin(&self.group, operation, site, deadline)?;
        let Pipes { cursors, held, .. } = &mut self.pipes;
        cursors.iter_mut().for_each(|it| *it = Cursor { member: it.member, ..Cursor::default() });
        (next.pipes.cursors, next.pipes.held) = (std::mem::take(cursors), std::mem::take(held));
        *self = next;
        Ok(())
    }

    /// Whether it has [ended](Self::end).
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// The bytes that have gone to `rank`, and come from it. A step that was dropped can go on from there.
    #[inline]
    pub fn progress(&mut self, rank: usize) -> (usize, usize) {
        let index = self.pipes.index_of(rank);
        (self.pipes.cursors[index].sent as usize, self.pipes.cursors[index].received as usize)
    }

    /// Like [`send_parts`](Self::send_parts), as far as that needs no wait. Returns whether all has gone.
    #[inline]
    pub fn try_send_parts(&mut self, rank: usize, prefix: &[u8], body: &[u8]) -> bool {
        let sending = pin!(self.send_parts(rank, prefix, body));
        let sent: Poll<Outcome> = attempt::without_waiting(Hurry::Nudging, || {
            sending.poll(&mut Context::from_waker(Waker::noop()))
        });
        matches!(sent, Poll::Ready(Ok(())))
    }

    /// Says that no member waits for this rank, so that the call neither stalls nor expires until it is resumed.
    pub fn suspend(&mut self) {
        self.pipes.hand_backlogs_over(&self.group);
        self.group.communicator.set_activity(self.pipes.sequence, None);
    }

    /// Goes on after [`suspend`](Self::suspend), with a deadline from now.
    pub fn resume(&mut self, deadline: Deadline) {
        self.activity =
            self.group.engine.activity(self.activity.operation, self.activity.site, deadline);
        self.group.communicator.set_activity(self.pipes.sequence, Some(self.activity));
    }
}
