//! Calls that have passed their deadline, and finding out who is late for them.
//!
//! A send or a receive knows whom it waits for. A collective may wait for a rank that only waits
//! itself, so one member, the lowest that answers, asks all the others whether they have made the call.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::{StreamExt, stream};
use rankwire_base::{clock, error::Cause};
use tokio::time;

use super::{
    Engine,
    network::{ASKED_AT_ONCE, ControlReply, ControlRequest},
};
use crate::{
    activity::{Activity, Deadline, Name, Site},
    protocol::{CallId, ledger::Break},
    survey::Wait,
};

/// A rank that takes longer to answer is late too.
const PATIENCE: Duration = Duration::from_secs(1);
const SECOND_LOOK: Duration = Duration::from_millis(300);
const FINDINGS_KEPT: usize = 64;
const MOST_NAMED: usize = 4;

/// The ranks that one waits for in other calls. `None` stands for any.
type Waits = Vec<Option<usize>>;

impl Engine {
    /// A deadline that passes `span` after a call, and at most two beats later.
    pub fn deadline(&self, span: Duration) -> Deadline {
        Deadline(span.div_duration_f64(self.beats.length).ceil().min(1e9) as u32 + 1)
    }

    /// A call that begins now.
    #[inline(always)]
    pub(crate) fn activity(
        &self,
        operation: Name,
        site: Site,
        Deadline(beats): Deadline,
    ) -> Activity {
        let expires =
            if beats == 0 { 0 } else { self.now.load(Relaxed).wrapping_add(beats).max(1) };
        Activity { operation, site, idle_beats: 0, expires }
    }

    #[inline]
    pub(crate) fn is_overdue(&self, activity: &Activity) -> bool {
        activity.expires != 0 && activity.overdue_by(self.now.load(Relaxed)).is_some()
    }

    /// The failure of a wait for one peer, or for any.
    #[cold]
    pub(crate) fn waited_too_long(&self, peer: Option<usize>) -> Cause {
        let whom = peer.map_or("any rank".into(), |peer| self.roster().describe(peer));
        let message = format!("it was still waiting for {whom} at its deadline");
        Cause::timed_out(peer.as_slice(), message)
    }

    /// A deadline has just passed. Waits on channels see that for themselves once they are woken.
    pub(super) fn on_deadline(&self) {
        self.peers.known().for_each(|peer| self.peers.lock(peer).wake_syncs());
        for communicator in self.all_communicators() {
            communicator.wake_channels();
            let overdue = communicator.newly_overdue(self.now.load(Relaxed));
            overdue.into_iter().for_each(|call| self.start_task(|engine| engine.expire(call)));
        }
    }

    /// Fails a collective or a round once it is known who is late, unless it ends first.
    async fn expire(self: Arc<Self>, call: CallId) {
        let Some(communicator) = self.communicator(call.group) else { return };
        for &arbiter in communicator.members().iter().filter(|&&rank| !self.is_gone(rank)) {
            let mut pause = Duration::from_millis(2);
            while communicator.is_waiting_in(call) {
                let Some(reply) = self.ask_briefly(arbiter, ControlRequest::WhoIsLate(call)).await
                else {
                    break;
                };
                match reply.cause {
                    Some(cause) if call.is_round => {
                        return communicator.fail_round(call.number, cause);
                    }
                    Some(cause) => {
                        let CallId { group, number: from, .. } = call;
                        return self.break_group(Break { group, from, cause });
                    }
                    None if reply.explains => time::sleep(pause).await,
                    None => break,
                }
                pause = (2 * pause).min(PATIENCE / 4);
            }
        }
    }

    pub(super) async fn ask_briefly(
        &self,
        peer: usize,
        request: ControlRequest,
    ) -> Option<ControlReply> {
        if peer == self.rank() {
            return Some(self.answer(request));
        }
        clock::timeout(PATIENCE, self.ask(peer, request)).await.ok()?
    }

    /// Answers [`ControlRequest::WhoIsLate`]: whether this rank looks into it, and what it has found.
    pub(super) fn arbitrate(&self, call: CallId) -> (bool, Option<Cause>) {
        let has_group = self.communicator(call.group).is_some();
        let findings = &mut self.membership.lock().late;
        if let Some((_, found)) = findings.iter().find(|(known, _)| *known == call) {
            return (has_group || found.is_some(), found.clone());
        }
        if has_group {
            findings.push_front((call, None));
            findings.truncate(FINDINGS_KEPT);
            self.start_task(|engine| engine.find_late(call));
        }
        (has_group, None)
    }

    async fn find_late(self: Arc<Self>, call: CallId) {
        let Some(members) = self.communicator(call.group).map(|it| it.members()) else { return };
        let first = self.late_among(call, members.to_vec()).await;
        // Other calls time out just now too, so a rank may only be between one and its next.
        let answered =
            Vec::from_iter(first.iter().filter_map(|(&rank, waits)| waits.as_ref().map(|_| rank)));
        if !answered.is_empty() {
            clock::sleep(SECOND_LOOK).await;
        }
        let second = self.late_among(call, answered).await;
        // The more plainly a rank waits for a late one, the better its excuse. Those with the worst are named.
        let excuse = |rank: &usize| {
            let Some(earlier) = first.get(rank)? else { return Some(0) };
            let of_wait = |other: &Option<usize>| {
                other.map_or(1, |other| 2 * u8::from(other != *rank && first.contains_key(&other)))
            };
            Some(second.get(rank)?.iter().flatten().chain(earlier).map(of_wait).max().unwrap_or(0))
        };
        let worst = first.keys().filter_map(excuse).min();
        let missing = Vec::from_iter(
            members.iter().copied().filter(|it| worst.is_some() && excuse(it) == worst),
        );
        let cause = Cause::timed_out(&missing, self.explain_lateness(&missing));
        if let Some((_, found)) =
            self.membership.lock().late.iter_mut().find(|(known, _)| *known == call)
        {
            *found = Some(cause);
        }
    }

    /// Those of `ranks` that have not made the call, each with its [`Waits`] if it has answered.
    async fn late_among(&self, call: CallId, ranks: Vec<usize>) -> BTreeMap<usize, Option<Waits>> {
        let ask = async |rank| {
            let reply = self.ask_briefly(rank, ControlRequest::HasMade(call)).await;
            let is_late = !self.is_gone(rank) && reply.as_ref().is_none_or(|it| !it.is_so);
            let awaited = |wait: &Wait| (wait.rank.is_some() || wait.polled).then_some(wait.rank);
            let waits =
                reply.and_then(|it| Some(it.report?.waits.iter().filter_map(awaited).collect()));
            is_late.then_some((rank, waits))
        };
        let asking: Vec<_> =
            ranks.into_iter().filter(|&rank| !self.is_gone(rank)).map(ask).collect();
        let answers: Vec<_> = stream::iter(asking).buffered(ASKED_AT_ONCE).collect().await;
        answers.into_iter().flatten().collect()
    }

    fn explain_lateness(&self, missing: &[usize]) -> String {
        if missing.is_empty() {
            return "its deadline passed, though every rank had made the call. Allow it more time"
                .into();
        }
        let mut names = Vec::from_iter(
            missing.iter().take(MOST_NAMED).map(|&rank| self.roster().describe(rank)),
        );
        names.extend(
            (missing.len() > MOST_NAMED).then(|| format!("{} more", missing.len() - MOST_NAMED)),
        );
        format!(
            "its deadline passed, and {} had not made the call, or did not answer. \
             To go on regardless, pass the error's `missing` to `shrink_without`",
            names.join(" and ")
        )
    }
}
