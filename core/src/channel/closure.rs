//! Finding out that no message will come.

use super::{Endpoint, state::Channel};
use crate::{
    engine::{State, links::Links, waiter::Step},
    error::{Cause, Error, ErrorKind},
    frame::Control,
};

fn is_drained(channel: &Channel, peer: usize) -> bool {
    channel.incoming.get(&peer).is_none_or(|lane| lane.queue.is_empty())
}

fn has_ended(channel: &Channel, peer: usize) -> bool {
    channel.incoming.get(&peer).is_some_and(|lane| lane.ended.is_some())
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

    /// Ends a wait once a member has called `shrink`, so that this rank gets there too.
    #[inline]
    pub(super) fn unless_revoked<T>(
        &self,
        state: &State,
        step: Step<Result<T, Cause>>,
    ) -> Step<Result<T, Cause>> {
        match step {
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
        from: Option<usize>,
    ) -> Option<Cause> {
        if let Some(peer) = from {
            if !is_drained(channel, peer) {
                return None;
            }
            let ended = channel.incoming.get(&peer).and_then(|lane| lane.ended.as_deref());
            return ended.or_else(|| links.gone(peer)).cloned();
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
