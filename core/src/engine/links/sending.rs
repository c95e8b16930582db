//! Sending frames, and keeping those that wait for room on a link.

use std::mem;

use super::{Links, Peer, Status};
use crate::{
    codec,
    frame::{Control, Header, Kind},
    link::Sent,
};

impl Links {
    /// Sends a frame now if there is room, and returns how much of `body` went.
    #[inline(always)]
    pub fn send(
        &mut self,
        peer: usize,
        header: Header,
        prefix: &[u8],
        body: &[u8],
    ) -> Option<usize> {
        self.connect(peer);
        if !self.peers[peer].outbox.is_empty() && !self.flush(peer) {
            return None;
        }
        let connection = self.connection(peer)?;
        let sent = connection.link.send(header, prefix, body);
        let (Sent::Taken(len) | Sent::Held(len)) = sent else { return None };
        connection.bytes_sent += len as u64;
        if matches!(sent, Sent::Held(_)) {
            self.note_backlog(peer);
        }
        Some(len)
    }

    /// Sends a protocol frame, now or as soon as there is room.
    pub fn post(&mut self, peer: usize, header: Header, payload: &[u8]) {
        if self.leaving || self.gone(peer).is_some() {
            return;
        }
        if self.send(peer, header, payload, &[]).is_none() {
            self.peers[peer].outbox.push_back((header, payload.to_vec()));
            self.note_backlog(peer);
        }
        if self.backlog.contains(&peer) {
            self.arm(peer);
        }
    }

    /// Posts a frame that is only a header.
    pub fn notify(&mut self, peer: usize, kind: Kind, route: u64, sequence: u64, value: u64) {
        self.post(peer, Header::new(kind, route, sequence, value), &[]);
    }

    pub fn tell(&mut self, peer: usize, control: &Control) {
        self.post(peer, control.header(), &codec::to_bytes(control));
    }

    pub fn tell_others(&mut self, control: &Control) {
        for peer in self.connected.clone() {
            if peer != self.rank {
                self.tell(peer, control);
            }
        }
    }

    fn note_backlog(&mut self, peer: usize) {
        if !self.backlog.contains(&peer) && self.connection(peer).is_some() {
            self.backlog.push(peer);
        }
    }

    /// Returns whether everything went.
    pub(super) fn flush(&mut self, peer: usize) -> bool {
        let Peer { status: Status::Up(connection), outbox, .. } = &mut self.peers[peer] else {
            return false;
        };
        while let Some((header, payload)) = outbox.front() {
            if connection.link.send(*header, payload, &[]) == Sent::Full {
                return false;
            }
            outbox.pop_front();
        }
        connection.link.flush()
    }

    #[inline]
    pub fn flush_backlog(&mut self) {
        if !self.backlog.is_empty() {
            let mut backlog = mem::take(&mut self.backlog);
            backlog.retain(|&peer| !self.flush(peer));
            self.backlog = backlog;
        }
    }

    /// Leaves what is still held to the library's thread, because a sender is done polling.
    #[inline(always)]
    pub fn settle(&mut self) {
        if !self.backlog.is_empty() {
            self.arm_backlog();
        }
    }

    fn arm_backlog(&mut self) {
        self.flush_backlog();
        for index in 0..self.backlog.len() {
            self.arm(self.backlog[index]);
        }
    }

    /// Asks every peer to confirm that all sent so far has arrived.
    pub fn sync(&mut self) {
        self.connected.clone().into_iter().for_each(|peer| self.sync_with(peer));
    }

    pub fn sync_with(&mut self, peer: usize) {
        if let Some(connection) = self.connection(peer) {
            connection.syncs_unanswered += 1;
            self.tell(peer, &Control::Sync);
        }
    }

    pub fn is_synced(&self, peer: usize) -> bool {
        !matches!(self.status(peer), Status::Up(connection) if connection.syncs_unanswered > 0)
    }

    pub fn on_synced(&mut self, peer: usize) {
        if let Some(connection) = self.connection(peer) {
            connection.syncs_unanswered = connection.syncs_unanswered.saturating_sub(1);
        }
    }

    pub fn all_synced(&self) -> bool {
        self.connected.iter().all(|&peer| self.is_synced(peer))
    }
}
