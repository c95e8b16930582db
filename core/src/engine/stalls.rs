//! Asking every rank what it is doing: for a stall warning, and for `rankwire status`.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::{StreamExt, stream};
use rankwire_base::log;
use rustc_hash::FxHashSet;
use tokio::time::Instant;

use super::{
    Engine,
    network::{ASKED_AT_ONCE, ControlRequest},
};
use crate::{
    activity::{Awaited, Inspector},
    peer::connection::Connection,
    survey::{self, RankReport, Sighting, Survey, Wait},
};

/// A rank with more pending calls than this reports the oldest.
const MOST_WAITS: usize = 16;
const MOST_CHANNELS: usize = 64;

impl Engine {
    fn inspect(&self, inspector: &mut Inspector<'_>) {
        let mut has_message = FxHashSet::default();
        for peer in self.peers.known() {
            for (&context, queues) in self.peers.lock(peer).matching.queues.iter_mut() {
                has_message.extend(queues.inspect(peer, inspector).then_some(context));
            }
        }
        self.all_communicators().iter().for_each(|it| it.inspect(&has_message, inspector));
    }

    /// Returns whether a wait has just become a stall.
    pub(super) fn age_waits(&self) -> bool {
        let (now, mut is_stalled, mut has_expired) =
            (self.now.fetch_add(1, Relaxed).wrapping_add(1), false, false);
        self.inspect(&mut |activity, _, _| {
            activity.idle_beats = activity.idle_beats.saturating_add(1);
            is_stalled |= activity.idle_beats == self.beats.stall + 1;
            // Twice, in case a task was just about to park the first time.
            has_expired |= activity.overdue_by(now).is_some_and(|by| by < 2);
        });
        if has_expired {
            self.on_deadline();
        }
        is_stalled
    }

    fn traffic_with(&self, rank: usize) -> Option<survey::Peer> {
        let connection = &self.peers.lock(rank).connection;
        let Connection { bytes_sent, bytes_read, .. } = *connection;
        let transport = connection.transport()?.into();
        Some(survey::Peer { rank, transport, bytes_sent, bytes_read })
    }

    /// What this rank is doing.
    pub fn report(&self) -> RankReport {
        let mut waits = Vec::new();
        self.inspect(&mut |activity, about, awaited| {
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
        let peers =
            self.peers.connected().into_iter().filter_map(|rank| self.traffic_with(rank)).collect();
        let is_awaited = |channel: &str| waits.iter().any(|wait| wait.call.ends_with(channel));
        let mut channels =
            Vec::from_iter(self.all_communicators().iter().flat_map(|it| it.openings(is_awaited)));
        channels.sort_by(|a, b| {
            (!a.is_awaited, a.group, &a.name).cmp(&(!b.is_awaited, b.group, &b.name))
        });
        channels.dedup_by(|a, b| (a.group, &a.name) == (b.group, &b.name));
        channels.truncate(MOST_CHANNELS);
        RankReport { waits, last_call: self.last_call.describe(), peers, channels }
    }

    /// What every rank is doing.
    pub async fn survey(&self) -> Survey {
        let size = self.roster().members.len();
        let known = self.membership.lock().ledger.clone();
        let ask = async |rank| {
            if rank == self.rank() || known.is_gone(rank) {
                return None;
            }
            self.ask(rank, ControlRequest::Report).await
        };
        let mut answers =
            stream::iter((0..size).map(ask).collect::<Vec<_>>()).buffered(ASKED_AT_ONCE);
        // A rank that leaves tells only its links and one heir, so any rank's word counts.
        let (mut left, mut reports) = (BTreeSet::new(), Vec::new());
        while let Some(answer) = answers.next().await {
            reports.push(answer.and_then(|reply| {
                left.extend(reply.ledger.left);
                reply.report
            }));
        }
        reports[self.rank()] = Some(self.report());
        let ledger = self.membership.lock().ledger.clone();
        let sighting = |(rank, report)| match report {
            Some(report) => Sighting::Running(report),
            None if left.contains(&rank) || ledger.left.contains(&rank) => Sighting::Left,
            None if ledger.is_gone(rank) => Sighting::Lost,
            None => Sighting::Silent,
        };
        let ranks = reports.into_iter().enumerate().map(sighting).collect();
        let hosts = (0..size).map(|rank| self.roster().host_of(rank).name.clone()).collect();
        Survey { hosts, ranks }
    }

    /// Has the stall explained, by the one rank that the lowest rank still there picks.
    pub(super) async fn report_stall(self: Arc<Self>) {
        let mut chosen = None;
        for arbiter in 0..self.rank() {
            if !self.is_gone(arbiter) && chosen.is_none() {
                chosen = self.ask(arbiter, ControlRequest::Stalled).await.map(|it| it.explains);
            }
        }
        if chosen.unwrap_or_else(|| self.picks_to_explain()) {
            let explanation = self.survey().await.explain();
            let after = self.beats.length * self.beats.stall;
            log!(
                WARN,
                "a call of rank {} has stood still for {after:?} (RANKWIRE_STALL_WARNING), and goes on waiting.\n{explanation}",
                self.rank()
            );
        }
    }

    /// Whether a stall that is reported now is a new one.
    pub(super) fn picks_to_explain(&self) -> bool {
        let quiet: Duration = self.beats.length * self.beats.stall;
        let last = &mut self.membership.lock().last_stall;
        let is_new = last.is_none_or(|last| last.elapsed() >= quiet);
        if is_new {
            *last = Some(Instant::now());
        }
        is_new
    }
}
