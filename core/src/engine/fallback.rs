//! The job's one warning of a fall-back.
//!
//! The first rank that would warn asks an arbiter whether another has. That is rank 0, or whoever
//! has inherited its ledger.

use std::{iter, mem, sync::Arc};

use rankwire_base::{clock, log};

use super::{
    Engine,
    membership::Membership,
    network::{CONTROL_TIMEOUT, ControlRequest},
};
use crate::route::{Choice, Rejection};

impl Engine {
    /// Has the job warned of an unexpected fall-back. The pair's lower rank sees to that.
    pub(super) fn note_choice(&self, membership: &mut Membership, peer: usize, choice: &Choice) {
        let reasons: Vec<_> = choice.unexpected().map(Rejection::to_string).collect();
        let is_first = !membership.is_warning && !membership.ledger.warned_of_fallback;
        if is_first && self.rank() < peer && !reasons.is_empty() {
            membership.is_warning = true;
            let warning = format!(
                "{} and {} fall back to {}: {}. Other pairs may too: `Comm::route` tells",
                self.roster().describe(self.rank()),
                self.roster().describe(peer),
                choice.transport,
                reasons.join("; ")
            );
            self.start_task(|engine| engine.warn_once(warning));
        }
    }

    async fn warn_once(self: Arc<Self>, warning: String) {
        let asking = async {
            let arbiters = iter::once(0).chain(self.ring_before(0));
            for arbiter in arbiters.take_while(|&arbiter| arbiter != self.rank()) {
                if !self.is_gone(arbiter)
                    && let Some(answer) = self.ask(arbiter, ControlRequest::FellBack).await
                    && (answer.keeps || !answer.explains)
                {
                    return answer.explains;
                }
            }
            self.picks_to_warn()
        };
        // A second warning is better than none.
        if clock::timeout(CONTROL_TIMEOUT, asking).await.unwrap_or(true) {
            log!(WARN, "{warning}");
        }
        let mut membership = self.membership.lock();
        (membership.is_warning, membership.ledger.warned_of_fallback) = (false, true);
        drop(membership);
        self.changed.notify_waiters();
    }

    /// Whether a fall-back that is reported now is the job's first.
    pub(super) fn picks_to_warn(&self) -> bool {
        let mut membership = self.membership.lock();
        let is_first = !mem::replace(&mut membership.ledger.warned_of_fallback, true);
        membership.inherited += u64::from(is_first);
        is_first
    }
}
