//! One agreement among the members that are still there. No I/O here.
//!
//! The lowest such member coordinates: it collects the votes, proposes a verdict, and decides once
//! all have accepted. So whenever anyone has decided, every member that is still there holds that
//! verdict, and a coordinator that takes over proposes it again. This needs absence to be final,
//! which it is: a rank that is given up is cut off.
//!
//! A member that has accepted nothing can withdraw. It then refuses a verdict that says yes, and the
//! coordinator proposes one that says no.
//!
//! A partition has a coordinator on each side. The voters have a *quorum* if they outnumber the absent
//! members that may be on another side, or are as many and include the lowest of all those.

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
    pub has_quorum: bool,
    /// One bit per member.
    voters: Vec<u8>,
}

impl Verdict {
    fn says_yes(&self) -> bool {
        self.ok || self.shrinks
    }

    pub fn includes(&self, member: usize) -> bool {
        self.voters.get(member / 8).is_some_and(|byte| byte >> (member % 8) & 1 == 1)
    }
}

/// Both lists are in rising order.
pub(crate) fn has_quorum<T: Ord>(present: &[T], silent: &[T]) -> bool {
    present.len() > silent.len() || present.len() == silent.len() && present < silent
}

/// The members that are present, and the others that may be on another side.
fn divide(members: &impl Members, is_present: impl Fn(usize) -> bool) -> (Vec<usize>, Vec<usize>) {
    (0..members.count())
        .filter(|&it| is_present(it) || !members.has_ended(it))
        .partition(|&it| is_present(it))
}

/// A verdict, with the coordinator that proposed it. A later coordinator has a higher number.
type Held = (usize, Verdict);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    Vote(Vote, Option<Held>),
    /// From a coordinator that has taken over, for the members that have decided and will not vote.
    Roll,
    Propose(Verdict),
    /// With whether that proposal says yes.
    Accept(bool),
    Refuse,
    Decide(Verdict),
}

/// A round's view of its group. Members are numbered as in the group.
pub(crate) trait Members {
    fn own(&self) -> usize;
    fn count(&self) -> usize;
    /// Once a member has been asked about, the round is advanced when it becomes absent.
    fn is_absent(&mut self, member: usize) -> bool;
    /// Whether an absent member is known to be on no other side of a partition.
    fn has_ended(&self, member: usize) -> bool;
    /// Has `to` give up an absent member.
    fn announce_loss(&mut self, member: usize, to: usize);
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
    /// Whether this member has withdrawn, or knows of one that has.
    must_say_no: bool,
    /// The members before this one have answered the present phase, or are absent.
    checked: usize,
}

impl Round {
    /// Makes sure that no member gets a verdict that says yes. Returns `false` if it is too late for that.
    pub fn withdraw(&mut self) -> bool {
        let is_in_time = self.held.is_none() && self.decided.is_none();
        self.must_say_no |= is_in_time;
        is_in_time
    }

    pub fn hear(&mut self, from: usize, note: Note) {
        match note {
            Note::Decide(verdict) => return self.decided = self.decided.take().or(Some(verdict)),
            Note::Accept(says_yes) => {
                let is_current =
                    self.held.as_ref().is_some_and(|(_, it)| it.says_yes() == says_yes);
                return self
                    .accepted
                    .iter_mut()
                    .for_each(|all| all.extend(is_current.then_some(from)));
            }
            Note::Refuse => {
                if !std::mem::replace(&mut self.must_say_no, true) {
                    self.accepted = None;
                }
            }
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
            if self.must_say_no && verdict.says_yes() {
                return members.send(coordinator, Note::Refuse);
            }
            members.send(coordinator, Note::Accept(verdict.says_yes()));
            self.held = Some((coordinator, verdict));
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
            let mut verdict =
                self.held.take().map_or_else(|| self.count_votes(members), |(_, held)| held);
            if self.must_say_no {
                (verdict.ok, verdict.shrinks) = (false, false);
            }
            for member in own + 1..count {
                if !members.is_absent(member) {
                    members.send(member, Note::Propose(verdict.clone()));
                }
            }
            (self.held, self.accepted, self.checked) =
                (Some((own, verdict)), Some(BTreeSet::new()), own + 1);
        }
        if self.all_have(members, Self::has_accepted) {
            // Those who have fallen silent without accepting may have decided otherwise.
            let (present, silent) = divide(members, |it| it == own || self.has_accepted(it));
            self.decided = self.held.take().map(|(_, it)| Verdict {
                has_quorum: it.has_quorum && has_quorum(&present, &silent),
                ..it
            });
        }
    }

    fn has_accepted(&self, member: usize) -> bool {
        self.accepted.as_ref().is_some_and(|all| all.contains(&member))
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
        let mut verdict = Verdict { ok: true, shrinks: true, has_quorum: false, voters };
        for (&member, vote) in &self.votes {
            // A refusal counts even if its rank has gone since.
            verdict.ok &= vote.ok;
            if member == members.own() || !members.is_absent(member) {
                verdict.shrinks &= vote.shrinks;
                verdict.voters[member / 8] |= 1 << (member % 8);
            }
        }
        let (present, silent) = divide(members, |member| verdict.includes(member));
        verdict.has_quorum = has_quorum(&present, &silent);
        // Otherwise one that wakes could take the voters, once they have closed this group, to have ended.
        for &member in silent.iter().filter(|_| verdict.has_quorum) {
            present.iter().for_each(|&voter| members.announce_loss(member, voter));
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
