//! `agree` and `shrink`: rounds of [consensus](crate::protocol::consensus) that work on a broken group.
//!
//! The two calls share one numbering. A rank that shrinks votes no in the others' `agree`, and goes on
//! to the next round until all shrink.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use futures_util::{FutureExt, future::join_all};
use rankwire_base::error::{Cause, ErrorKind, Result};
use tokio::sync::oneshot;

use super::{Group, pending::PendingGroup};
use crate::{
    activity::{Activity, Deadline, Site},
    attempt::Step,
    protocol::consensus::{Verdict, Vote},
};

/// What a handle to a group asks of the calls that are made through it.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    /// How long each may take.
    pub deadline: Deadline,
    /// Whether `agree` and `shrink` do without a quorum.
    pub allows_minority: bool,
}

/// A vote that has been cast. Dropping it leaves the round to finish unobserved.
pub(super) struct Ballot {
    group: Arc<Group>,
    round: u64,
    activity: Activity,
}

impl Ballot {
    /// `prepare` runs once the round has its number, and before anyone can have decided it.
    pub fn cast<T>(
        group: &Arc<Group>,
        activity: Activity,
        vote: Vote,
        prepare: impl FnOnce(u64) -> T,
    ) -> Result<(Self, T)> {
        group.engine.last_call.set(activity);
        let round = group.communicator.begin_round(activity).map_err(|cause| group.error(cause))?;
        let prepared = prepare(round);
        group.communicator.vote(round, vote);
        Ok((Self { group: group.clone(), round, activity }, prepared))
    }

    pub async fn verdict(self, allows_minority: bool) -> Result<Verdict> {
        let (group, engine) = (&self.group, &self.group.engine);
        let deciding = engine.wait(|attempt| {
            match (group.communicator.verdict(self.round, attempt), engine.exclusion()) {
                (_, Some(cause)) | (Err(cause), _) => Step::Done(Err(cause)),
                (Ok(Ok(verdict)), _) => Step::Done(Ok(verdict)),
                (Ok(Err(awaited)), _) => Step::moved_if(awaited.is_some_and(|peer| {
                    engine.poll_and_dispatch(&mut engine.peers.lock(peer), attempt)
                })),
            }
        });
        let verdict = deciding.await.and_then(|verdict| {
            let who = || group.describe(group.rank);
            let message = match verdict.includes(group.rank) {
                false => format!("the other members went on without {}, which some of them could not reach", who()),
                true if verdict.has_quorum || allows_minority => return Ok(verdict),
                true => format!(
                    "{} is in a minority: it reaches too few of the group's {} members, and the others may be going on \
                     without it. To go on regardless, make the call through `allowing_minority`",
                    who(), group.size()
                ),
            };
            Err(Cause::new(ErrorKind::PeerLost, engine.rank(), message))
        });
        verdict.map_err(|cause| group.failure(self.activity, cause))
    }
}

impl Drop for Ballot {
    fn drop(&mut self) {
        self.group.communicator.end_round(self.round);
    }
}

impl Group {
    /// The AND of `ok` over the members that are still there, the same on each.
    pub fn agree(
        self: &Arc<Self>,
        ok: bool,
        terms: Terms,
        site: Site,
    ) -> impl Future<Output = Result<bool>> + Send + use<> {
        let activity = self.engine.activity(&"agree", site, terms.deadline);
        let (start, group) = (self.engine.stopwatch(), self.clone());
        let ballot = Ballot::cast(self, activity, Vote { ok, shrinks: false, shuns: None }, drop);
        let agreeing = async move { Ok(ballot?.0.verdict(terms.allows_minority).await?.ok) };
        agreeing.inspect(move |_| group.engine.record(start, group.id(), activity))
    }

    /// Fails the waits on this group, and on all that stem from it, on every member. `call` is the program's.
    pub fn revoke(&self, call: &str, site: Site) {
        self.engine.revoke(&self.communicator, self.reason_to_recover(call, site));
    }

    pub(super) fn reason_to_recover(&self, call: &str, site: Site) -> Cause {
        let mut gone = self.members.iter().filter_map(|&peer| self.engine.peers.gone(peer));
        let failure = self
            .communicator
            .failure(u64::MAX)
            .or_else(|| gone.find(|cause| cause.kind != ErrorKind::Closed))
            // The news of a loss may have come through a sub-group first.
            .or_else(|| {
                let groups = self.engine.with_descendants(&self.communicator);
                groups.iter().filter_map(|it| it.failure(u64::MAX)).find(|cause| {
                    cause.kind == ErrorKind::PeerLost
                        && cause.origin.is_some_and(|rank| self.rank_of(rank).is_some())
                })
            });
        failure.unwrap_or_else(|| {
            let message = format!(
                "{} has called {call} at {site}, so call shrink here too",
                self.describe(self.rank)
            );
            Cause::new(ErrorKind::Cancelled, self.engine.rank(), message)
        })
    }

    /// The group of the members that are still there, the same on each. The `late` ones are given up.
    pub fn shrink(
        self: &Arc<Self>,
        late: &[usize],
        terms: Terms,
        site: Site,
    ) -> impl Future<Output = Result<Arc<Self>>> + Send + use<> {
        let activity = self.engine.activity(&"shrink", site, terms.deadline);
        let (start, group) = (self.engine.stopwatch(), self.clone());
        let vote = move |group: &Arc<Self>| {
            let vote = Vote { ok: false, shrinks: true, shuns: group.unreachable_member() };
            Ballot::cast(group, activity, vote, |round| PendingGroup::of_survivors(group, round))
        };
        let begun =
            late.iter().map(|&rank| self.check_rank(rank)).collect::<Result<_>>().map(|late| {
                self.engine
                    .with_descendants(&self.communicator)
                    .iter()
                    .for_each(|it| it.note_shrink());
                self.revoke("shrink", site);
                let dismissals = self.leave_out(late, site);
                (dismissals.is_empty().then(|| vote(self)), dismissals, self.clone())
            });
        let shrinking = async move {
            let (mut cast, dismissals, group) = begun?;
            join_all(dismissals).await;
            loop {
                let (ballot, pending) = cast.take().unwrap_or_else(|| vote(&group))?;
                let verdict = ballot.verdict(terms.allows_minority).await?;
                if verdict.shrinks {
                    let successor = group.make(pending, group.voters(&verdict));
                    group.hand_job_to(&successor, verdict.has_quorum);
                    return Ok(successor);
                }
            }
        };
        shrinking.inspect(move |_| group.engine.record(start, group.id(), activity))
    }

    /// The world ranks of those that a verdict includes.
    pub(super) fn voters(&self, verdict: &Verdict) -> Vec<usize> {
        (0..self.size())
            .filter(|&member| verdict.includes(member))
            .map(|member| self.members[member])
            .collect()
    }

    /// Makes the group of these world ranks.
    pub(super) fn make(&self, pending: PendingGroup, members: Vec<usize>) -> Arc<Self> {
        let own = members.iter().take_while(|&&member| member != self.engine.rank()).count();
        pending.finish(own, members)
    }

    /// If this group is the whole job, `successor` now is. With a quorum, the launcher may end those left out.
    pub(super) fn hand_job_to(&self, successor: &Self, has_quorum: bool) {
        let is_whole_job = self.is_whole_job.swap(false, Relaxed);
        successor.is_whole_job.store(is_whole_job, Relaxed);
        if is_whole_job && has_quorum && successor.rank == 0 {
            for &peer in self.members.iter() {
                if successor.rank_of(peer).is_none() && self.engine.has_given_up(peer) {
                    self.engine.lifeline.tell(format!("dropped {peer}"));
                }
            }
        }
    }

    /// Gives these world ranks up. Each is asked to confirm that it is out, since its link may lose the news,
    /// and the receivers end when that is over.
    fn leave_out(&self, late: BTreeSet<usize>, site: Site) -> Vec<oneshot::Receiver<()>> {
        let (engine, mut dismissals) = (&self.engine, Vec::new());

        let cause_of = |peer| {
            let message = format!(
                "{} was left out by {}, with shrink_without at {site}",
                engine.roster().describe(peer),
                self.describe(self.rank)
            );
            Cause::new(ErrorKind::PeerLost, peer, message)
        };
        // A rank that is late itself accuses nobody else.
        if late.contains(&engine.rank()) {
            engine.hear_of_loss(cause_of(engine.rank()), true);
            return dismissals;
        }
        for &peer in &late {
            engine.hear_of_loss(cause_of(peer), false);
            if !engine.peers.has_ended(peer) {
                let (done, dismissal) = oneshot::channel();
                let cause = cause_of(peer);
                engine.start_task(async |engine| engine.dismiss(cause).map(|()| drop(done)).await);
                dismissals.push(dismissal);
            }
        }
        dismissals
    }

    /// A member that this rank alone has given up.
    fn unreachable_member(&self) -> Option<usize> {
        self.members
            .iter()
            .position(|&peer| self.engine.peers.gone(peer).is_some() && !self.engine.is_gone(peer))
    }
}
