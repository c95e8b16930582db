//! The caller's side: dialling a rank, and having it call back if that brings nothing.

use std::{pin::pin, sync::atomic::Ordering, time::Duration};

use rankwire_base::clock;
use tokio::{
    sync::oneshot,
    time::{self, Instant},
};

use super::{Errand, ReverseConnect};
use crate::{
    bootstrap::{
        conversation::{Conversation, Line},
        sockets::{Side, Sockets},
    },
    engine::{ControlReply, DialError, Engine},
};

/// How long a plain call has to get through before the callee is asked to connect too.
const HEAD_START: Duration = Duration::from_millis(250);
/// How long a reverse connect has, if the plain call fails at once. A relay gets half of that to answer.
const SECOND_CHANCE: Duration = Duration::from_secs(2);
/// How long it has if the callee seems absent. A death must still be known within a second.
const BENEFIT_OF_DOUBT: Duration = Duration::from_millis(800);
/// Doubles with each repetition of a reverse connect.
const FIRST_PAUSE: Duration = Duration::from_millis(25);
/// A relay connection is missing for a moment whenever the rank that held it goes.
const MISSES_TO_BELIEVE_THE_LEDGER: u32 = 2;
const MISSES_TO_GIVE_UP: u32 = 4;

/// How hard to try for a rank to whose host no way is found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::bootstrap) enum Urgency {
    /// Until the peer timeout.
    Link,
    /// Briefly: another rank can be asked instead.
    ControlRequest,
}

impl Sockets {
    /// A conversation with `peer`, and which end of its connection this rank is.
    pub(in crate::bootstrap) async fn reach(
        &self,
        engine: &Engine,
        peer: usize,
        urgency: Urgency,
    ) -> Result<(Conversation, Side), DialError> {
        let (race, host) = (self.race(), self.roster.members[peer].host);
        if self.share_a_host(engine.rank(), peer) {
            return Ok((self.call(peer, &race).await?, Side::Dialer));
        }
        let begun = Instant::now();
        let is_hidden = self.relay.hidden.lock().contains(&host);
        let mut requesting = pin!(async {
            let mut is_due = is_hidden;
            while !is_due {
                time::sleep(HEAD_START.min(self.timeout / 8)).await;
                is_due = !race.is_connected();
            }
            self.request_reverse_connect(engine, peer, urgency).await
        });
        let failure = tokio::select! {
            biased;
            called = self.call(peer, &race) => match called {
                Ok(conversation) => return Ok((conversation, Side::Dialer)),
                Err(failure) => failure,
            },
            connected = &mut requesting => return connected,
        };
        match failure {
            // A firewall that rejects calls passes for an absent rank, which would be declared dead.
            DialError::Absent
                if (is_hidden || urgency == Urgency::Link) && !engine.is_gone(peer) =>
            {
                let checking = self.request_reverse_connect(engine, peer, urgency);
                let checked =
                    clock::timeout(BENEFIT_OF_DOUBT.min(self.timeout / 2), checking).await;
                checked.ok().and_then(Result::ok).ok_or(DialError::Absent)
            }
            DialError::Absent | DialError::Interrupted(_) => Err(failure),
            _ => {
                let rest = SECOND_CHANCE.min(self.timeout).saturating_sub(begun.elapsed());
                clock::timeout(rest, requesting).await.unwrap_or(Err(failure))
            }
        }
    }

    async fn request_reverse_connect(
        &self,
        engine: &Engine,
        callee: usize,
        urgency: Urgency,
    ) -> Result<(Conversation, Side), DialError> {
        let token = self.relay.last_token.fetch_add(1, Ordering::Relaxed);
        let (sender, outcome) = oneshot::channel();
        self.relay.awaited.lock().insert(token, (callee, sender));
        // The caller may stop waiting.
        scopeguard::defer!(self.relay.awaited.lock().remove(&token););
        let repeating = async {
            let request = ReverseConnect { caller: engine.rank(), callee, token };
            let (mut pause, mut misses) = (FIRST_PAUSE, 0);
            loop {
                misses = if self.send_request(engine, request).await { 0 } else { misses + 1 };
                if misses >= MISSES_TO_BELIEVE_THE_LEDGER && engine.is_gone(callee) {
                    return DialError::Absent;
                }
                if misses >= MISSES_TO_GIVE_UP && urgency == Urgency::ControlRequest {
                    return DialError::Silent("no rank has a way into its host".into());
                }
                time::sleep(pause).await;
                pause = self.timeout.min(pause * 2);
            }
        };
        let conversation = tokio::select! {
            biased;
            outcome = outcome => outcome.ok().flatten().ok_or(DialError::Absent)?,
            failure = repeating => return Err(failure),
        };
        self.relay.hidden.lock().insert(self.roster.members[callee].host);
        Ok((conversation, Side::Listener))
    }

    /// Gives a reverse connect to the rank that should hold the relay connection. Returns whether it does.
    async fn send_request(&self, engine: &Engine, request: ReverseConnect) -> bool {
        for relay in engine.ring_before(request.callee) {
            if relay == engine.rank() {
                return self.pass_on(request);
            }
            if self.share_a_host(relay, request.callee) || engine.has_given_up(relay) {
                continue;
            }
            let asking = async {
                let mut conversation = self.send_on(relay, Errand::PassOn(request)).await?;
                Ok(conversation.hear::<(bool, ControlReply)>().await.ok())
            };
            match clock::timeout(SECOND_CHANCE / 2, asking).await {
                Ok(Ok(Some((true, _)))) => return true,
                Ok(Ok(Some((false, reply)))) => {
                    engine.hear(reply);
                    return false;
                }
                Ok(Ok(None) | Err(DialError::Interrupted(_))) => return false,
                Ok(Err(_)) | Err(_) => {}
            }
        }
        false
    }
}
