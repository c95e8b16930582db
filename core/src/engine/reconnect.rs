//! Giving a link a new connection: after a break, when it has fallen silent, or to regain a rail.
//!
//! A break says nothing of the peer. It has ended only if nothing listens at its address any more, and
//! until then the beat counts its silence as ever.

use std::{mem, sync::Arc, time::Duration};

use rankwire_base::{clock, log};
use rankwire_transport_api::link::Link;
use tokio::time;

use super::{Engine, network::DialError};
use crate::{
    chores::Chore,
    peer::{
        connection::{Connection, Renewal},
        locked::Locked,
    },
    resumable::Outage,
    route::Route,
};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// The kernel repeats a call ever more rarely, so a new one finds a path sooner.
const LONGEST_TRY: Duration = Duration::from_secs(5);
/// How long a peer on another host gets to call this rank, since a firewall may refuse calls to it.
const TIME_TO_CALL: Duration = Duration::from_millis(300);

impl Engine {
    /// `None` unless the link to `peer` can take a new connection.
    fn with_renewal<T>(&self, peer: usize, work: impl FnOnce(&mut Renewal) -> T) -> Option<T> {
        self.peers.lock(peer).connection.renewal.as_deref_mut().map(work)
    }

    /// Lets the link to `peer` take a new connection, though its present one may seem sound.
    pub fn expect_renewal(&self, peer: usize) {
        self.with_renewal(peer, |it| it.is_wanted = true);
    }

    /// Has one made, if the link can take one.
    pub(super) fn ask_for_renewal(&self, peer: &mut Locked<'_>) {
        if let Some(renewal) = &mut peer.connection.renewal {
            renewal.is_wanted = true;
            self.start_task(|engine| engine.redial(peer.rank()));
        }
    }

    /// At each beat. A link that has lost a rail looks for it again, ever more rarely.
    pub(super) fn look_for_rails(&self, peer: &mut Locked<'_>) {
        let Connection { renewal: Some(renewal), route: Some(route), .. } = &mut peer.connection
        else {
            return;
        };
        renewal.beats_short = if route.1.len() < renewal.most_rails {
            renewal.beats_short.wrapping_add(1)
        } else {
            0
        };
        let (beats, period) = (renewal.beats_short, self.beats.timeout / 2);
        if beats.is_multiple_of(period)
            && beats > 0
            && ((beats / period).is_power_of_two() || (beats / period).is_multiple_of(8))
            && self.rank() < peer.rank()
        {
            self.ask_for_renewal(peer);
        }
    }

    pub(super) fn renew(&self, peer: usize, link: Box<dyn Link>, route: Route) {
        let mut locked = self.peers.lock(peer);
        let Some(renewal) = &mut locked.connection.renewal else { return };
        (renewal.is_wanted, renewal.is_claimed) = (false, false);
        renewal.most_rails = renewal.most_rails.max(route.1.len());
        let (handle, transport) = (renewal.handle.clone(), route.0.transport);
        locked.connection.route = Some(Box::new(route));
        drop(locked);
        let after = handle.outage().map(|it| format!(" ({})", it.reason)).unwrap_or_default();
        log!(
            INFO,
            "rank {} has connected to rank {peer} again, over {transport}{after}",
            self.rank()
        );
        handle.offer(link);
        self.peers.chores.push(Chore::Serve(peer));
    }

    pub(super) async fn redial(self: Arc<Self>, peer: usize) {
        if self.with_renewal(peer, |it| mem::replace(&mut it.is_dialing, true)) != Some(false) {
            return;
        }
        let mut pause = FIRST_PAUSE;
        while let Some((is_claimed, outage)) = self.next_try(peer) {
            // A peer answers a farewell by closing the link.
            if self.is_leaving() && outage.as_ref().is_some_and(|it| !it.has_unconfirmed) {
                return self.on_gone(peer, self.peers.closed_here());
            }
            if !is_claimed {
                let limit = LONGEST_TRY.min(self.peer_timeout / 2);
                match clock::timeout(limit, self.network().dial(&self, peer)).await {
                    Ok(Ok(())) => continue,
                    Ok(Err(DialError::Absent)) if let Some(outage) = outage => {
                        self.confirm_end(peer, outage).await
                    }
                    _ => _ = self.with_renewal(peer, |it| it.is_wanted &= it.is_claimed),
                }
            }
            time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    /// Whether the peer's own call is being answered, and the outage. `None` ends the dialling.
    fn next_try(&self, peer: usize) -> Option<(bool, Option<Outage>)> {
        self.with_renewal(peer, |it| {
            it.is_dialing = it.is_due();
            it.is_dialing.then(|| (it.is_claimed, it.handle.outage()))
        })?
    }

    /// The link to `peer` has broken, and a call to it has been refused.
    async fn confirm_end(&self, peer: usize, outage: Outage) {
        let is_broken = || {
            self.with_renewal(peer, |it| !it.is_claimed && it.handle.outage().is_some())
                == Some(true)
        };
        let host_of = |rank: usize| self.roster().members[rank].host;
        if host_of(peer) != host_of(self.rank()) && !self.is_gone(peer) && is_broken() {
            let (is_walled_off, ()) =
                tokio::join!(self.is_walled_off(peer), clock::sleep(TIME_TO_CALL));
            if is_walled_off {
                return;
            }
        }
        let transport = self.transport_to(peer).unwrap_or_default();
        let has_left = self.has_left(peer);
        if !is_broken() {
            return;
        }
        if self.is_leaving() {
            self.on_gone(peer, self.peers.closed_here())
        } else if has_left {
            self.on_left(peer)
        } else {
            let reason = outage.reason;
            let evidence = format!(
                "its {transport} link closed: {reason}, and nothing listens at its address"
            );
            self.on_ended(peer, &evidence)
        }
    }
}
