//! `agree` and `shrink`: rounds of [consensus](crate::protocol::consensus) that work on a broken group.
//!
//! The two calls share one numbering. A rank that shrinks votes no in the others' `agree`, and goes on
//! to the next round until all shrink.

use std::sync::Arc;

use futures_util::FutureExt;
use rankwire_base::error::{Cause, ErrorKind, Result};

use super::{Group, pending::PendingGroup};
use crate::{
    activity::{Activity, Site},
    attempt::Step,
    protocol::consensus::{Verdict, Vote},
};

/// A vote that has been cast. Dropping it leaves the round to finish unobserved.
struct Ballot {
    group: Arc<Group>,
    round: u64,
    activity: Activity,
}

impl Ballot {
    /// `prepare` runs once the round has its number, and before anyone can have decided it.
    fn cast<T>(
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

    async fn verdict(self) -> Result<Verdict> {
        let (group, engine) = (&self.group, &self.group.engine);
        let deciding = engine.wait(|attempt| {
            match (group.communicator.verdict(self.round, attempt), engine.exclusion()) {
                (Err(cause), _) | (_, Some(cause)) => Step::Done(Err(cause)),
                (Ok(Ok(verdict)), _) => Step::Done(Ok(verdict)),
                (Ok(Err(awaited)), _) => Step::moved_if(awaited.is_some_and(|peer| {
                    engine.poll_and_dispatch(&mut engine.peers.lock(peer), attempt)
                })),
            }
        });
        let verdict = deciding.await.and_then(|verdict| {
            let message = format!(
                "the other members went on without {}, which some of them could not reach",
                group.describe(group.rank)
            );
            let excluded = Cause::new(ErrorKind::PeerLost, engine.rank(), message);
            verdict.includes(group.rank).then_some(verdict).ok_or(excluded)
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
        site: Site,
    ) -> impl Future<Output = Result<bool>> + Send + use<> {
        let (activity, start, group) =
            (Activity::new(&"agree", site), self.engine.stopwatch(), self.clone());
        let ballot = Ballot::cast(self, activity, Vote { ok, shrinks: false, shuns: None }, drop);
        let agreeing = async move { Ok(ballot?.0.verdict().await?.ok) };
        agreeing.inspect(move |_| group.engine.record(start, group.id(), activity))
    }

    /// The group of the members that are still there, the same on each.
    pub fn shrink(
        self: &Arc<Self>,
        site: Site,
    ) -> impl Future<Output = Result<Arc<Self>>> + Send + use<> {
        let (activity, start, group) =
            (Activity::new(&"shrink", site), self.engine.stopwatch(), self.clone());
        self.communicator.note_shrink();
        self.engine.revoke(&self.communicator, self.reason_to_shrink(site));
        let vote = move |group: &Arc<Self>| {
            let vote = Vote { ok: false, shrinks: true, shuns: group.unreachable_member() };
            Ballot::cast(group, activity, vote, |round| PendingGroup::of_survivors(group, round))
        };
        let mut cast = vote(self);
        let shrinking = async move {
            loop {
                let (ballot, pending) = cast?;
                let group = ballot.group.clone();
                let verdict = ballot.verdict().await?;
                if verdict.shrinks {
                    let survivors = || (0..group.size()).filter(|&member| verdict.includes(member));
                    let own = survivors().take_while(|&member| member < group.rank).count();
                    return Ok(pending
                        .finish(own, survivors().map(|member| group.members[member]).collect()));
                }
                cast = vote(&group);
            }
        };
        shrinking.inspect(move |_| group.engine.record(start, group.id(), activity))
    }

    /// A member that this rank alone has given up.
    fn unreachable_member(&self) -> Option<usize> {
        self.members
            .iter()
            .position(|&peer| self.engine.peers.gone(peer).is_some() && !self.engine.is_gone(peer))
    }

    fn reason_to_shrink(&self, site: Site) -> Cause {
        let mut gone = self.members.iter().filter_map(|&peer| self.engine.peers.gone(peer));
        let failure = self
            .communicator
            .failure(u64::MAX)
            .or_else(|| gone.find(|cause| cause.kind != ErrorKind::Closed));
        failure.unwrap_or_else(|| {
            let message = format!(
                "{} has called shrink at {site}, so call it here too",
                self.describe(self.rank)
            );
            Cause::new(ErrorKind::Cancelled, self.engine.rank(), message)
        })
    }
}
