//! The two ends of the connection that a rank keeps open to the one before it.

use std::{io, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{sync::mpsc, time};

use super::{Errand, Summons};
use crate::{
    engine::{DialError, Engine},
    join::{conversation::Conversation, sockets::Sockets},
};

const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
/// A host that vanishes closes no connection, so the ledger is looked at this often.
const REVIEW_EVERY: Duration = Duration::from_millis(500);

impl Sockets {
    /// Keeps this rank tethered, and acts on the summonses that come.
    pub(in crate::join) async fn stay_tethered(&self, engine: &Engine) {
        if self.roster.hosts.len() == 1 {
            return;
        }
        let (inbox, mut summonses) = mpsc::unbounded_channel();
        let tethering = async move {
            for anchor in engine.ring_before(engine.rank()) {
                let given_up = async {
                    while !engine.has_given_up(anchor) {
                        time::sleep(REVIEW_EVERY).await;
                    }
                };
                tokio::select! {
                    biased;
                    () = given_up => {}
                    () = self.tether_to(engine, anchor, &inbox) => {}
                }
            }
        };
        let delivering = async {
            let mut deliveries = FuturesUnordered::new();
            loop {
                tokio::select! {
                    Some(summons) = summonses.recv() => deliveries.push(self.deliver(engine, summons)),
                    Some(_) = deliveries.next() => {}
                    else => return,
                }
            }
        };
        tokio::join!(tethering, delivering);
    }

    /// Returns once `anchor` has gone.
    async fn tether_to(
        &self,
        engine: &Engine,
        anchor: usize,
        inbox: &mpsc::UnboundedSender<Summons>,
    ) {
        let mut pause = SHORTEST_PAUSE;
        loop {
            match self.send_on(anchor, Errand::Tether).await {
                Ok(mut tether) => {
                    // It confirms, since a rank that is still joining just hangs up.
                    if tether.hear::<()>().await.is_ok() {
                        pause = SHORTEST_PAUSE;
                        while let Ok(summons) = tether.hear().await {
                            let _ = inbox.send(summons);
                        }
                    }
                }
                Err(DialError::Absent) => return,
                Err(DialError::Silent(_) | DialError::Failed(_)) if engine.is_gone(anchor) => {
                    return;
                }
                Err(_) => {}
            }
            time::sleep(pause).await;
            pause = REVIEW_EVERY.min(pause * 2);
        }
    }

    /// Sends summonses down the tether of `peer`, until that hangs up.
    pub(super) async fn hold_tether(
        &self,
        mut tether: Conversation,
        peer: usize,
    ) -> io::Result<()> {
        let (sender, mut summonses) = mpsc::unbounded_channel();
        {
            // A rank has one tether, so an earlier one of its own ends here.
            let mut tethered = self.relay.tethered.lock();
            tethered.retain(|(rank, sender)| *rank != peer && !sender.is_closed());
            tethered.push((peer, sender));
        }
        tether.say(&()).await?;
        loop {
            tokio::select! {
                biased;
                hung_up = tether.hear::<()>() => return hung_up,
                summons = summonses.recv() => match summons {
                    Some(summons) => tether.say(&summons).await?,
                    None => return Ok(()),
                },
            }
        }
    }
}
