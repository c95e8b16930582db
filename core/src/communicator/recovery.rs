//! The rounds of [consensus](crate::protocol::consensus) behind `agree` and `shrink`.
//!
//! They live here and not in a future, so a rank that has returned still answers.

use std::{
    collections::BTreeMap,
    mem,
    sync::atomic::Ordering::{Acquire, Release},
    task::Waker,
};

use rankwire_base::error::{Cause, ErrorKind};

use super::{Communicator, State};
use crate::{
    activity::{Activity, Awaited, Inspector},
    attempt::Attempt,
    matching::channel::Turn,
    protocol::{
        Control,
        consensus::{Members, Note, Round, Verdict, Vote},
    },
};

/// A member may lag by as many rounds as it has in flight at once.
const DECISIONS_KEPT: u64 = 64;

#[derive(Default)]
pub(crate) struct Recovery {
    pub next_round: u64,
    rounds: BTreeMap<u64, Round>,
    /// The rounds that a call of this rank waits for.
    pub awaited: BTreeMap<u64, Turn>,
    /// Those of them that have passed their deadline.
    expired: BTreeMap<u64, Cause>,
    /// Notes that came before the group was made, by round and world rank.
    early: Vec<(u64, usize, Note)>,
    /// Why waits on the group's channels fail, once it is revoked.
    revoked: Option<Cause>,
    /// Whether this rank has called `shrink`.
    has_shrunk: bool,
    /// The coordinator that has been told of that.
    told: Option<usize>,
    told_everyone: bool,
}

impl Recovery {
    pub fn wakers(&mut self) -> impl Iterator<Item = Waker> {
        self.awaited.values_mut().filter_map(|turn| turn.waker.take())
    }

    pub fn inspect(&mut self, members: &[usize], inspector: &mut Inspector<'_>) {
        for (round, turn) in &mut self.awaited {
            let member = self.rounds.get(round).and_then(|round| round.waits_for);
            let awaited = member.map_or(Awaited::ItsOwnTask, |it| Awaited::Rank(members[it]));
            inspector(&mut turn.activity, &String::new, awaited);
        }
    }

    /// Forgets a round that is over, once no member can be that far behind.
    fn forget_if_old(&mut self, round: u64) {
        let is_running =
            self.rounds.get(&round).is_some_and(|it| it.own.is_some() && it.decided.is_none());
        if round + DECISIONS_KEPT < self.next_round
            && !is_running
            && !self.awaited.contains_key(&round)
        {
            self.rounds.remove(&round);
        }
    }
}

struct View<'a> {
    communicator: &'a Communicator,
    state: &'a mut State,
    round: u64,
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
        self.communicator.greet(self.state, peer);
        self.communicator.peers.gone(peer).is_some() || self.state.has_left(peer, u64::MAX)
    }

    fn has_ended(&self, member: usize) -> bool {
        let peer = self.state.members[member];
        self.communicator.peers.has_ended(peer) || self.state.has_left(peer, u64::MAX)
    }

    fn announce_loss(&mut self, member: usize, to: usize) {
        let (peers, peer) = (&self.communicator.peers, self.state.members[member]);
        if let Some(cause) = peers.gone(peer) {
            let cause = Cause { kind: ErrorKind::PeerLost, origin: Some(peer), ..cause };
            peers.tell(self.state.members[to], &Control::Lost { cause, has_ended: false });
        }
    }

    fn send(&mut self, member: usize, note: Note) {
        let Communicator { context: group, ref peers, .. } = *self.communicator;
        peers.tell(self.state.members[member], &Control::Agree { group, round: self.round, note });
    }
}

impl Communicator {
    /// After something that any round may have waited for.
    pub(super) fn advance_rounds(&self, state: &mut State) {
        if state.members.is_empty() {
            return;
        }
        for (round, peer, note) in mem::take(&mut state.recovery.early) {
            self.hear(state, round, peer, note);
        }
        for round in Vec::from_iter(state.recovery.rounds.keys().copied()) {
            self.advance_round(state, round);
        }
        self.spread_revocation(state);
    }

    fn advance_round(&self, state: &mut State, round: u64) {
        let Some(mut progress) = state.recovery.rounds.remove(&round) else { return };
        progress.advance(&mut View { communicator: self, state, round });
        if progress.decided.is_some()
            && let Some(turn) = state.recovery.awaited.get_mut(&round)
        {
            state.woken.extend(turn.waker.take());
        }
        state.recovery.rounds.insert(round, progress);
        state.recovery.forget_if_old(round);
    }

    fn hear(&self, state: &mut State, round: u64, peer: usize, note: Note) {
        let Recovery { next_round, rounds, .. } = &mut state.recovery;
        if (round + DECISIONS_KEPT >= *next_round || rounds.contains_key(&round))
            && let Some(from) = state.members.iter().position(|&member| member == peer)
        {
            rounds.entry(round).or_default().hear(from, note);
            self.advance_round(state, round);
        }
    }

    pub fn on_agree(&self, peer: usize, round: u64, note: Note) {
        let round = round.min(u64::MAX / 2);
        self.with(|state| match state.members.is_empty() {
            true => state.recovery.early.push((round, peer, note)),
            false => self.hear(state, round, peer, note),
        });
    }

    /// Numbers a round for a call that waits for it.
    pub fn begin_round(&self, activity: Activity) -> Result<u64, Cause> {
        self.try_with(|State { recovery, .. }| {
            let round = recovery.next_round;
            recovery.awaited.insert(round, Turn::new(activity, 0));
            recovery.next_round += 1;
            if let Some(old) = round.checked_sub(DECISIONS_KEPT) {
                recovery.forget_if_old(old);
            }
            Ok(round)
        })
    }

    pub fn vote(&self, round: u64, vote: Vote) {
        self.with(|state| {
            state.recovery.rounds.entry(round).or_default().own = Some(vote);
            self.advance_round(state, round);
        });
    }

    /// The verdict, or else the world rank that the round waits for.
    pub fn verdict(
        &self,
        round: u64,
        attempt: &Attempt<'_>,
    ) -> Result<Result<Verdict, Option<usize>>, Cause> {
        self.try_with(|State { recovery, members, .. }| {
            if let Some(turn) = recovery.awaited.get_mut(&round) {
                attempt.register(&mut turn.waker);
            }
            let progress = recovery.rounds.get(&round);
            match (progress.and_then(|it| it.decided.clone()), recovery.expired.get(&round)) {
                (Some(verdict), _) => Ok(Ok(verdict)),
                (None, Some(cause)) => Err(cause.clone()),
                (None, None) => Ok(Err(progress.and_then(|it| Some(members[it.waits_for?])))),
            }
        })
    }

    /// Ends the wait for a round, which then says no to all. Once all have voted, it runs its course.
    pub fn fail_round(&self, round: u64, cause: Cause) {
        self.with(|State { recovery, woken, .. }| {
            if let Some(turn) = recovery.awaited.get_mut(&round)
                && recovery.rounds.get_mut(&round).is_some_and(Round::withdraw)
            {
                woken.extend(turn.waker.take());
                recovery.expired.insert(round, cause);
            }
        });
    }

    /// Whether this rank has voted no, and has waited so many `beats` for the others' votes.
    pub fn has_objected_for(&self, beats: u32) -> bool {
        let objects = |it: &Round| it.decided.is_none() && it.own.is_some_and(|own| !own.ok);
        self.with(|State { recovery, .. }| {
            recovery.awaited.iter().any(|(round, turn)| {
                turn.activity.idle_beats >= beats && recovery.rounds.get(round).is_some_and(objects)
            })
        })
    }

    pub fn end_round(&self, round: u64) {
        self.with(|state| {
            state.recovery.awaited.remove(&round);
            state.recovery.expired.remove(&round);
            state.recovery.forget_if_old(round);
        });
    }

    /// Fails the waits on the group's channels, so that its members get to `shrink`.
    pub fn revoke(&self, cause: Cause) {
        let is_new = self.with(|state| {
            let is_new = state.recovery.revoked.is_none();
            state.recovery.revoked.get_or_insert(cause);
            self.is_revoked.store(true, Release);
            self.advance_rounds(state);
            is_new
        });
        if is_new {
            self.wake_channels();
        }
    }

    pub fn note_shrink(&self) {
        self.with(|state| state.recovery.has_shrunk = true);
    }

    /// Why waits on the group's channels fail, and whether this rank has called `shrink` itself.
    #[inline]
    pub fn revocation(&self) -> Option<(Cause, bool)> {
        if !self.is_revoked.load(Acquire) {
            return None;
        }
        self.with(|state| Some((state.recovery.revoked.clone()?, state.recovery.has_shrunk)))
    }

    /// Each member tells the coordinator, which needs a link to all anyway, and that tells the rest.
    fn spread_revocation(&self, state: &mut State) {
        let Some(cause) = state.recovery.revoked.clone().filter(|_| !state.recovery.told_everyone)
        else {
            return;
        };
        let (own, count) = (state.rank, state.members.len());
        let mut view = View { communicator: self, state, round: 0 };
        let coordinator = (0..own).find(|&member| !view.is_absent(member));
        state.recovery.told_everyone = coordinator.is_none();
        if coordinator.is_none()
            || mem::replace(&mut state.recovery.told, coordinator) != coordinator
        {
            let revoke = Control::Revoke { group: self.context, cause };
            for member in coordinator.map_or(own + 1..count, |member| member..member + 1) {
                self.peers.tell(state.members[member], &revoke);
            }
        }
    }
}
