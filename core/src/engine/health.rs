//! Telling a dead or silent rank from a slow one.
//!
//! The progress thread pings each link that has been quiet, and answers pings whatever the program
//! does. Each rank also keeps a link to the next one round the ring. So every rank is watched, and
//! the news of a loss, which is passed on over all links, reaches everyone.
//!
//! Time is counted in beats of this thread, so a rank that was stopped itself accuses nobody.

use std::{io, mem, pin::pin, sync::Arc, time::Duration};

use rankwire_base::{
    clock,
    error::{Cause, ErrorKind},
};

use tokio::time::{self, MissedTickBehavior};

use super::{
    Engine,
    network::{CONTROL_TIMEOUT, ControlRequest, DialError},
};
use crate::{
    attempt::Patience,
    peer::{PeerState, locked::Locked},
    protocol::{Control, ledger::Break},
};

const LONGEST_BEAT: Duration = Duration::from_millis(100);
const SHORTEST_BEAT: Duration = Duration::from_millis(1);
/// How long a lost rank's last messages get to arrive, and its last collective to finish.
const GRACE_BEATS: u32 = 3;
/// How long an `agree(false)` waits in a group that has lost a member, before it revokes the group.
const OBJECTION_BEATS: u32 = 10;

pub(super) struct Beats {
    pub length: Duration,
    pub timeout: u32,
    /// After so many quiet ones a link is pinged, and after each so many more its peer is probed.
    ping: u32,
    probe: u32,
    pub stall: u32,
}

impl Beats {
    pub fn new(peer_timeout: Duration, stall_warning: Duration) -> Self {
        let length = (peer_timeout / 8).min(stall_warning / 4).clamp(SHORTEST_BEAT, LONGEST_BEAT);
        let count = |span: Duration| span.div_duration_f64(length).ceil().min(1e9) as u32;
        let timeout = count(peer_timeout).max(4);
        Self {
            length,
            timeout,
            ping: timeout.div_ceil(8),
            probe: (timeout / 4).clamp(2, 20),
            stall: count(stall_warning),
        }
    }
}

impl Engine {
    pub(super) async fn watch_health(self: Arc<Self>) {
        self.note_beat();
        let mut beat =
            time::interval_at(time::Instant::now() + self.beats.length, self.beats.length);
        beat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            beat.tick().await;
            self.beat();
            if self.age_waits() {
                self.start_task(Self::report_stall);
            }
            self.recorder.iter().for_each(|recorder| recorder.flush());
        }
    }

    /// Gives `waiting` the time `span`, again and again while `peer`, or else any rank, is being debugged.
    pub(crate) async fn within<T>(
        &self,
        span: Duration,
        peer: Option<usize>,
        waiting: impl Future<Output = T>,
    ) -> io::Result<T> {
        let mut waiting = pin!(waiting);
        loop {
            let was_debugging = self.lifeline.is_debugging(self.rank(), peer);
            match clock::timeout(span, &mut waiting).await {
                Err(_) if was_debugging || self.lifeline.is_debugging(self.rank(), peer) => {}
                outcome => return outcome,
            }
        }
    }

    pub(super) async fn within_peer_timeout<T>(
        &self,
        waiting: impl Future<Output = T>,
    ) -> Option<T> {
        self.within(self.peer_timeout, None, waiting).await.ok()
    }

    /// Finds out whether it is the rank that is silent, or only the connection to it.
    async fn probe(self: Arc<Self>, peer: usize) {
        if self.ask(peer, ControlRequest::Inquire).await.is_some() {
            let mut locked = self.peers.lock(peer);
            if locked.connection.liveness.quiet_beats > self.beats.ping {
                locked.connection.liveness.answers_elsewhere = true;
                self.ask_for_renewal(&mut locked);
            }
        }
    }

    /// Finds out whether the silence on a [blind](crate::peer::connection::Connection::is_blind) link is the peer's end.
    async fn look_for_end(self: Arc<Self>, peer: usize) {
        let network = self.network();
        let asking =
            clock::timeout(CONTROL_TIMEOUT, network.ask(&self, peer, ControlRequest::Inquire));
        if matches!(asking.await, Ok(Err(DialError::Absent)))
            && self.peers.lock(peer).connection.liveness.quiet_beats >= GRACE_BEATS
        {
            self.on_link_error(peer, &io::Error::other("nothing listens at its address"));
        }
    }

    /// Whether `peer` may have given this rank up and gone on, so that its end proves nothing.
    pub(super) fn was_out_of_touch(&self, peer: usize) -> bool {
        let membership = self.membership.lock();
        let connection = &self.peers.lock(peer).connection;
        let was_cut_off = match connection.is_up() {
            true => connection.beats_after_silence > 0,
            false => membership.beats_after_silence > 0,
        };
        was_cut_off
            || membership.beats_after_stop > 0
            || membership.last_beat.is_some_and(|at| at.elapsed() > self.peer_timeout / 2)
    }

    pub(super) fn note_beat(&self) {
        let membership = &mut *self.membership.lock();
        let has_paused = membership
            .last_beat
            .replace(time::Instant::now())
            .is_some_and(|at| at.elapsed() > self.peer_timeout / 2);
        membership.beats_after_silence = membership.beats_after_silence.saturating_sub(1);
        membership.beats_after_stop = if has_paused {
            self.beats.timeout
        } else {
            membership.beats_after_stop.saturating_sub(1)
        };
    }

    fn beat(&self) {
        self.note_beat();
        let (peers, timeout) = (&*self.peers, self.beats.timeout);
        let mut after = (1..peers.size()).map(|distance| (peers.rank + distance) % peers.size());
        after
            .find(|&peer| peers.gone(peer).is_none())
            .into_iter()
            .for_each(|next| peers.lock(next).connect());
        let mut is_cut_off = false;
        for peer in peers.known().filter(|&peer| peer != peers.rank) {
            let is_debugging = self.lifeline.is_debugging(self.rank(), Some(peer));
            let mut locked = peers.lock(peer);
            self.look_for_rails(&mut locked);
            let PeerState { connection, matching } = &mut *locked;
            if !connection.is_up() {
                matching.out.is_due |= connection.lingers > 0;
                connection.lingers = connection.lingers.saturating_sub(1);
                continue;
            }
            connection.liveness.quiet_beats =
                if is_debugging { 0 } else { connection.liveness.quiet_beats + 1 };
            let quiet = connection.liveness.quiet_beats;
            match quiet {
                1 if connection.is_blind() => matching.out.tell(&Control::Ping),
                1.. if quiet.is_multiple_of(GRACE_BEATS) && connection.is_blind() => {
                    self.start_task(|engine| engine.look_for_end(peer))
                }
                _ => {}
            }
            // The peer counts on its own, and may be ahead. Its last frames may come just before its end.
            let is_long = quiet >= timeout - timeout / 4;
            connection.beats_after_silence = if is_long {
                self.beats.probe
            } else {
                connection.beats_after_silence.saturating_sub(1)
            };
            is_cut_off |= is_long;
            match quiet.checked_sub(self.beats.ping) {
                Some(0) => matching.out.tell(&Control::Ping),
                Some(unanswered) if unanswered >= timeout => self.time_out(locked),
                Some(unanswered) if unanswered.is_multiple_of(self.beats.probe) => {
                    self.start_task(|engine| engine.probe(peer))
                }
                _ => {}
            }
        }
        if is_cut_off {
            self.membership.lock().beats_after_silence = 2 * timeout;
        }
        let is_due = |(_, _, beats): &mut (usize, Cause, u32)| {
            mem::replace(beats, *beats + 1) >= GRACE_BEATS
        };
        let due: Vec<_> = self.membership.lock().lost_draining.extract_if(.., is_due).collect();
        for (peer, cause, beats) in due {
            let mut locked = peers.lock(peer);
            let is_checked_out = locked.connection.is_up() && !locked.connection.has_link();
            while self.drain(&mut locked, Patience::Impatient) {}
            drop(locked);
            // Whoever has the link gets a moment more for the last messages.
            if is_checked_out && beats < 2 * GRACE_BEATS {
                self.membership.lock().lost_draining.push((peer, cause, beats));
            } else {
                self.on_gone(peer, cause);
            }
        }
        self.break_groups_with_losses();
    }

    fn time_out(&self, mut locked: Locked<'_>) {
        // A link that is checked out may hold the answer, so it is judged at a later beat.
        if !locked.connection.has_link() || self.drain(&mut locked, Patience::Impatient) {
            return;
        }
        let (peer, transport) = (locked.rank(), locked.connection.transport().unwrap_or_default());
        let (answers_elsewhere, timeout) =
            (locked.connection.liveness.answers_elsewhere, self.peer_timeout);
        drop(locked);
        let (here, there) = (self.roster().describe(self.rank()), self.roster().describe(peer));
        if answers_elsewhere {
            let message = format!(
                "the {transport} link between {here} and {there} has stalled for {timeout:?}, though \
                 a new connection works. Check for unequal MTUs, or a firewall that drops large packets"
            );
            return self.sever(peer, Cause::new(ErrorKind::Transport, peer, message));
        }
        let message = format!(
            "{there} has not answered {here} over {transport} for {timeout:?}: it is stopped, or its \
             host or network is down. If it is only swapping or being debugged, raise RANKWIRE_PEER_TIMEOUT"
        );
        self.on_lost(Cause::new(ErrorKind::PeerLost, peer, message), false);
    }

    /// Breaks the groups in which a collective stands still while a member is lost.
    ///
    /// The ranks that would find out by waiting on that member may be computing. One that still moves
    /// is let be, since the member may have done its part before it died.
    fn break_groups_with_losses(&self) {
        let lost = self.membership.lock().ledger.lost.clone();
        if lost.is_empty() {
            return;
        }
        for communicator in self.all_communicators() {
            if let Some((from, members)) = communicator.stuck_call(GRACE_BEATS)
                && let Some(cause) = members.iter().find_map(|member| lost.get(member))
            {
                self.break_group(Break { group: communicator.context, from, cause: cause.clone() });
            }
            // Others may wait for this rank in a group that stems from this one, or on a channel.
            if communicator.has_objected_for(OBJECTION_BEATS)
                && let Some(cause) =
                    communicator.members().iter().find_map(|member| lost.get(member))
            {
                self.revoke(&communicator, cause.clone());
            }
        }
    }
}
