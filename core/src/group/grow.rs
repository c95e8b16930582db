//! Adding newcomers to the job.
//!
//! 1. Each member tells the others which newcomers wait at it, and how long its roster is.
//! 2. Each adds the same ones to its roster, and votes. A number that is voted down is never used again.
//! 3. The newcomers are welcomed, so every member knows of them by then.
//! 4. All shrink the new group, which leaves out whoever has died meanwhile.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use rankwire_base::{
    error::{Cause, ErrorKind, Result},
    settings::MOST_RANKS,
};
use rankwire_transport_api::roster::{Host, Member};
use serde::{Deserialize, Serialize};

use super::{Group, Members, Terms, agree::Ballot, pending::PendingGroup};
use crate::{
    activity::Site,
    communicator::WORLD,
    engine::{Engine, Newcomer, Welcome},
    protocol::consensus::{Vote, has_quorum},
};

/// What one member brings to `grow`.
#[derive(Serialize, Deserialize)]
pub struct Offer {
    count: usize,
    /// The lengths of its roster's lists.
    ranks: usize,
    hosts: usize,
    waiting: Vec<Newcomer>,
}

impl Group {
    /// This rank's part in growing by up to `count`.
    pub fn offer(&self, count: usize, site: Site) -> Result<Offer> {
        if !self.is_whole_job.load(Relaxed) {
            let reason = "only the job's latest group of all ranks can grow: that of `init`, or the last that `shrink` or `grow` has made of it";
            return Err(self.refuse("grow", site, reason));
        }
        let (roster, waiting) = (self.engine.roster(), self.engine.waiting_newcomers());
        Ok(Offer { count, ranks: roster.members.len(), hosts: roster.hosts.len(), waiting })
    }

    /// The group with the newcomers of all members' `offers`.
    pub async fn grow(
        self: &Arc<Self>,
        offers: Result<Vec<Offer>>,
        terms: Terms,
        site: Site,
    ) -> Result<Arc<Self>> {
        let activity = self.engine.activity(&"grow", site, terms.deadline);
        let added = offers
            .and_then(|offers| self.enrol(offers).map_err(|cause| self.failure(activity, cause)));
        let vote = Vote { ok: added.is_ok(), shrinks: false, shuns: None };
        let (ballot, pending) =
            Ballot::cast(self, activity, vote, |round| PendingGroup::of_survivors(self, round))?;
        let verdict = ballot.verdict(terms.allows_minority).await;
        let added = added?;
        let Some(verdict) = verdict.as_ref().ok().filter(|verdict| verdict.ok) else {
            added.iter().for_each(|&(rank, _)| self.engine.on_left(rank));
            return Err(verdict
                .err()
                .unwrap_or_else(|| self.failure(activity, self.reason_to_recover("grow", site))));
        };
        let mut members = self.voters(verdict);
        let old = members.len();
        members.extend(added.iter().map(|(rank, _)| rank));
        let grown = self.make(pending, members);
        self.hand_job_to(&grown, verdict.has_quorum);
        if added.is_empty() {
            return Ok(grown);
        }
        for (rank, newcomer) in &added {
            self.engine.welcome(newcomer, *rank, grown.id(), &grown.members, old);
        }
        grown.settle(old, terms, site).await
    }

    /// Adds the newcomers to the roster, and returns each with its world rank.
    fn enrol(&self, offers: Vec<Offer>) -> Result<Vec<(usize, Newcomer)>, Cause> {
        let (roster, count) = (self.engine.roster(), offers[0].count);
        if let Some(other) = offers.iter().position(|offer| offer.count != count) {
            let message = format!(
                "the ranks disagree on the count: {} has {count}, and {} has {}",
                self.describe(0),
                self.describe(other),
                offers[other].count
            );
            return Err(Cause::new(ErrorKind::Mismatch, self.members[other], message));
        }
        // Others may have added some for an attempt that failed.
        let longest = |len: fn(&Offer) -> usize| offers.iter().map(len).max().unwrap_or(0);
        while roster.hosts.len() < longest(|it| it.hosts) {
            roster.hosts.push(roster.hosts[0].clone());
        }
        while roster.members.len() < longest(|it| it.ranks) {
            self.engine.on_left(roster.members.push(roster.members[0].clone()));
        }
        let newcomers =
            Vec::from_iter(offers.into_iter().flat_map(|offer| offer.waiting).take(count));
        if roster.members.len() + newcomers.len() > MOST_RANKS {
            let message = format!(
                "a job can have {MOST_RANKS} ranks in its life, those that have gone included. Start it anew"
            );
            return Err(Cause::without_origin(ErrorKind::InvalidArgument, message));
        }
        let mut known =
            Vec::from_iter(self.members.iter().map(|&rank| roster.members[rank].clone()));
        let enrol = |newcomer: Newcomer| {
            let Newcomer { host: Host { identity, .. }, listener, shares_memory } = &newcomer;
            let neighbour =
                known.iter().find(|it| roster.hosts[it.host as usize].identity == *identity);
            let host = neighbour
                .map_or_else(|| roster.hosts.push(newcomer.host.clone()) as u32, |it| it.host);
            let ranks_per_core = neighbour.map_or(1, |it| it.ranks_per_core);
            let member =
                Member { host, listener: *listener, shares_memory: *shares_memory, ranks_per_core };
            known.push(member.clone());
            (roster.members.push(member), newcomer)
        };
        Ok(newcomers.into_iter().map(enrol).collect())
    }

    /// Leaves out those who have died, or are late. Silent newcomers do not cost the `old` ranks their quorum.
    async fn settle(self: Arc<Self>, old: usize, terms: Terms, site: Site) -> Result<Arc<Self>> {
        // Until the quorum of the old ranks is known.
        self.is_whole_job.store(false, Relaxed);
        let mut late = Vec::new();
        let settled = loop {
            match self.shrink(&late, Terms { allows_minority: true, ..terms }, site).await {
                Err(error) if error.kind() == ErrorKind::TimedOut => {
                    late = error.missing().to_vec()
                }
                settled => break settled?,
            }
        };
        let is_there = |rank: &&usize| settled.rank_of(**rank).is_some();
        let (present, absent): (Vec<_>, Vec<_>) = self.members[..old].iter().partition(is_there);
        let silent =
            Vec::from_iter(absent.into_iter().filter(|&&rank| !self.engine.peers.has_ended(rank)));
        let has_quorum = !present.is_empty() && has_quorum(&present, &silent);
        if has_quorum || terms.allows_minority {
            self.is_whole_job.store(true, Relaxed);
            self.hand_job_to(&settled, has_quorum);
            return Ok(settled);
        }
        let message = format!(
            "{} has lost touch with most of the job while that grew",
            self.describe(self.rank)
        );
        Err(self.error(Cause::new(ErrorKind::PeerLost, self.engine.rank(), message)))
    }

    /// A newcomer's first group. The engine must not have begun to work.
    pub fn of_newcomer(
        engine: Arc<Engine>,
        welcome: Welcome,
    ) -> impl Future<Output = Result<Arc<Self>>> + Send {
        let Welcome { rank, ledger, group, members, old, .. } = welcome;
        let communicator = engine.add_communicator(group, WORLD, true);
        engine.communicator(WORLD).into_iter().for_each(|world| engine.close_group(&world));
        engine.merge(ledger);
        let own = members.partition_point(|&it| it < rank);
        let members = Members::new(engine.roster(), members, None);
        let first = Self::new(engine, communicator, own, members);

        first.settle(old, Terms::default(), std::panic::Location::caller())
    }
}
