//! A process that joins the running job, turn for turn as `core/src/bootstrap/newcomer.rs` has it.

use std::{net::Ipv4Addr, sync::Arc};

use rankwire::internals::newcomer_of;
use rankwire_core::engine::{Engine, Newcomer};
use tokio::{task::JoinHandle, time};

use crate::{
    cluster::Cluster,
    job,
    journal::Event,
    program,
    scenario::{PEER_TIMEOUT, Phase},
};

/// Applies to one member after another. Returns its engine and its program, once it is welcomed.
pub async fn join(
    cluster: Arc<Cluster>,
    mut sponsors: Vec<Arc<Engine>>,
) -> Option<(Arc<Engine>, JoinHandle<()>)> {
    cluster.draw(|random| random.shuffle(&mut sponsors));
    for (sponsor, port) in sponsors.into_iter().zip(1..) {
        let (host, listener) =
            (sponsor.roster().hosts[0].clone(), (Ipv4Addr::LOCALHOST, port).into());
        cluster.set_applicant(Some(port));
        let ended = async {
            while !cluster.has_crashed(sponsor.rank()) && !sponsor.is_leaving() {
                time::sleep(PEER_TIMEOUT / 100).await;
            }
        };
        let welcome = tokio::select! {
            biased;
            () = ended => continue,
            welcome = sponsor.sponsor(Newcomer { host, listener, shares_memory: true }) => welcome.ok()?,
        };
        let rank = welcome.rank;
        time::sleep_until(cluster.arrival_time()).await;
        let engine = job::start_engine(&cluster, Arc::new(welcome.roster.clone()), rank);
        cluster.enter(rank, Phase::Grow);
        let (joining, shared) = (newcomer_of(engine.clone(), welcome), cluster.clone());
        let program = cluster.spawn(rank, async move {
            match joining.await {
                Ok(comm) => {
                    shared.note(rank, Event::Joined);
                    program::run(shared.clone(), comm, shared.place_of_growth()).await
                }
                Err(error) => shared.note(rank, Event::Excluded((&error).into())),
            }
        });
        return Some((engine, program));
    }
    cluster.set_applicant(None);
    None
}
