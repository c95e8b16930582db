//! One rank's work along a schedule.
//!
//! Whatever is sent in one turn is received `depth` turns later, in the order of its sending. So
//! the rank that is furthest behind never waits for a byte, and its pipes never need to hold more
//! than `depth + 1` turns' worth, which is half their window. That rules out deadlock.

use std::ops::Range;

use rankwire_core::group::Call;
use smallvec::SmallVec;

use super::{
    even_part, overlap,
    payload::{Payload, Run},
    schedule::{Schedule, Stop},
    teams::Teams,
};
use crate::{Outcome, Reduction, algorithm::folder::Partials, scratch::Scratch};

/// What the ranks are to end up with.
#[derive(Clone, Copy)]
pub(super) enum Goal<'a> {
    /// Every rank has the reduction.
    Total(Reduction<'a>),
    /// Each block's owner has its reduction.
    Shares(Reduction<'a>),
    /// Every rank has what each block's owner had.
    Copies,
}

impl Goal<'_> {
    /// Whether rank order has every result come out at the last team, wherever its owner is.
    pub fn ends_at_last_team(self) -> bool {
        matches!(self, Self::Shares(reduction) if !reduction.commutes())
    }

    fn is_for(self, rank: usize, run: &Run) -> bool {
        match self {
            Self::Total(_) => true,
            Self::Shares(_) => rank == run.owner,
            Self::Copies => rank != run.owner,
        }
    }
}

pub(super) struct Executor<'a> {
    call: &'a mut Call,
    teams: &'a Teams<'a>,
    schedule: &'a Schedule,
    goal: Goal<'a>,
    rank: usize,
    team: usize,
    position: usize,
}

impl<'a> Executor<'a> {
    pub fn new(
        call: &'a mut Call,
        teams: &'a Teams<'a>,
        schedule: &'a Schedule,
        goal: Goal<'a>,
    ) -> Self {
        let rank = call.rank();
        let (team, position) = teams.find(rank);
        Self { call, teams, schedule, goal, rank, team, position }
    }

    pub async fn run(mut self, payload: &mut Payload<'_>) -> Outcome {
        let Self { schedule, team, .. } = self;
        let mut partials = match self.goal {
            Goal::Total(reduction) | Goal::Shares(reduction) => {
                let (slab, parts) = (0..schedule.longest_slab(), self.teams.members(team).len());
                Some(Partials::new(reduction, even_part(&slab, schedule.element, parts, 0).len()))
            }
            Goal::Copies => None,
        };
        let source = if self.goal.ends_at_last_team() { self.teams.count() - 1 } else { team };
        let stops = |team, turn: usize, lag: usize| {
            let turn = turn.checked_sub(lag * schedule.depth);
            turn.map(|turn| schedule.stops(team, turn)).unwrap_or_default()
        };
        for turn in 0..schedule.turns() + 2 * schedule.depth {
            for stop in stops(team, turn, 0) {
                self.supply(&stop, payload).await?;
            }
            for stop in stops(team, turn, 1) {
                match &mut partials {
                    Some(partials) if self.takes_operands(&stop) => {
                        self.reduce(&stop, payload, partials).await?
                    }
                    _ => self.relay(&stop, payload).await?,
                }
            }
            for stop in stops(source, turn, 2) {
                self.collect(source, &stop, payload).await?;
            }
        }
        Ok(())
    }

    fn own_part(&self, slab: &Range<usize>) -> Range<usize> {
        even_part(slab, self.schedule.element, self.teams.members(self.team).len(), self.position)
    }

    /// The members of `team` whose parts of the slab overlap `within`, each with that overlap.
    fn parts(
        &self,
        team: usize,
        stop: &Stop,
        within: &Range<usize>,
    ) -> SmallVec<[(usize, Range<usize>); 8]> {
        let members = self.teams.members(team);
        let part = |position| even_part(&stop.slab, self.schedule.element, members.len(), position);
        (0..members.len())
            .filter_map(|position| Some((members[position], overlap(&part(position), within)?)))
            .collect()
    }

    /// The parts that are not this rank's, from the next position on so that not all turn to the same.
    fn others_parts(&self, team: usize, stop: &Stop) -> SmallVec<[(usize, Range<usize>); 8]> {
        let mut parts = self.parts(team, stop, &stop.slab);
        parts.retain(|(member, _)| *member != self.rank);
        let before = parts.partition_point(|(member, _)| *member < self.rank);
        parts.rotate_left(before);
        parts
    }

    fn takes_operands(&self, stop: &Stop) -> bool {
        !matches!(self.goal, Goal::Copies) && stop.number < self.teams.count()
    }

    fn has_result(&self, stop: &Stop) -> bool {
        matches!(self.goal, Goal::Copies) || stop.number + 1 >= self.teams.count()
    }

    /// Sends the team what it will need of this rank's input.
    async fn supply(&mut self, stop: &Stop, payload: &Payload<'_>) -> Outcome {
        let takes_operands = self.takes_operands(stop);
        if !takes_operands && stop.previous.is_some() {
            return Ok(());
        }
        for (member, part) in self.others_parts(self.team, stop) {
            for run in payload.runs(&part) {
                if takes_operands || run.owner == self.rank {
                    self.call.send(member, payload.input(&run)).await?;
                }
            }
        }
        Ok(())
    }

    /// Adds the team's operands to this rank's part, in rank order, after those of earlier teams.
    async fn reduce(
        &mut self,
        stop: &Stop,
        payload: &mut Payload<'_>,
        partials: &mut Partials<'_>,
    ) -> Outcome {
        let part = self.own_part(&stop.slab);
        let in_part = |place: &Range<usize>| place.start - part.start..place.end - part.start;
        if let Some(previous) = stop.previous {
            for (peer, place) in self.parts(previous, stop, &part) {
                self.call.receive(peer, partials.of(in_part(&place))).await?;
            }
        }
        let earlier = self.teams.ranks_before(self.team, stop.number);
        for (held, &member) in (earlier..).zip(self.teams.members(self.team)) {
            if member == self.rank {
                for run in payload.runs(&part) {
                    partials.add(held, in_part(&run.place).start, payload.input(&run).into());
                }
            } else {
                let (len, element) = (part.len(), self.schedule.element);
                self.call
                    .visit(member, len, element, |at, bytes| partials.add(held, at, bytes))
                    .await?;
            }
        }

        if !self.has_result(stop) {
            for (peer, place) in self.parts(stop.next[0], stop, &part) {
                self.call.send(peer, partials.of(in_part(&place))).await?;
            }
            return Ok(());
        }
        for run in payload.runs(&part) {
            let (start, size) = (in_part(&run.place).start, self.call.size());
            if self.goal.is_for(self.rank, &run) {
                partials.finish(start, payload.output(&run), size);
            } else {
                let mut result = Scratch::new(run.place.len());
                partials.finish(start, &mut result, size);
                self.call.send(run.owner, &result).await?;
            }
        }
        match self.goal {
            Goal::Total(_) => self.pass_on(stop, payload).await,
            _ => Ok(()),
        }
    }

    /// Takes in this rank's part of a slab that is final, and passes it on.
    async fn relay(&mut self, stop: &Stop, payload: &mut Payload<'_>) -> Outcome {
        let part = self.own_part(&stop.slab);
        if let Some(previous) = stop.previous {
            for (peer, place) in self.parts(previous, stop, &part) {
                for run in payload.runs(&place) {
                    self.call.receive(peer, payload.output(&run)).await?;
                }
            }
        } else {
            for run in payload.runs(&part) {
                if run.owner != self.rank {
                    self.call.receive(run.owner, payload.output(&run)).await?;
                }
            }
        }
        self.pass_on(stop, payload).await
    }

    /// Sends this rank's part of the output to the next teams, and then to its own.
    async fn pass_on(&mut self, stop: &Stop, payload: &mut Payload<'_>) -> Outcome {
        let part = self.own_part(&stop.slab);
        for &next in &stop.next {
            for (peer, place) in self.parts(next, stop, &part) {
                for run in payload.runs(&place) {
                    self.call.send(peer, payload.output(&run)).await?;
                }
            }
        }
        let members = self.teams.members(self.team);
        for run in payload.runs(&part) {
            for distance in 1..members.len() {
                let member = members[(self.position + distance) % members.len()];
                if self.goal.is_for(member, &run) {
                    self.call.send(member, payload.output(&run)).await?;
                }
            }
        }
        Ok(())
    }

    /// Takes the results that the members of `team` had for this rank at a stop.
    async fn collect(&mut self, team: usize, stop: &Stop, payload: &mut Payload<'_>) -> Outcome {
        if !self.has_result(stop) {
            return Ok(());
        }
        for (member, part) in self.others_parts(team, stop) {
            for run in payload.runs(&part) {
                if self.goal.is_for(self.rank, &run) {
                    self.call.receive(member, payload.output(&run)).await?;
                }
            }
        }
        Ok(())
    }
}
