//! One agreement among the members that are still there. No I/O here.
//!
//! The lowest such member coordinates: it collects the votes, proposes a verdict, and decides once
//! all have accepted. So whenever anyone has decided, every member that is still there holds that
//! verdict, and a coordinator that takes over proposes it again. This needs absence to be final,
//! which it is: a rank that is given up is cut off.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Vote {
    pub ok: bool,
    pub shrinks: bool,
    /// A member that the voter has given up, though the others may still reach it.
    pub shuns: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Verdict {
    /// The AND of the votes, as is `shrinks`.
    pub ok: bool,
    pub shrinks: bool,
    /// One bit per member.
    voters: Vec<u8>,
}

impl Verdict {
    pub fn includes(&self, member: usize) -> bool {
        self.voters.get(member / 8).is_some_and(|byte| byte >> (member % 8) & 1 == 1)
    }
}

/// A verdict, with the coordinator that proposed it. A later coordinator has a higher number.
type Held = (usize, Verdict);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    Vote(Vote, Option<Held>),
    /// From a coordinator that has taken over, for the members that have decided and will not vote.
    Roll,
    Propose(Verdict),
    Accept,
    Decide(Verdict),
}

/// A round's view of its group. Members are numbered as in the group.
pub(crate) trait Members {
    fn own(&self) -> usize;
    fn count(&self) -> usize;
    /// Once a member has been asked about, the round is advanced when it becomes absent.
    fn is_absent(&mut self, member: usize) -> bool;
    fn send(&mut self, member: usize, note: Note);
}

#[derive(Default)]
pub(crate) struct Round {
    pub own: Option<Vote>,
    pub decided: Option<Verdict>,
    /// A member that the round cannot go on without.
    pub waits_for: Option<usize>,
    /// The coordinator that this member has last voted with, or taken over as.
    following: Option<usize>,
    held: Option<Held>,
    /// From members that this one does not take for the coordinator yet.
    proposals: BTreeMap<usize, Verdict>,
    /// The members to tell the decision to.
    askers: BTreeSet<usize>,
    votes: BTreeMap<usize, Vote>,
    /// `Some` once this member has proposed.
    accepted: Option<BTreeSet<usize>>,
    /// The members before this one have answered the present phase, or are absent.
    checked: usize,
}

impl Round {
    pub fn hear(&mut self, from: usize, note: Note) {
        match note {
            Note::Decide(verdict) => return self.decided = self.decided.take().or(Some(verdict)),
            Note::Accept => return self.accepted.iter_mut().for_each(|all| all.extend([from])),
            Note::Roll => {}
            Note::Propose(verdict) => drop(self.proposals.insert(from, verdict)),
            Note::Vote(vote, held) => {
                self.votes.insert(from, vote);
                if held.as_ref().map(|held| held.0) > self.held.as_ref().map(|held| held.0) {
                    self.held = held;
                }
            }
        }
        self.askers.insert(from);
    }

    /// Does all that can be done now.
    pub fn advance(&mut self, members: &mut impl Members) {
        if let (Some(vote), None) = (self.own, &self.decided) {
            let own = members.own();
            let coordinator = (self.following.unwrap_or(0)..own)
                .find(|&member| !members.is_absent(member))
                .unwrap_or(own);
            let is_new = self.following.replace(coordinator) != Some(coordinator);
            if coordinator == own {
                self.coordinate(members, vote, is_new);
            } else {
                self.follow(members, coordinator, is_new.then_some(vote));
            }
        }
        if let Some(verdict) = &self.decided {
            for member in std::mem::take(&mut self.askers) {
                members.send(member, Note::Decide(verdict.clone()));
            }
            (self.votes, self.proposals, self.accepted, self.held) = Default::default();
        }
    }

    fn follow(&mut self, members: &mut impl Members, coordinator: usize, vote: Option<Vote>) {
        self.waits_for = Some(coordinator);
        if let Some(vote) = vote {
            members.send(coordinator, Note::Vote(vote, self.held.clone()));
        }
        if let Some(verdict) = self.proposals.remove(&coordinator) {
            self.held = Some((coordinator, verdict));
            members.send(coordinator, Note::Accept);
        }
    }

    fn coordinate(&mut self, members: &mut impl Members, vote: Vote, is_new: bool) {
        let (own, count) = (members.own(), members.count());
        if is_new {
            self.votes.insert(own, vote);
            self.checked = own + 1;
            for member in own + 1..count {
                if !members.is_absent(member) && own > 0 {
                    members.send(member, Note::Roll);
                }
            }
        }
        if self.accepted.is_none() {
            if !self.all_have(members, |round, member| round.votes.contains_key(&member)) {
                return;
            }
            let verdict =
                self.held.take().map_or_else(|| self.count_votes(members), |(_, held)| held);
            for member in own + 1..count {
                if !members.is_absent(member) {
                    members.send(member, Note::Propose(verdict.clone()));
                }
            }
            (self.held, self.accepted, self.checked) =
                (Some((own, verdict)), Some(BTreeSet::new()), own + 1);
        }
        if self.all_have(members, |round, member| {
            round.accepted.as_ref().is_some_and(|all| all.contains(&member))
        }) {
            self.decided = self.held.take().map(|(_, verdict)| verdict);
        }
    }

    fn all_have(
        &mut self,
        members: &mut impl Members,
        answered: impl Fn(&Self, usize) -> bool,
    ) -> bool {
        self.waits_for = (self.checked..members.count())
            .find(|&member| !answered(self, member) && !members.is_absent(member));
        self.checked = self.waits_for.unwrap_or(members.count());
        self.waits_for.is_none()
    }

    fn count_votes(&self, members: &mut impl Members) -> Verdict {
        let voters = vec![0; members.count().div_ceil(8)];
        let mut verdict = Verdict { ok: true, shrinks: true, voters };
        for (&member, vote) in &self.votes {
            // A refusal counts even if its rank has gone since.
            verdict.ok &= vote.ok;
            if member == members.own() || !members.is_absent(member) {
                verdict.shrinks &= vote.shrinks;
                verdict.voters[member / 8] |= 1 << (member % 8);
            }
        }
        // A new group with both ends of a dead link would fail as the old one did, for ever.
        for (&member, vote) in &self.votes {
            if let Some(shunned) = vote.shuns.filter(|&shunned| verdict.includes(shunned))
                && verdict.shrinks
                && verdict.includes(member)
            {
                verdict.voters[shunned / 8] &= !(1 << (shunned % 8));
            }
        }
        verdict
    }
}
