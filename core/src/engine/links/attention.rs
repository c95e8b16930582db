//! Who reads each link: a task that polls it, or the library's thread, for which it is armed.

use std::mem;

use super::{Chore, Links, Status};
use crate::link::Link;

const SPIN_NANOS: u32 = 25;

impl Links {
    /// The link, for a waiter that is about to poll it. Dials if there is none yet.
    #[inline]
    pub fn attend(&mut self, peer: usize) -> Option<&mut dyn Link> {
        self.connect(peer);
        let Status::Up(connection) = &mut self.peers[peer].status else { return None };
        connection.attended_in = self.epoch;
        self.spent_nanos =
            self.spent_nanos.saturating_add(connection.peek_nanos.max(self.tries * SPIN_NANOS));
        Some(&mut *connection.link)
    }

    pub fn is_attended(&self, peer: usize) -> bool {
        matches!(self.status(peer), Status::Up(connection) if connection.attended_in == self.epoch)
    }

    /// The link if there is one, for a single look.
    #[inline]
    pub fn glance(&mut self, peer: usize) -> Option<&mut dyn Link> {
        let epoch = self.epoch;
        let connection = self.connection(peer)?;
        connection.attended_in = epoch;
        Some(&mut *connection.link)
    }

    /// For a waiter that found its frame already copied aside. The link is then left to it until the
    /// next tick, or the library's thread would be woken for each later frame and always come first.
    #[inline]
    pub fn note_interest(&mut self, peer: usize) {
        let epoch = self.epoch;
        self.connection(peer).into_iter().for_each(|connection| connection.wanted_in = epoch);
    }

    /// Whether a waiter polls the link, or may soon.
    pub fn is_wanted(&self, peer: usize) -> bool {
        self.is_attended(peer)
            || matches!(self.status(peer), Status::Up(connection) if connection.wanted_in == self.epoch)
    }

    /// Has the library's thread look in once more, in case the waiters leave something undone.
    pub fn want_tick(&mut self) {
        if !mem::replace(&mut self.tick_wanted, true) && self.unarmed.is_empty() {
            self.signal.push(Chore::Tick);
        }
    }

    pub fn needs_tick(&self) -> bool {
        self.tick_wanted || !self.unarmed.is_empty()
    }

    pub fn next_epoch(&mut self) {
        self.epoch += 1;
    }

    /// Has the library's thread woken for whatever the link waits for.
    pub fn arm(&mut self, peer: usize) {
        let backlogged = self.backlog.contains(&peer);
        if let Some(connection) = self.connection(peer) {
            connection.link.arm(&connection.waker, backlogged || connection.room_wanted);
        }
    }

    pub fn arm_all(&mut self) {
        self.next_epoch();
        while let Some(peer) = self.unarmed.pop() {
            self.arm(peer);
        }
        self.settle();
    }

    pub fn want_room(&mut self, peer: usize) {
        if let Some(connection) = self.connection(peer) {
            connection.room_wanted = true;
            self.arm(peer);
        }
    }

    /// Disarms a link that woke the library's thread. Returns whether a task waited for room on it.
    pub fn disarm(&mut self, peer: usize) -> bool {
        self.connection(peer).is_some_and(|connection| {
            connection.link.disarm();
            mem::take(&mut connection.room_wanted)
        })
    }
}
