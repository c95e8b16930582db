//! Leaving the job, and telling a rank that left from one that died.
//!
//! Links are made on first use, so a rank may be gone before another first looks for it. A leaving
//! rank therefore hands its [`Ledger`] to the nearest rank before it, round the ring, that is still
//! there. Whoever finds a rank absent walks the ring the same way, and meets that ledger no later
//! than at the first rank that is staying. A rank that is in no ledger died.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time;

use super::{
    DialError, Engine, Network, State, ledger::Ledger, links::Status, parked::Key, routes::Warning,
    signal::Chore, survey::RankReport, waiter::Step,
};
use crate::{frame::Control, log};

/// A host that has vanished must not hold a walk round the ring up for long.
pub(super) const CONSULTATION_TIMEOUT: Duration = Duration::from_secs(3);

/// A question that needs no link.
#[derive(Debug, Serialize, Deserialize)]
pub enum Consultation {
    /// The asker is leaving: keep this.
    HandOver(Ledger),
    /// Who has gone?
    Inquire,
    /// What are you doing?
    Report,
    /// The asker has waited too long: should it be the one to explain that?
    Stalled,
    /// A pair of the asker's has fallen back: should it be the one to say so?
    FellBack,
    /// This rank refuses the asker's calls: does it take yours?
    Reach(usize),
}

/// The answer to a [`Consultation`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Testimony {
    pub(super) ledger: Ledger,
    /// Whether the rank has yet to begin leaving.
    pub(super) staying: bool,
    /// Whether it will keep, or hand on, what it was given.
    pub(super) keeps: bool,
    pub(super) report: Option<RankReport>,
    pub(super) explains: bool,
    /// Whether it has just spoken to the rank that it was asked to reach.
    pub(super) has_reached: bool,
}

/// Progress of this rank's own handover.
#[derive(Default)]
pub(crate) struct Handover {
    pub(super) inherited: u64,
    done: bool,
}

impl State {
    pub(super) fn say_farewell(&mut self, peer: usize) {
        // Whoever still waits on this rank should name the origin of a failure, not this rank.
        for news in self.ledger.breaks.iter().cloned() {
            let (group, from, cause) = (news.group, news.from, news.cause);
            self.links.tell(peer, &Control::Broken { group, from, cause });
        }
        self.links.tell(peer, &Control::Farewell);
    }

    fn merge(&mut self, ledger: Ledger) {
        let size = self.links.roster.members.len();
        self.ledger.left.extend(ledger.left.range(..size));
        self.ledger.warned_of_fallback |= ledger.warned_of_fallback;
        ledger.lost.into_values().for_each(|cause| self.hear_of_loss(cause));
        ledger.panics.into_iter().for_each(|panic| self.hear_of_panic(panic));
        for news in ledger.breaks {
            self.break_group(news);
        }
    }
}

impl Engine {
    /// Answers another rank.
    pub fn answer(&self, question: Consultation) -> Testimony {
        let report = matches!(question, Consultation::Report).then(|| self.report());
        let explains = match question {
            Consultation::Stalled => self.picks_to_explain(),
            Consultation::FellBack => self.picks_to_warn(),
            _ => false,
        };
        let mut state = self.lock();
        if let Consultation::HandOver(ledger) = question {
            state.merge(ledger);
            state.handover.inherited += 1;
        }
        let (staying, keeps) = (!state.links.leaving, !state.handover.done);
        Testimony {
            ledger: state.ledger.clone(),
            staying,
            keeps,
            report,
            explains,
            has_reached: false,
        }
    }

    /// Takes in what another rank answered.
    pub fn hear(&self, testimony: Testimony) {
        self.lock().merge(testimony.ledger);
    }

    /// The ranks before `rank`, nearest first.
    pub(crate) fn ring_before(&self, rank: usize) -> impl Iterator<Item = usize> + use<> {
        let size = self.roster.members.len();
        (1..size).map(move |distance| (rank + size - distance) % size)
    }

    pub(super) async fn consult(
        &self,
        network: &dyn Network,
        peer: usize,
        question: impl Fn() -> Consultation,
    ) -> Option<Testimony> {
        let asking = async {
            loop {
                match network.consult(self, peer, question()).await {
                    Err(DialError::Interrupted(_)) => time::sleep(Duration::from_millis(1)).await,
                    answer => return answer.ok(),
                }
            }
        };
        time::timeout(CONSULTATION_TIMEOUT.min(self.peer_timeout), asking).await.ok()?
    }

    /// Finds out whether an absent peer left or died.
    pub(super) async fn inquire(&self, network: &dyn Network, peer: usize) {
        for witness in self.ring_before(peer).take_while(|&rank| rank != self.rank) {
            if self.lock().ledger.is_gone(peer) {
                break;
            }
            if self.lock().ledger.lost.contains_key(&witness) {
                continue;
            }
            if let Some(testimony) = self.consult(network, witness, || Consultation::Inquire).await
            {
                let staying = testimony.staying;
                self.hear(testimony);
                if staying {
                    break;
                }
            }
        }
        if self.is_walled_off(network, peer).await {
            return self.give_up_on(
                peer,
                "calls between the two are refused, though other ranks reach it. \
                 If a firewall is in the way, open a range of ports and name it in RANKWIRE_PORTS",
            );
        }
        let mut state = self.lock();
        // A connection that it made before it went may still hold its last messages.
        if matches!(state.links.status(peer), Status::Dialing) {
            if state.ledger.left.contains(&peer) {
                state.on_left(peer);
            } else {
                state.on_ended(peer, "nothing listens at its address any more");
            }
        }
    }

    async fn hand_over(&self, network: &dyn Network) {
        for heir in self.ring_before(self.rank) {
            while !self.lock().ledger.is_gone(heir) {
                let inherited = self.lock().handover.inherited;
                let question = || Consultation::HandOver(self.lock().ledger.clone());
                let Some(testimony) = self.consult(network, heir, question).await else { break };
                let mut state = self.lock();
                // What this rank inherited in the meantime has to be handed on too.
                state.handover.done = testimony.keeps && state.handover.inherited == inherited;
                if state.handover.done {
                    return;
                }
                state.merge(testimony.ledger);
            }
        }
        self.lock().handover.done = true;
    }

    /// Closes a group. With the last one, the library's thread leaves the job.
    pub(crate) fn close_group(&self, group: u64) {
        self.recorder().into_iter().for_each(|recorder| recorder.forget(group));
        if self.lock().close_group(group) {
            self.signal.push(Chore::Leave);
        }
    }

    pub(super) async fn leave(self: Arc<Self>, network: Arc<dyn Network>) {
        {
            let state = &mut *self.lock();
            for peer in state.links.connected().to_vec() {
                if peer != self.rank {
                    state.say_farewell(peer);
                }
            }
            state.links.leaving = true;
            state.ledger.left.insert(self.rank);
        }
        // A peer closes the link once it has read the farewell, and so all that came before.
        let links_closed = self.wait(|state, _| {
            if state.links.any_open() { Step::Blocked(Key::Delivery) } else { Step::Done(()) }
        });
        let handing_over = async {
            self.warned().await;
            self.hand_over(&*network).await;
        };
        let leaving = async {
            tokio::join!(links_closed, handing_over);
            // A link that was still being made may have fallen back.
            self.warned().await;
        };
        if self.within_peer_timeout(leaving).await.is_none() {
            for &peer in self.lock().links.connected().iter().filter(|&&peer| peer != self.rank) {
                let who = self.roster.describe(peer);
                log!(
                    warn,
                    "{who} did not confirm this rank's last messages within the peer timeout"
                );
            }
        }
    }

    /// Waits until all that was sent has reached its destination, or that has gone or timed out.
    pub(super) async fn deliver(&self) {
        self.lock().links.sync();
        let confirmed = self.wait(|state, _| {
            if state.links.all_synced() { Step::Done(()) } else { Step::Blocked(Key::Delivery) }
        });
        self.within_peer_timeout(confirmed).await;
        self.warned().await;
    }

    /// Lets the started sends end before the process does, unless none ends for a peer timeout.
    pub(super) async fn finish_deliveries(&self) {
        let mut deliveries = self.deliveries.subscribe();
        while *deliveries.borrow_and_update() > 0 {
            // Two ranks that exit must not each wait for the other to receive.
            self.lock().stop_receiving(None);
            if self.within_peer_timeout(deliveries.changed()).await.is_none() {
                return log!(warn, "rank {} exits with a started send unfinished", self.rank);
            }
        }
    }

    async fn warned(&self) {
        let warned = self.wait(|state, _| match state.warning {
            Warning::Pending => Step::Blocked(Key::Delivery),
            _ => Step::Done(()),
        });
        warned.await;
    }

    /// Waits for delivery after a group was closed, from any executor.
    pub(crate) async fn closed(self: &Arc<Self>) {
        if !self.lock().groups.is_empty() {
            let engine = self.clone();
            if self.runtime.spawn(async move { engine.deliver().await }).await.is_ok() {
                return;
            }
        }
        // Nothing is ever sent here: this ends when the sender is dropped.
        let _ = self.running.clone().changed().await;
    }
}

impl Engine {
    /// Whether this rank or `peer` is done with the job, so that the caller is there for the next.
    pub(crate) async fn is_moving_on(&self, network: &dyn Network, peer: usize) -> bool {
        if self.lock().groups.is_empty() {
            return true;
        }
        if peer == self.rank || peer >= self.roster.members.len() {
            return false;
        }
        self.is_gone(peer)
            || self
                .consult(network, peer, || Consultation::Inquire)
                .await
                .is_none_or(|it| !it.staying)
    }

    /// Waits until this rank has left the job, if it begins to within `patience`. Returns whether it has.
    pub async fn has_left_within(self: &Arc<Self>, patience: Duration) -> bool {
        let engine = self.clone();
        let closing = async move {
            let closed = engine.wait(|state, _| match state.groups.is_empty() {
                true => Step::Done(()),
                false => Step::Blocked(Key::Delivery),
            });
            time::timeout(patience, closed).await.is_ok()
        };
        let is_leaving = self.runtime.spawn(closing).await.unwrap_or(true);
        if is_leaving {
            self.closed().await;
        }
        is_leaving
    }
}
