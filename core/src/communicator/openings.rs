//! Explaining a channel whose name the ranks have opened a different number of times.

use rankwire_base::error::Cause;

use super::{Communicator, State};
use crate::{
    protocol::Label,
    survey::{Opened, PAIRING, times},
};

impl Communicator {
    /// Why this rank's end of a channel is gone, if it has opened the name again since.
    pub(super) fn reopened(&self, state: &State, label: &Label) -> Option<Cause> {
        let count = state.channels.openings_of(&label.name);
        (count > label.opening.saturating_add(1)).then(|| {
            let (number, times) = (label.opening + 1, times(count));
            let what = format!(
                "has dropped its end of opening number {number}, \
                 and has opened this name {times}. {PAIRING}"
            );
            self.peers.closed_by(self.peers.rank, what)
        })
    }

    /// What this rank can tell of that by itself, once a channel has ended.
    pub fn remark_on_openings(&self, label: &Label) -> Option<String> {
        self.with(|state| {
            let own = state.channels.openings_of(&label.name);
            let plain = state.channels.open.values().filter(|it| !it.label.is_service());
            let namesakes = plain.filter(|it| it.label.name == label.name);
            let ahead = namesakes.clone().filter(|it| it.label.opening >= own);
            let ahead =
                ahead.filter_map(|it| Some((it.label.opening, *it.lock().peers.first()?))).max();
            let mut ours = namesakes.filter(|it| it.label.opening == label.opening);
            let is_unused = ours.all(|it| it.lock().sources.is_empty());
            let theirs = match ahead {
                Some((opening, peer)) => format!(
                    "{} has opened it {}",
                    self.peers.roster.describe(peer),
                    times(opening + 1)
                ),
                None if label.opening > 0 && is_unused => {
                    format!("nobody has sent to its opening number {}", label.opening + 1)
                }
                None => return None,
            };
            Some(format!("This rank has opened the name {}, and {theirs}. {PAIRING}", times(own)))
        })
    }

    /// How often each name that is in use has been opened. `is_awaited` is given a channel's description.
    pub fn openings(&self, is_awaited: impl Fn(&str) -> bool) -> Vec<Opened> {
        self.with(|State { channels, .. }| {
            let in_use = channels.open.values().filter(|it| !it.label.is_service());
            Vec::from_iter(in_use.map(|it| Opened {
                group: self.context,
                name: it.label.name.clone(),
                count: channels.openings_of(&it.label.name),
                is_awaited: is_awaited(&it.describe()),
            }))
        })
    }
}
