//! `agree` and `shrink`: rounds of [consensus](super::consensus) that work on a broken group.
//!
//! The rounds live in the engine and not in a future, so a rank that has returned still answers.
//! The two calls share one numbering. A rank that shrinks votes no in the others' `agree`, and goes
//! on to the next round until all shrink.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use futures_util::FutureExt;

use super::{
    Group, Nascent, Site,
    consensus::{Members, Note, Round, Verdict, Vote},
    table::{GroupState, closed_here},
};
use crate::{
    engine::{State, ledger::Break, links::Links, parked::Key, survey::Activity, waiter::Step},
    error::{Cause, ErrorKind, Result},
    frame::Control,
};

/// A member may lag by as many rounds as it has in flight at once.
const DECISIONS_KEPT: u64 = 64;

#[derive(Default)]
pub(crate) struct Recovery {
    next_round: u64,
    rounds: BTreeMap<u64, Round>,
    /// The rounds that a call of this rank waits for.
    pub awaited: BTreeMap<u64, Activity>,
    /// Notes that came before the group was made, by round and world rank.
    early: Vec<(u64, usize, Note)>,
    /// Why waits on the group's channels fail, once a member has called `shrink`.
    pub revoked: Option<Cause>,
    /// Whether this rank has called it.
    pub has_shrunk: bool,
    /// The coordinator that has been told of that.
    told: Option<usize>,
    told_everyone: bool,
}

impl Recovery {
    pub fn waits_for(&self, round: u64) -> Option<usize> {
        self.rounds.get(&round)?.waits_for
    }
}

struct View<'a> {
    group: u64,
    round: u64,
    state: &'a mut GroupState,
    links: &'a mut Links,
}

impl Members for View<'_> {
    fn own(&self) -> usize {
        self.state.rank
    }

    fn count(&self) -> usize {
        self.state.members.len()
    }

    fn is_absent(&mut self, member: usize) -> bool {
        let peer = self.state.members[member];
        self.state.greet(self.links, self.group, peer);
        self.links.gone(peer).is_some() || self.state.has_left(peer, u64::MAX)
    }

    fn send(&mut self, member: usize, note: Note) {
        self.links.tell(
            self.state.members[member],
            &Control::Agree { group: self.group, round: self.round, note },
        );
    }
}

impl State {
    /// Advances a group's rounds, after something that they may have waited for.
    pub fn advance_rounds(&mut self, group: u64) {
        let Some(state) = self.groups.get(group).filter(|state| !state.members.is_empty()) else {
            return;
        };
        let mut rounds = std::mem::take(&mut state.recovery.rounds);
        for (round, peer, note) in std::mem::take(&mut state.recovery.early) {
            let is_current =
                round + DECISIONS_KEPT >= state.recovery.next_round || rounds.contains_key(&round);
            if let Some(from) =
                state.members.iter().position(|&member| member == peer).filter(|_| is_current)
            {
                rounds.entry(round).or_default().hear(from, note);
            }
        }
        for (&round, progress) in &mut rounds {
            progress.advance(&mut View { group, round, state, links: &mut self.links });
            if progress.decided.is_some() && state.recovery.awaited.contains_key(&round) {
                self.parked.wake(Key::Verdict { group });
            }
        }
        let Recovery { next_round, awaited, .. } = &state.recovery;
        rounds.retain(|round, progress| {
            round + DECISIONS_KEPT >= *next_round
                || awaited.contains_key(round)
                || progress.own.is_some() && progress.decided.is_none()
        });
        state.recovery.rounds = rounds;
        self.spread_revocation(group);
    }

    pub fn on_agree(&mut self, peer: usize, group: u64, round: u64, note: Note) {
        if let Some(state) = self.groups.get(group) {
            state.recovery.early.push((round.min(u64::MAX / 2), peer, note));
            self.advance_rounds(group);
        }
    }

    /// Fails the group's collectives and the waits on its channels, so that its members get to `shrink`.
    pub fn revoke(&mut self, group: u64, cause: Cause) {
        if let Some(state) = self.groups.get(group).filter(|state| state.recovery.revoked.is_none())
        {
            state.recovery.revoked = Some(cause.clone());
            self.break_group(Break { group, from: 0, cause });
            self.parked.wake_all();
            self.advance_rounds(group);
        }
    }

    /// Each member tells the coordinator, which needs a link to all anyway, and that tells the rest.
    fn spread_revocation(&mut self, group: u64) {
        let Some(state) = self.groups.get(group) else { return };
        let Some(cause) = state.recovery.revoked.clone().filter(|_| !state.recovery.told_everyone)
        else {
            return;
        };
        let (own, count) = (state.rank, state.members.len());
        let mut view = View { group, round: 0, state, links: &mut self.links };
        let coordinator = (0..own).find(|&member| !view.is_absent(member));
        state.recovery.told_everyone = coordinator.is_none();
        if coordinator.is_none()
            || std::mem::replace(&mut state.recovery.told, coordinator) != coordinator
        {
            for member in coordinator.map_or(own + 1..count, |member| member..member + 1) {
                self.links
                    .tell(state.members[member], &Control::Revoke { group, cause: cause.clone() });
            }
        }
    }
}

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
        let numbered = {
            let state = &mut *group.engine.lock();
            state.last_call = Some(activity);
            state.groups.get(group.route).ok_or_else(|| closed_here(&state.links)).map(|table| {
                table.recovery.awaited.insert(table.recovery.next_round, activity);
                table.recovery.next_round += 1;
                table.recovery.next_round - 1
            })
        };
        let round = numbered.map_err(|cause| group.error(cause))?;
        let prepared = prepare(round);
        let mut state = group.engine.lock();
        if let Some(table) = state.groups.get(group.route) {
            table.recovery.rounds.entry(round).or_default().own = Some(vote);
        }
        state.advance_rounds(group.route);
        Ok((Self { group: group.clone(), round, activity }, prepared))
    }

    async fn verdict(self) -> Result<Verdict> {
        let (group, route) = (&self.group, self.group.route);
        let deciding = group.engine.wait(|state, patience| {
            let Some(table) = state.groups.get(route) else {
                return Step::Done(Err(closed_here(&state.links)));
            };
            if let Some(cause) = &state.health.excluded {
                return Step::Done(Err(cause.clone()));
            }
            let round = table.recovery.rounds.get(&self.round);
            if let Some(verdict) = round.and_then(|round| round.decided.clone()) {
                return Step::Done(Ok(verdict));
            }
            match round.and_then(|round| round.waits_for) {
                Some(member) if state.attend(group.members[member], patience) => Step::Moved,
                _ => Step::Blocked(Key::Verdict { group: route }),
            }
        });
        let verdict = deciding.await.and_then(|verdict| {
            let message = format!(
                "the other members went on without {}, which some of them could not reach",
                group.describe(group.rank)
            );
            let excluded = Cause::new(ErrorKind::PeerLost, group.engine.rank(), message);
            verdict.includes(group.rank).then_some(verdict).ok_or(excluded)
        });
        verdict.map_err(|cause| {
            super::call::failure(group, self.activity.operation, self.activity.site, cause)
        })
    }
}

impl Drop for Ballot {
    fn drop(&mut self) {
        if let Some(table) = self.group.engine.lock().groups.get(self.group.route) {
            table.recovery.awaited.remove(&self.round);
        }
    }
}

impl Group {
    /// The AND of `ok` over the members that are still there, the same on each.
    pub fn agree(
        self: &Arc<Self>,
        ok: bool,
        site: Site,
    ) -> impl Future<Output = Result<bool>> + Send + use<> {
        let start = self.engine.stopwatch();
        let ballot = Ballot::cast(
            self,
            Activity::new("agree", site),
            Vote { ok, shrinks: false, shuns: None },
            drop,
        );
        self.recorded(start, "agree", site, async move { Ok(ballot?.0.verdict().await?.ok) })
    }

    fn recorded<F: Future>(
        self: &Arc<Self>,
        start: Option<Instant>,
        operation: &'static str,
        site: Site,
        call: F,
    ) -> impl Future<Output = F::Output> + use<F> {
        let group = self.clone();
        call.inspect(move |_| group.engine.record(start, group.route, operation, site))
    }

    /// The group of the members that are still there, the same on each.
    pub fn shrink(
        self: &Arc<Self>,
        site: Site,
    ) -> impl Future<Output = Result<Arc<Self>>> + Send + use<> {
        let start = self.engine.stopwatch();
        {
            let mut state = self.engine.lock();
            let cause = self.reason_to_shrink(&mut state, site);
            state.revoke(self.route, cause);
            state
                .groups
                .get(self.route)
                .into_iter()
                .for_each(|table| table.recovery.has_shrunk = true);
        }
        let group = self.clone();
        let vote = move || {
            let vote = Vote { ok: false, shrinks: true, shuns: group.unreachable_member() };
            Ballot::cast(&group, Activity::new("shrink", site), vote, |round| {
                Nascent::of_survivors(&group, round)
            })
        };
        let mut cast = vote();
        self.recorded(start, "shrink", site, async move {
            loop {
                let (ballot, nascent) = cast?;
                let group = ballot.group.clone();
                let verdict = ballot.verdict().await?;
                if verdict.shrinks {
                    let survivors = || (0..group.size()).filter(|&member| verdict.includes(member));
                    let own = survivors().take_while(|&member| member < group.rank).count();
                    return Ok(nascent
                        .finish(own, survivors().map(|member| group.members[member]).collect()));
                }
                cast = vote();
            }
        })
    }

    /// A member that this rank alone has given up.
    fn unreachable_member(&self) -> Option<usize> {
        let state = self.engine.lock();
        let is_cut_off = |peer| state.links.gone(peer).is_some() && !state.ledger.is_gone(peer);
        self.members.iter().copied().position(is_cut_off)
    }

    fn reason_to_shrink(&self, state: &mut State, site: Site) -> Cause {
        let broken =
            state.groups.get(self.route).and_then(|table| table.failure(u64::MAX).cloned());
        let lost = || {
            self.members
                .iter()
                .filter_map(|&peer| state.links.gone(peer))
                .find(|cause| cause.kind != ErrorKind::Closed)
                .cloned()
        };
        broken.or_else(lost).unwrap_or_else(|| {
            let message = format!(
                "{} has called shrink at {site}, so call it here too",
                self.describe(self.rank)
            );
            Cause::new(ErrorKind::Cancelled, self.engine.rank(), message)
        })
    }
}
