//! Finding out that no message will come.

use super::{Endpoint, state::Channel};
use crate::{
    engine::{
        State,
        ledger::{Ledger, Panic},
        links::Links,
        waiter::Step,
    },
    error::{Cause, Error, ErrorKind},
    frame::Control,
};

fn is_drained(channel: &Channel, peer: usize) -> bool {
    channel.incoming.get(&peer).is_none_or(|lane| lane.queue.is_empty())
}

fn has_ended(channel: &Channel, peer: usize) -> bool {
    channel.incoming.get(&peer).is_some_and(|lane| lane.ended.is_some())
}

impl State {
    pub fn hear_of_panic(&mut self, panic: Panic) {
        let is_of_member =
            panic.cause.origin.is_some_and(|rank| rank < self.links.roster.members.len());
        if is_of_member && self.ledger.record_panic(panic) {
            self.parked.wake_all();
        }
    }
}

impl Endpoint {
    #[cold]
    pub(super) fn failure(&self, operation: &str, mut cause: Cause) -> Error {
        let (name, rank) = (&self.label.name, self.group.engine.rank());
        let what = if self.label.is_service() {
            "a call to actor".into()
        } else {
            format!("{operation} on channel")
        };
        cause.message = format!("{what} {name:?} failed on rank {rank}: {}", cause.message);
        self.group.error(cause)
    }

    /// The error for a message from `peer` that the receiver's type cannot hold.
    #[cold]
    pub(super) fn misfit(&self, peer: usize, reason: &str) -> Error {
        let mut state = self.group.engine.lock();
        let theirs = state.channels.lane(self.route, peer).and_then(|lane| lane.signature.clone());
        let theirs = theirs.map_or("a type".to_owned(), |theirs| theirs.description);
        let cause = self.mismatch(&state.links, peer, &theirs, &format!(": {reason}"));
        drop(state);
        self.failure("receive", cause)
    }

    pub(super) fn mismatch(&self, links: &Links, peer: usize, theirs: &str, detail: &str) -> Cause {
        let message = format!(
            "{} sends {theirs}, but {} receives {}{detail}. Open the channel with the same type on both",
            links.roster.describe(peer),
            links.roster.describe(links.rank),
            self.signature.description
        );
        Cause::new(ErrorKind::Mismatch, peer, message)
    }

    /// Ends a wait once a member has called `shrink`, so that this rank gets there too.
    #[inline]
    pub(super) fn unless_revoked<T>(
        &self,
        state: &State,
        step: Step<Result<T, Cause>>,
    ) -> Step<Result<T, Cause>> {
        match step {
            // Nothing waits on a reply but the actor, which goes on serving.
            Step::Blocked(_)
                if self.label.is_service()
                    && (self.label.is_replies() || state.groups.has_shrunk(self.group.route)) =>
            {
                step
            }
            Step::Blocked(_) => state
                .groups
                .revocation(self.group.route)
                .map_or(step, |cause| Step::Done(Err(cause))),
            _ => step,
        }
    }

    fn watch(&self, channel: &mut Channel, links: &mut Links, peer: usize) {
        if !std::mem::replace(&mut channel.incoming.or_default(peer).watched, true) {
            links.tell(peer, &Control::Watch { label: self.label.clone() });
        }
    }

    /// Asks `from`, or everyone, to say when their senders are gone.
    pub(super) fn ask_for_closure(
        &self,
        channel: &mut Channel,
        links: &mut Links,
        from: Option<usize>,
    ) {
        match from {
            Some(peer) => self.watch(channel, links, peer),
            None if !std::mem::replace(&mut channel.watches_everyone, true) => {
                self.group.members().iter().for_each(|&peer| self.watch(channel, links, peer));
            }
            None => {}
        }
    }

    /// Why nothing more will come from `from`, or from anyone.
    pub(super) fn closure(
        &self,
        channel: &mut Channel,
        links: &Links,
        ledger: &Ledger,
        from: Option<usize>,
    ) -> Option<Cause> {
        let end_of = |channel: &Channel, peer| {
            let ended = channel.incoming.get(&peer).and_then(|lane| lane.ended.as_deref());
            ended.or_else(|| links.gone(peer)).filter(|_| is_drained(channel, peer)).cloned()
        };
        let mut panics = ledger.panics.iter().filter_map(|Panic { route, cause }| {
            [self.route, self.group.route].contains(route).then_some((cause.origin?, cause))
        });
        if let Some(peer) = from {
            let end = end_of(channel, peer)?;
            let panic = panics.find(|(origin, _)| *origin == peer && end.kind == ErrorKind::Closed);
            return Some(panic.map_or(end, |(_, cause)| cause.clone()));
        }
        for (peer, cause) in panics {
            if end_of(channel, peer).is_some()
                && !std::mem::replace(&mut channel.incoming.or_default(peer).loss_reported, true)
            {
                return Some(cause.clone());
            }
        }
        if channel.sends_to_itself && !has_ended(channel, links.rank) {
            return None;
        }
        let members = self.group.members();
        while let Some(&peer) = members.get(channel.first_open_member) {
            let does_not_count = peer == links.rank && members.len() > 1;
            if !(does_not_count || has_ended(channel, peer) || links.gone(peer).is_some()) {
                return None;
            }
            channel.first_open_member += 1;
        }
        channel.sources.iter().all(|&peer| is_drained(channel, peer)).then(|| {
            channel.has_ended = true;
            let message = "every other rank has dropped its senders, or has gone".to_owned();
            Cause { kind: ErrorKind::Closed, origin: None, message }
        })
    }

    /// A lost member whose messages have all been received, and that has not been reported.
    pub(super) fn unreported_loss(
        &self,
        channel: &mut Channel,
        links: &Links,
        failed: &[usize],
    ) -> Option<Cause> {
        let &peer = failed.iter().find(|&&peer| {
            self.group.rank_of(peer).is_some()
                && is_drained(channel, peer)
                && !channel.incoming.get(&peer).is_some_and(|lane| lane.loss_reported)
        })?;
        channel.incoming.or_default(peer).loss_reported = true;
        links.gone(peer).cloned()
    }
}
