//! Asking every rank what it is doing: for a stall warning, and for `rankwire status`.

mod report;

use std::{collections::BTreeSet, time::Duration};

use futures_util::{StreamExt, stream};
pub use report::{Peer, RankReport, Sighting, Survey, Wait};
use tokio::time::Instant;

use super::{Consultation, Engine, Network, State};
use crate::{group::Site, log};

const ASKED_AT_ONCE: usize = 64;
/// A rank with more pending calls than this reports the oldest.
const MOST_WAITS: usize = 16;

/// A pending call. The beat ages it, so making one reads no clock.
#[derive(Clone, Copy)]
pub(crate) struct Activity {
    pub operation: &'static str,
    pub site: Site,
    /// Beats since it began, or last moved.
    pub idle_beats: u32,
}

impl Activity {
    #[inline]
    pub fn new(operation: &'static str, site: Site) -> Self {
        Self { operation, site, idle_beats: 0 }
    }
}

/// Whom a pending call waits for.
#[derive(Clone, Copy)]
pub(crate) enum Awaited {
    Rank(usize),
    AnyRank,
    /// Its future has not been polled since it could last go on.
    ItsOwnTask,
}

/// Sees a pending call, what it is about, and whom it waits for.
pub(crate) type Inspector<'a> = dyn FnMut(&mut Activity, &dyn Fn() -> String, Awaited) + 'a;

impl State {
    fn inspect(&mut self, inspector: &mut Inspector<'_>) {
        self.groups.inspect(inspector);
        self.channels.inspect(inspector);
    }

    /// Returns whether a wait has just become a stall.
    pub(super) fn age_waits(&mut self, stall: u32) -> bool {
        let mut stalled = false;
        self.inspect(&mut |activity, _, _| {
            activity.idle_beats = activity.idle_beats.saturating_add(1);
            stalled |= activity.idle_beats == stall + 1;
        });
        stalled
    }
}

impl Engine {
    /// What this rank is doing.
    pub fn report(&self) -> RankReport {
        let (mut state, mut waits) = (self.lock(), Vec::new());
        state.inspect(&mut |activity, about, awaited| {
            waits.push(Wait {
                call: format!("{}{}", activity.operation, about()),
                site: activity.site.to_string(),
                rank: if let Awaited::Rank(rank) = awaited { Some(rank) } else { None },
                polled: !matches!(awaited, Awaited::ItsOwnTask),
                seconds: (self.beats.length * activity.idle_beats.saturating_sub(1)).as_secs_f64(),
            });
        });
        waits.sort_by(|first, second| second.seconds.total_cmp(&first.seconds));
        waits.truncate(MOST_WAITS);
        let last_call = state.last_call.map(|last| format!("{} at {}", last.operation, last.site));
        RankReport { waits, last_call, peers: state.links.traffic() }
    }

    /// What every rank is doing.
    pub async fn survey(&self, network: &dyn Network) -> Survey {
        let size = self.roster.members.len();
        let known = self.lock().ledger.clone();
        let ask = async |rank| {
            if rank == self.rank || known.is_gone(rank) {
                return None;
            }
            self.consult(network, rank, || Consultation::Report).await
        };
        let mut answers =
            stream::iter((0..size).map(ask).collect::<Vec<_>>()).buffered(ASKED_AT_ONCE);
        // A rank that leaves tells only its links and one heir, so any witness counts.
        let (mut left, mut reports) = (BTreeSet::new(), Vec::new());
        while let Some(answer) = answers.next().await {
            reports.push(answer.and_then(|testimony| {
                left.extend(testimony.ledger.left);
                testimony.report
            }));
        }
        reports[self.rank] = Some(self.report());
        let ledger = self.lock().ledger.clone();
        let sighting = |(rank, report)| match report {
            Some(report) => Sighting::Running(report),
            None if left.contains(&rank) || ledger.left.contains(&rank) => Sighting::Left,
            None if ledger.is_gone(rank) => Sighting::Lost,
            None => Sighting::Silent,
        };
        let ranks = reports.into_iter().enumerate().map(sighting).collect();
        Survey {
            hosts: (0..size).map(|rank| self.roster.host_of(rank).name.clone()).collect(),
            ranks,
        }
    }

    /// Has the stall explained, by the one rank that the lowest rank still there picks.
    pub(super) async fn report_stall(&self, network: &dyn Network) {
        let mut chosen = None;
        for arbiter in 0..self.rank {
            if !self.lock().ledger.is_gone(arbiter) && chosen.is_none() {
                chosen = self
                    .consult(network, arbiter, || Consultation::Stalled)
                    .await
                    .map(|answer| answer.explains);
            }
        }
        if chosen.unwrap_or_else(|| self.picks_to_explain()) {
            let explanation = self.survey(network).await.explain();
            let after = self.beats.length * self.beats.stall;
            log!(
                warn,
                "a call of rank {} has stood still for {after:?} (RANKWIRE_STALL_WARNING), and goes on waiting.\n{explanation}",
                self.rank
            );
        }
    }

    /// Whether a stall that is reported now is a new one.
    pub(super) fn picks_to_explain(&self) -> bool {
        let quiet: Duration = self.beats.length * self.beats.stall;
        let last = &mut self.lock().last_stall;
        let is_new = last.is_none_or(|last| last.elapsed() >= quiet);
        if is_new {
            *last = Some(Instant::now());
        }
        is_new
    }
}
