//! Telling a dead or silent rank from a slow one, and letting every rank know.
//!
//! The library's thread pings each link that has been quiet, and answers pings whatever the program
//! does. Each rank also keeps a link to the next one round the ring. So every rank is watched, and
//! the news of a loss, which is passed on over all links, reaches everyone.
//!
//! Time is counted in beats of this thread, so a rank that was stopped itself accuses nobody.

use std::{mem, pin::pin, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::{self, MissedTickBehavior};

use super::{Consultation, Engine, Network, State, links::Status, waiter::Patience};
use crate::{
    codec,
    error::{Cause, ErrorKind},
    frame::Control,
    link::{BoxFuture, Link, Sent},
};

const LONGEST_BEAT: Duration = Duration::from_millis(100);
const SHORTEST_BEAT: Duration = Duration::from_millis(1);
/// How long a lost rank's last messages get to arrive, and its last collective to finish.
pub(crate) const GRACE_BEATS: u32 = 3;

#[derive(Default)]
pub(crate) struct Health {
    /// Lost ranks whose links are still open, with the beats since the news came.
    condemned: Vec<(usize, Cause, u32)>,
    severed: Vec<Severed>,
    /// Why this rank is no part of the job any more.
    pub excluded: Option<Cause>,
}

/// A link that was given up. It stays open, since its end would pass for this rank's death.
struct Severed {
    link: Box<dyn Link>,
    /// The reason, until the link has had room for it.
    untold: Option<Control>,
    beats: u32,
}

impl Severed {
    fn tell(&mut self) {
        self.untold.take_if(|reason| {
            self.link.send(reason.header(), &codec::to_bytes(reason), &[]) != Sent::Full
        });
        self.link.flush();
    }
}

/// What is known of the silence on one link.
#[derive(Default)]
pub(crate) struct Pulse {
    quiet_beats: u32,
    /// Whether the peer has answered on a new connection meanwhile.
    answers_elsewhere: bool,
}

pub(super) struct Beats {
    pub length: Duration,
    timeout: u32,
    pub stall: u32,
}

impl Beats {
    pub fn new(peer_timeout: Duration, stall_warning: Duration) -> Self {
        let length = (peer_timeout / 8).min(stall_warning / 4).clamp(SHORTEST_BEAT, LONGEST_BEAT);
        let count = |span: Duration| span.div_duration_f64(length).ceil().min(1e9) as u32;
        Self { length, timeout: count(peer_timeout).max(4), stall: count(stall_warning) }
    }
}

impl Engine {
    pub(super) async fn watch_health(self: Arc<Self>, network: Arc<dyn Network>) {
        let mut beat =
            time::interval_at(time::Instant::now() + self.beats.length, self.beats.length);
        beat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut errands = FuturesUnordered::<BoxFuture<'_, ()>>::new();
        loop {
            tokio::select! {
                biased;
                Some(()) = errands.next() => {}
                _ = beat.tick() => {
                    let (suspects, stalled) = {
                        let mut state = self.lock();
                        (state.beat(&self), state.age_waits(self.beats.stall))
                    };
                    errands.extend(suspects.into_iter().map(|peer| Box::pin(self.probe(&*network, peer)) as _));
                    if stalled {
                        errands.push(Box::pin(self.report_stall(&*network)));
                    }
                    self.recorder.iter().for_each(|recorder| recorder.flush());
                }
            }
        }
    }

    /// Gives `waiting` the peer timeout, again and again while a rank is being debugged.
    pub(super) async fn within_peer_timeout<T>(
        &self,
        waiting: impl Future<Output = T>,
    ) -> Option<T> {
        let mut waiting = pin!(waiting);
        loop {
            match time::timeout(self.peer_timeout, &mut waiting).await {
                Err(_) if self.is_debugging(None) => {}
                outcome => return outcome.ok(),
            }
        }
    }

    /// Finds out whether it is the rank that is silent, or only the link to it.
    async fn probe(&self, network: &dyn Network, peer: usize) {
        if self.consult(network, peer, || Consultation::Inquire).await.is_some()
            && let Some(pulse) = self.lock().links.pulse(peer).filter(|pulse| pulse.quiet_beats > 0)
        {
            pulse.answers_elsewhere = true;
        }
    }
}

impl State {
    /// Returns the peers to probe.
    fn beat(&mut self, engine: &Engine) -> Vec<usize> {
        let (rank, size, timeout) =
            (self.links.rank, self.links.roster.members.len(), engine.beats.timeout);
        if let Some(next) = (1..size)
            .map(|distance| (rank + distance) % size)
            .find(|&peer| self.links.gone(peer).is_none())
        {
            self.links.connect(next);
        }
        let (ping_after, mut suspects) = (timeout.div_ceil(8), Vec::new());
        for peer in self.links.connected().to_vec() {
            let Some(pulse) = self.links.pulse(peer).filter(|_| peer != rank) else { continue };
            if engine.is_debugging(Some(peer)) {
                pulse.quiet_beats = 0;
                continue;
            }
            pulse.quiet_beats += 1;
            match pulse.quiet_beats.checked_sub(ping_after) {
                Some(0) => self.links.tell(peer, &Control::Ping),
                Some(unanswered) if unanswered == timeout / 2 => suspects.push(peer),
                Some(unanswered) if unanswered >= timeout => {
                    self.time_out(peer, engine.peer_timeout)
                }
                _ => {}
            }
        }
        for (peer, cause, beats) in mem::take(&mut self.health.condemned) {
            if beats < GRACE_BEATS {
                self.health.condemned.push((peer, cause, beats + 1));
            } else {
                while self.drain(peer, Patience::Impatient) {}
                self.on_gone(peer, cause);
            }
        }
        self.health.severed.retain_mut(|severed| {
            severed.tell();
            severed.beats += 1;
            severed.beats < timeout
        });
        self.break_groups_with_losses();
        suspects
    }

    fn time_out(&mut self, peer: usize, timeout: Duration) {
        if self.drain(peer, Patience::Impatient) {
            return;
        }
        let (here, there) =
            (self.links.roster.describe(self.links.rank), self.links.roster.describe(peer));
        let transport = self.links.transport_to(peer).unwrap_or_default();
        if self.links.pulse(peer).is_some_and(|pulse| pulse.answers_elsewhere) {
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
        self.on_lost(Cause::new(ErrorKind::PeerLost, peer, message));
    }

    /// Gives up a link whose two ends both live, and tells the other end why if it can.
    pub fn sever(&mut self, peer: usize, cause: Cause) {
        if let Some(link) = self.links.detach(peer) {
            let untold = Some(Control::Severed { cause: cause.clone() });
            let mut severed = Severed { link, untold, beats: 0 };
            severed.tell();
            self.health.severed.push(severed);
        }
        self.on_gone(peer, cause);
    }

    /// This rank has seen the loss itself, so nothing more will come from that rank.
    pub fn on_lost(&mut self, cause: Cause) {
        self.hear_of_loss(cause.clone());
        if let Some(peer) = cause.origin {
            self.on_gone(peer, cause);
        }
    }

    /// Takes in the news that the origin of `cause` is lost, and passes it on.
    pub fn hear_of_loss(&mut self, cause: Cause) {
        let Some(peer) = cause.origin.filter(|&peer| peer < self.links.roster.members.len()) else {
            return;
        };
        if self.health.excluded.is_some() || self.ledger.is_gone(peer) {
            return;
        }
        self.ledger.lost.insert(peer, cause.clone());
        if peer == self.links.rank {
            return self.on_excluded(cause);
        }
        // The lost rank is told too, in case it wakes up.
        self.links.tell_others(&Control::Lost { cause: cause.clone() });
        match self.links.status(peer) {
            Status::Up(_) | Status::Claimed => self.health.condemned.push((peer, cause, 0)),
            _ => self.on_gone(peer, cause),
        }
    }

    fn on_excluded(&mut self, mut cause: Cause) {
        cause.message = format!("the job has gone on without this rank: {}", cause.message);
        self.health.excluded = Some(cause.clone());
        let rank = self.links.rank;
        for peer in (0..self.links.roster.members.len()).filter(|&peer| peer != rank) {
            self.on_gone(peer, cause.clone());
        }
    }
}
