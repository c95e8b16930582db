//! The pending sends and receives, for stall warnings.

use super::{
    state::{Incoming, Message},
    table::Channels,
};
use crate::engine::survey::{Awaited, Inspector};

impl Channels {
    pub fn inspect(&mut self, inspector: &mut Inspector<'_>) {
        for channel in self.by_route.values_mut() {
            let (name, of_actor) = (&channel.name, channel.served || channel.holds_replies);
            let about = || format!(" on {} {name:?}", if of_actor { "actor" } else { "channel" });
            // An actor that has no messages is idle, not stuck.
            for turn in channel.receives.iter_mut().filter(|_| !channel.served) {
                let has_message = |(&peer, lane): (&usize, &Incoming)| {
                    turn.from.is_none_or(|from| from == peer)
                        && lane.queue.front().is_some_and(Message::is_complete)
                };
                // A queued reply may be that of another ask.
                let awaited = if !of_actor && channel.incoming.iter().any(has_message) {
                    Awaited::ItsOwnTask
                } else {
                    turn.from.map_or(Awaited::AnyRank, Awaited::Rank)
                };
                inspector(&mut turn.activity, &about, awaited);
            }
            for (&peer, lane) in channel.outgoing.iter_mut() {
                let answered = lane.answer.is_some();
                // The sends behind the first wait only for their turn.
                if let Some((_, activity)) = lane.sends.front_mut() {
                    inspector(
                        activity,
                        &about,
                        if answered { Awaited::ItsOwnTask } else { Awaited::Rank(peer) },
                    );
                }
            }
        }
    }
}
