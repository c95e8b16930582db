//! The two ends of the connection that a rank keeps open to the one before it.

use std::{io, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{sync::mpsc, time};

use super::{Errand, ReverseConnect};
use crate::{
    bootstrap::{
        conversation::{Conversation, Line},
        sockets::Sockets,
    },
    engine::{DialError, Engine},
};

const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
/// A host that vanishes closes no connection, so the ledger is looked at this often.
const REVIEW_EVERY: Duration = Duration::from_millis(500);

impl Sockets {
    /// Keeps this rank connected to a relay, and acts on the reverse connects that come.
    pub(in crate::bootstrap) async fn keep_relay_connection(&self, engine: &Engine) {
        if self.roster.hosts.len() == 1 {
            return;
        }
        let (inbox, mut requests) = mpsc::unbounded_channel();
        let connecting = async move {
            for anchor in engine.ring_before(engine.rank()) {
                let given_up = async {
                    while !engine.has_given_up(anchor) {
                        time::sleep(REVIEW_EVERY).await;
                    }
                };
                tokio::select! {
                    biased;
                    () = given_up => {}
                    () = self.connect_to_relay(engine, anchor, &inbox) => {}
                }
            }
        };
        let delivering = async {
            let mut deliveries = FuturesUnordered::new();
            loop {
                tokio::select! {
                    Some(request) = requests.recv() => deliveries.push(self.deliver(engine, request)),
                    Some(_) = deliveries.next() => {}
                    else => return,
                }
            }
        };
        tokio::join!(connecting, delivering);
    }

    /// Returns once `anchor` has gone.
    async fn connect_to_relay(
        &self,
        engine: &Engine,
        anchor: usize,
        inbox: &mpsc::UnboundedSender<ReverseConnect>,
    ) {
        let mut pause = SHORTEST_PAUSE;
        loop {
            match self.send_on(anchor, Errand::RelayConnection).await {
                Ok(mut connection) => {
                    // It confirms, since a rank that is still joining just hangs up.
                    if connection.hear::<()>().await.is_ok() {
                        pause = SHORTEST_PAUSE;
                        while let Ok(request) = connection.hear().await {
                            let _ = inbox.send(request);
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

    /// Sends reverse connects down the relay connection of `peer`, until that hangs up.
    pub(super) async fn serve_relay_connection(
        &self,
        mut connection: Conversation,
        peer: usize,
    ) -> io::Result<()> {
        let (sender, mut requests) = mpsc::unbounded_channel();
        {
            // A rank has one relay connection, so an earlier one of its own ends here.
            let mut relayed = self.relay.relayed.lock();
            relayed.retain(|(rank, sender)| *rank != peer && !sender.is_closed());
            relayed.push((peer, sender));
        }
        connection.say(&()).await?;
        loop {
            tokio::select! {
                biased;
                hung_up = connection.hear::<()>() => return hung_up,
                request = requests.recv() => match request {
                    Some(request) => connection.say(&request).await?,
                    None => return Ok(()),
                },
            }
        }
    }
}
